"""Speed, as ratios to peers in the same run. docs/benchmarks.md has the method and the set-up."""

import argparse
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import sparse
from threadpoolctl import threadpool_limits

import perseo_cv as pc
from benchmarks.cells import simulate_cell_blocks
from benchmarks.datasets import DATASETS, PREDICTION_DATASETS, RealDataset, load_dataset

PEERS_DIRECTORY = Path(__file__).parent / "peers"
BULK_DATASETS = ("rnaseq_yeast48", "rnaseq_geuvadis")
FAMILY_KINDS = dict.fromkeys(("PO", "NBI", "PIG", "ZINBI"), "count") | {"NO": "real", "TF": "real"}
FAMILY_KINDS |= dict.fromkeys(("GA", "LOGNO", "GG"), "positive")
STATSMODELS_FITTERS = {
    "PO": lambda y, x, offset: sm.GLM(y, x, sm.families.Poisson(), offset=offset).fit(),
    "NBI": lambda y, x, offset: sm.NegativeBinomial(y, x, offset=offset).fit(disp=0),
    "NO": lambda y, x, offset: sm.OLS(y, x).fit(),
    "LOGNO": lambda y, x, offset: sm.OLS(np.log(y), x).fit(),
}
PROFILER_RATE_HZ = 500
SINGLE_THREAD_ENVIRONMENT = os.environ | dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)

run_selection = functools.partial(pc.select_families, n_jobs=1, progress=False)


def measure_median_seconds(
    run: Callable[[], object], clock: Callable[[], float] = time.process_time, n_repeats: int = 5
) -> float:
    """Return the median time of `n_repeats` calls of `run`, after a warm-up call that compiles and loads the code."""
    times = []
    for _ in range(n_repeats + 1):
        start = clock()
        run()
        times.append(clock() - start)
    return float(np.median(times[1:]))


def time_peer(command: list[str | Path], *tables: pd.DataFrame) -> float:
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.csv") for index in range(len(tables))]
        for table, path in zip(tables, paths, strict=True):
            table.to_csv(path)
        process = subprocess.run(
            [*command, *paths], check=True, stdout=subprocess.PIPE, text=True, env=SINGLE_THREAD_ENVIRONMENT
        )
    return float(process.stdout.split()[-1])


@dataclass(frozen=True)
class GeneSubset:
    """Random genes on the scale of `family`: counts with an offset, normalised values, or log2 normalised values."""

    family: str
    values: pd.DataFrame
    samples: pd.DataFrame
    n_in_matrix: int

    @classmethod
    def from_dataset(cls, data: RealDataset, family: str, n_genes: int) -> GeneSubset:
        size_factors = data.matrix.sum() / data.matrix.sum().mean()
        values = data.matrix[(data.matrix > 0).sum(axis=1) >= 10].sample(n_genes, random_state=0)
        samples = pd.DataFrame(
            {"x": get_design_factor(data), "offset": np.log(size_factors), "fold": np.arange(len(size_factors)) % 5}
        )
        if FAMILY_KINDS[family] != "count":
            values, samples["offset"] = (values + 0.5) / size_factors, 0.0
        return cls(family, np.log2(values) if FAMILY_KINDS[family] == "real" else values, samples, len(data.matrix))

    def time_perseo(self) -> float:
        """Return CPU seconds per gene. Genes are repeated to `n_in_matrix` rows, to amortise the overhead of a call."""
        matrix = self.repeat_genes(self.n_in_matrix)
        total_seconds = measure_median_seconds(
            lambda: run_selection(matrix, self.samples, "~ x", families=self.family, **self.options).best
        )
        return total_seconds / len(matrix)

    def time_statsmodels(self) -> float:
        x, offset, fold = sm.add_constant(self.samples["x"].factorize()[0]), *self.samples[["offset", "fold"]].T.values

        def fit_genes() -> None:
            for y in self.values.to_numpy(float):
                for train in (fold != k for k in range(-1, 5)):
                    STATSMODELS_FITTERS[self.family](y[train], x[train], offset[train])

        with warnings.catch_warnings(action="ignore"):
            return (
                measure_median_seconds(fit_genes, n_repeats=1) / len(self.values)
                if self.family in STATSMODELS_FITTERS
                else np.nan
            )

    def repeat_genes(self, n_rows: int) -> pd.DataFrame:
        return self.values.iloc[np.arange(n_rows) % len(self.values)].reset_index(drop=True)

    @property
    def options(self) -> dict[str, object]:
        kind = FAMILY_KINDS[self.family]
        offset = self.samples["offset"] if kind == "count" else None
        return {"kind": kind, "cv": self.samples["fold"], "offset": offset, "shrinkage": 0}


def get_design_factor(data: RealDataset) -> pd.Series:
    return data.samples[data.design.strip("~ ")]


def compare_with_gamlss(options: argparse.Namespace) -> None:
    for name in BULK_DATASETS:
        data, rows = load_dataset(options.data_directory, name), {}
        for family in FAMILY_KINDS:
            genes = GeneSubset.from_dataset(data, family, options.genes)
            peer_time = time_peer([options.rscript, PEERS_DIRECTORY / "gamlss.R", family], genes.values, genes.samples)
            perseo_time = genes.time_perseo()
            rows[family] = {
                "gamlss ms": 1e3 * peer_time,
                "ours us": 1e6 * perseo_time,
                "times gamlss": peer_time / perseo_time,
            }
            rows[family] |= {"times statsmodels": genes.time_statsmodels() / perseo_time}
        table = pd.DataFrame(rows).T
        print(f"\n{name}: CPU time per gene, one full fit and five folds\n{table.round(1)}")
        print(f"geometric mean against gamlss: {np.exp(np.log(table['times gamlss']).mean()):.0f}")


def iterate_single_model_cases(data_directory: Path) -> Iterator[tuple[str, Any, pd.DataFrame, int]]:
    """Yield a name, counts, the factors of the design, and the number of random genes that the peers are timed on."""
    for name in (*BULK_DATASETS, "rnaseq_small_airway"):
        data = load_dataset(data_directory, name)
        yield name, data.matrix, data.samples[data.design.strip("~ ").split(" + ")], len(data.matrix)
    data = load_dataset(data_directory, "rnaseq_tb_paired", PREDICTION_DATASETS["rnaseq_tb_paired"])
    yield "rnaseq_tb_paired", data.matrix, data.samples[["donor", "treatment"]].astype(str), len(data.matrix)
    data = load_dataset(data_directory, "sc_pbmc4k_10x", PREDICTION_DATASETS["sc_pbmc4k_10x"])
    yield "sc_pbmc4k_10x", sparse.csr_array(data.matrix), data.samples[["cell_type"]], 2000
    blocks, cell_types = zip(*simulate_cell_blocks(20_000, 5000, np.random.default_rng(0)), strict=True)
    samples = pd.DataFrame({"cell_type": np.concatenate(cell_types).astype(str)})
    yield "20,000 simulated cells", sparse.vstack(blocks).T.tocsr(), samples, 400


def choose_repeat_count(matrix: Any) -> int:
    return 1 if sparse.issparse(matrix) else 3


def compare_with_single_models(options: argparse.Namespace) -> None:
    print("\nThe whole default selection against one negative binomial model, CPU ms per gene")
    for name, matrix, samples, n_genes in iterate_single_model_cases(options.data_directory):
        run = functools.partial(run_selection, matrix, samples, "~ " + " + ".join(samples))
        total_seconds = measure_median_seconds(lambda run=run: run().best, n_repeats=choose_repeat_count(matrix))
        perseo_time = 1e3 * total_seconds / matrix.shape[0]
        if sparse.issparse(matrix):
            feature_indices = np.random.default_rng(0).choice(matrix.shape[0], n_genes, replace=False)
            matrix = pd.DataFrame(matrix[feature_indices].toarray(), columns=samples.index)
            matrix = matrix.loc[:, matrix.sum() > 0]
        for peer in ("edgepython", "pydeseq2") if name in BULK_DATASETS else ("edgepython",):
            command = [options.peers_python, PEERS_DIRECTORY / "single_model.py", peer]
            peer_time = 1e3 * time_peer(command, matrix, samples.loc[matrix.columns]) / n_genes
            print(f"{name}: ours {perseo_time:.3f}, {peer} {peer_time:.3f}, ratio {perseo_time / peer_time:.2f}")


def measure_crps_cost(options: argparse.Namespace) -> None:
    print("\nCPU time with crps=True over that without, default candidates, up to 5,000 features")
    for name in DATASETS:
        data = load_dataset(options.data_directory, name)
        matrix = data.matrix.sample(min(5000, len(data.matrix)), random_state=0)
        run = functools.partial(
            run_selection, matrix, data.samples, data.design, trials=data.trials, groups=data.groups
        )
        crps_seconds = measure_median_seconds(functools.partial(run, crps=True), n_repeats=3)
        print(f"{name}: {crps_seconds / measure_median_seconds(run, n_repeats=3):.1f}")


@contextmanager
def sample_gil(py_spy: Path) -> Iterator[list[int]]:
    """Yield a list that, on exit, has py-spy's number of samples for each stack that held the GIL."""
    counts: list[int] = []
    with tempfile.NamedTemporaryFile() as stacks:
        options = ["--gil", "--nonblocking", "--rate", str(PROFILER_RATE_HZ), "--format", "raw", "-o", stacks.name]
        with subprocess.Popen(
            [py_spy, "record", "--pid", str(os.getpid()), *options], stdout=subprocess.PIPE
        ) as profiler:
            time.sleep(1)
            yield counts
            profiler.send_signal(signal.SIGINT)
            profiler.communicate()
        counts += map(int, re.findall(rb" (\d+)$", Path(stacks.name).read_bytes(), re.MULTILINE))


def measure_parallel_speedup(options: argparse.Namespace) -> None:
    print("\nWall time on one core over that on two, and the fraction of the former with the GIL held")
    for name, matrix, samples, _ in iterate_single_model_cases(options.data_directory):
        run = functools.partial(run_selection, matrix, samples, "~ " + " + ".join(samples))
        n_repeats = choose_repeat_count(matrix)
        two_core_seconds = measure_median_seconds(lambda run=run: run(n_jobs=2).best, time.perf_counter, n_repeats)
        with sample_gil(Path(options.peers_python).with_name("py-spy")) as gil_counts:
            times = timeit.repeat(lambda run=run: run().best, "gc.enable()", number=1, repeat=n_repeats)
        one_core_seconds, gil_fraction = np.median(times), sum(gil_counts) / PROFILER_RATE_HZ / sum(times)
        speedup = one_core_seconds / two_core_seconds
        print(f"{name}: {one_core_seconds:.2f} s / {two_core_seconds:.2f} s = {speedup:.2f}, {gil_fraction:.1%} locked")


def measure_start_up(options: argparse.Namespace) -> None:
    small_run_script = (
        "import perseo_cv as pc; data = pc.example('geuvadis');"
        "pc.select_families(data.matrix[:100], data.samples, '~ sex', progress=False).best"
    )
    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory, "cache")

        def time_python(*arguments: str) -> float:
            start, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)
            return time.perf_counter() - start

        demo_arguments = ("-c", "from perseo_cv.cli import main; main()", "demo", "--out", str(Path(directory, "demo")))
        print(f"\nDemo with a cold cache: {time_python(*demo_arguments):.1f} s")
        cached_files = set(cache_directory.rglob("*.nbc"))
        warm_seconds = time_python(*demo_arguments)
        n_compiled = len(set(cache_directory.rglob("*.nbc")) - cached_files)
        print(f"Demo again: {warm_seconds:.1f} s, compiling {n_compiled} functions")
        print(f"Import and 100 genes, warm: {np.median([time_python('-c', small_run_script) for _ in range(5)]):.2f} s")


PARTS = {
    "against_gamlss": compare_with_gamlss,
    "against_single_models": compare_with_single_models,
    "cost_of_crps": measure_crps_cost,
    "two_cores": measure_parallel_speedup,
    "start_up": measure_start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of the data sets")
    parser.add_argument("--rscript", default="Rscript", help="an Rscript that has gamlss")
    parser.add_argument("--peers-python", default=sys.executable, help="a Python that has the peers and py-spy")
    parser.add_argument("--genes", type=int, default=100, help="the number of genes that gamlss fits")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    pd.set_option("display.width", 160, "display.max_columns", None)
    with threadpool_limits(1):
        for name in options.only:
            PARTS[name](options)


if __name__ == "__main__":
    main()
