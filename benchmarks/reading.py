"""The time and peak memory of reading a large TSV file, against `pyarrow.csv`.

Run `python -m benchmarks.reading`. It writes files of up to 1.4 GB to a temporary directory, and fails if a limit is
exceeded. Times are CPU times, so they do not depend on how many threads pyarrow has.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import perseo_cv as pc

MAX_TIME_RATIO = 2.0  # Relative to pyarrow.csv.
MAX_MEMORY_RATIO = 3.0  # Relative to the size of the matrix as float64.
FEATURES_PER_CHUNK = 2_000

VALUE_GENERATORS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "counts": lambda rng, means: rng.negative_binomial(5, 5 / (5 + means)),
    "decimals": lambda rng, means: rng.gamma(5, means / 5).round(3),
    "full-precision": lambda rng, means: rng.gamma(5, means / 5),
}


def write_matrix(path: Path, form: str, n_features: int, n_samples: int) -> None:
    rng = np.random.default_rng(0)
    column_names = ["gene", *(f"s{sample}" for sample in range(n_samples))]
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as stream:
        stream.write("\t".join(column_names).encode() + b"\n")
        for start in range(0, n_features, FEATURES_PER_CHUNK):
            feature_ids = [f"g{feature}" for feature in range(start, min(start + FEATURES_PER_CHUNK, n_features))]
            values = VALUE_GENERATORS[form](rng, np.tile(rng.lognormal(4, 1.5, len(feature_ids)), (n_samples, 1)))
            pyarrow.csv.write_csv(pa.table([feature_ids, *values], column_names), stream, options)


def read_with_pyarrow(path: Path) -> None:
    pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))


def measure_read_cost(reader: Callable[[Path], object], path: Path) -> tuple[float, int]:
    """Return the CPU seconds of `reader(path)`, and the peak memory of the whole process in bytes."""
    start = time.process_time()
    reader(path)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - start, peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=VALUE_GENERATORS, default=list(VALUE_GENERATORS))
    parser.add_argument("--shape", nargs=2, type=int, default=(60_000, 1_200), metavar=("FEATURES", "SAMPLES"))
    arguments = parser.parse_args()
    print("| Values | File, MB | pyarrow.csv, s | pc.read, s | Ratio | Peak memory over the matrix |")
    print("|---|--:|--:|--:|--:|--:|")
    within_limits = True
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as directory, pool:
        path = Path(directory) / "matrix.tsv"
        for form in arguments.forms:
            pool.submit(write_matrix, path, form, *arguments.shape).result()
            (pyarrow_seconds, _), (perseo_seconds, peak_bytes) = (
                pool.submit(measure_read_cost, reader, path).result() for reader in (read_with_pyarrow, pc.read)
            )
            memory_ratio = peak_bytes / (8 * np.prod(arguments.shape))
            file_megabytes = path.stat().st_size / 1e6
            print(
                f"| {form} | {file_megabytes:.0f} | {pyarrow_seconds:.1f} | {perseo_seconds:.1f} "
                f"| {perseo_seconds / pyarrow_seconds:.2f} | {memory_ratio:.2f} |",
                flush=True,
            )
            within_limits &= perseo_seconds <= MAX_TIME_RATIO * pyarrow_seconds and memory_ratio <= MAX_MEMORY_RATIO
    sys.exit(not within_limits)


if __name__ == "__main__":
    main()
