"""False positives, power and cost of `result.test`, against edgeR, limma-voom and Mann-Whitney on the same splits.

Run as `python -m benchmarks.testing DATA_DIRECTORY`. The part `power` needs R with edgeR and statmod.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import perseo_cv as pc
from benchmarks.datasets import RealDataset
from benchmarks.rows import Row, run_parts
from benchmarks.testing_splits import (
    POPULATIONS,
    Split,
    draw_grouped_split,
    draw_paired_split,
    draw_prevalence_split,
    draw_split_with_bad_replicates,
    draw_unpaired_split,
    load_population,
    simulate_heavy_tailed_split,
    subsample_features,
    thin_counts,
)

METHOD_LABEL = "perseo-cv"
FDR_THRESHOLD = 0.05
ALPHAS = (0.05, 0.001)
N_ABUNDANCE_BINS = 4
POWER_DATASETS = ("rnaseq_yeast48", "rnaseq_geuvadis", "rnaseq_gtex_abeille", "rnaseq_tb_paired")
# By the label that the column "design" prints.
SPLIT_FUNCTIONS = {
    "unpaired": draw_unpaired_split,
    "paired": draw_paired_split,
    "grouped": draw_grouped_split,
}


def run_selection(split: Split) -> pc.Result:
    options = {"kind": split.kind, "trials": split.trials, "groups": split.groups, "n_jobs": 1, "progress": False}
    return pc.select_families(split.matrix, split.samples, split.design, **options)


def run_contrast_test(split: Split) -> pd.DataFrame:
    return run_selection(split).test(["side", "b", "a"])


def compute_peer_pvalues(splits: Sequence[Split], script: str = "testing.R") -> list[pd.DataFrame]:
    with tempfile.TemporaryDirectory() as directory:
        for i, split in enumerate(splits):
            split.matrix.set_axis(split.samples["side"], axis=1).to_csv(f"{directory}/{i}.tsv", sep="\t", index=False)
        subprocess.run(["Rscript", Path(__file__).parent / "peers" / script, directory], check=True)
        return [pd.read_csv(f"{directory}/{i}.csv") for i in range(len(splits))]


def add_adjusted_pvalues(pvalues: pd.Series) -> pd.DataFrame:
    non_missing = pvalues.dropna()
    return pd.DataFrame(
        {"pvalue": pvalues, "padj": pd.Series(stats.false_discovery_control(non_missing), non_missing.index)}
    )


def compute_average_precision(pvalues: pd.Series, is_positive: np.ndarray) -> float:
    """Return the area under the precision-recall curve. Tied p-values get their maximum rank; NaN ranks last."""
    filled_pvalues = pvalues.fillna(2.0)
    return float(
        (filled_pvalues[is_positive].rank(method="max") / filled_pvalues.rank(method="max")[is_positive]).mean()
    )


def measure_false_positives(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the percentage of null p-values below each alpha: overall, and the maximum over abundance quartiles."""
    for name in options.sets or POPULATIONS:
        data = load_population(options.data_directory, name)
        for (design, draw_split), n_per_side in itertools.product(SPLIT_FUNCTIONS.items(), (2, 4, 20)):
            splits = (
                draw_split(subsample_features(data, options.features, rng), n_per_side, rng)
                for _ in range(options.splits)
            )
            if tables := [run_contrast_test(split).dropna(subset="pvalue") for split in splits if split]:
                table = pd.concat(tables, ignore_index=True)
                abundance_bin, row = pd.qcut(table["baseMean"].rank(method="first"), N_ABUNDANCE_BINS, labels=False), {}
                for alpha in ALPHAS:
                    percent_significant = 100.0 * (table["pvalue"] < alpha)
                    row |= {
                        f"% below {alpha}": percent_significant.mean(),
                        f"worst band, {alpha}": percent_significant.groupby(abundance_bin).mean().max(),
                    }
                yield {"set": name, "design": design, "a side": n_per_side, "tests": len(table), **row}


def measure_power(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    def draw_splits(draw_split: Callable[..., Split], data: RealDataset, *sizes: int) -> list[Split]:
        subsets = (subsample_features(data, options.power_features, rng) for _ in range(options.power_splits))
        return [draw_split(subset, *sizes, rng) for subset in subsets]

    for name in options.sets or POWER_DATASETS:
        data = load_population(options.data_directory, name)
        for n_per_side in (2, 3, 5, 10):
            yield from compare_with_peers(
                f"{name}, {n_per_side}",
                [thin_counts(split, rng) for split in draw_splits(draw_unpaired_split, data, n_per_side)],
            )
    yeast = load_population(options.data_directory, "rnaseq_yeast48")
    yield from compare_with_peers("yeast, 12 with 3 bad", draw_splits(draw_split_with_bad_replicates, yeast, 12, 3))
    for n_per_side in (4, 12):
        splits = [
            simulate_heavy_tailed_split(n_per_side, options.power_features, rng) for _ in range(options.power_splits)
        ]
        yield from compare_with_peers(f"heavy tails, {n_per_side}", splits)


def compare_with_peers(label: str, splits: list[Split]) -> Iterator[Row]:
    perseo_tables, peer_tables = list(map(run_contrast_test, splits)), compute_peer_pvalues(splits)
    errors = pd.concat(
        table[["lfcShrunk", "log2FoldChange"]].sub(split.effects, axis=0)
        for table, split in zip(perseo_tables, splits, strict=True)
    )
    yield build_power_row(label, METHOD_LABEL, perseo_tables, splits) | {
        "squared error, shrunk over raw": np.divide(*(errors**2).mean())
    }
    for method in peer_tables[0]:
        yield build_power_row(label, method, [add_adjusted_pvalues(table[method]) for table in peer_tables], splits)


def build_power_row(label: str, method: str, tables: list[pd.DataFrame], splits: list[Split]) -> Row:
    changed_masks = np.array([split.effects != 0 for split in splits])
    call_masks = np.array([table["padj"] < FDR_THRESHOLD for table in tables])
    return {
        "comparison": label,
        "method": method,
        "true calls": (call_masks & changed_masks).sum(axis=1).mean(),
        "% false": 100 * np.mean((call_masks & ~changed_masks).sum(axis=1) / np.maximum(call_masks.sum(axis=1), 1)),
        "area under PR": np.mean(
            [
                compute_average_precision(table["pvalue"], is_changed)
                for table, is_changed in zip(tables, changed_masks, strict=True)
            ]
        ),
    }


def measure_prevalence_power(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    data = load_population(options.data_directory, "microbiome_hmp2_longitudinal")
    for keep_probability in (0.2, 0.4, 0.6):
        splits = [draw_prevalence_split(data, keep_probability, rng) for _ in range(options.splits)]
        label = f"{keep_probability:.0%} kept"
        side_matrices = ([split.matrix.loc[:, split.samples["side"] == side] for side in "ab"] for split in splits)
        mann_whitney_tables = [
            add_adjusted_pvalues(pd.Series(stats.mannwhitneyu(a, b, axis=1).pvalue)) for a, b in side_matrices
        ]
        yield build_power_row(label, METHOD_LABEL, list(map(run_contrast_test, splits)), splits)
        yield build_power_row(label, "Mann-Whitney", mann_whitney_tables, splits)


def measure_cost(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the CPU time and peak memory of `result.test`, relative to those of `select_families`."""
    data = load_population(options.data_directory, "rnaseq_geuvadis")
    simulated = simulate_heavy_tailed_split(100, 500, rng)
    samples = simulated.samples.assign(batch=[f"b{i % 50}" for i in range(200)], donor=np.arange(200) // 2)
    cases = {f"geuvadis, {n_per_side} a side": draw_unpaired_split(data, n_per_side, rng) for n_per_side in (4, 40)}
    cases["50 batches, groups"] = replace(simulated, samples=samples, design="~ batch + side", groups="donor")
    for label, split in cases.items():
        run_contrast_test(replace(split, matrix=split.matrix[:50]))
        start, result = time.process_time(), run_selection(split)
        selection_end, _, test_end = time.process_time(), result.test("side"), time.process_time()
        peaks = [_measure_peak_memory(result.test, "side"), _measure_peak_memory(run_selection, split)]
        yield {"case": label, "time": (test_end - selection_end) / (selection_end - start), "memory": np.divide(*peaks)}


def _measure_peak_memory(function: Callable[..., object], argument: object) -> int:
    tracemalloc.start()
    function(argument)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    PARTS = {
        "null": measure_false_positives,
        "power": measure_power,
        "presence": measure_prevalence_power,
        "cost": measure_cost,
    }
    run_parts(__doc__, PARTS, splits=30, features=1000, power_splits=10, power_features=4000)
