"""Many cells: compressed against uncompressed fits, and a million cells from an h5ad file.

Run as `python -m benchmarks.cells DATA_DIRECTORY`. The part `million` writes a temporary file of 2 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

import perseo_cv as pc
from benchmarks.datasets import PREDICTION_DATASETS, load_dataset
from benchmarks.rows import Row, run_parts
from benchmarks.testing_splits import subsample_features

DESIGNS = {
    "sc_pbmc4k_10x": ("~ 1", "~ cell_type"),
    "sc_kang_bcells": ("~ condition", "~ condition + (1 | donor) + (1 | donor:condition)"),
}
_TIMED_SCRIPT = """
import json, sys, time, perseo_cv as pc
timestamps = [time.perf_counter()]
data = pc.read(sys.argv[1])
timestamps.append(time.perf_counter())
result = pc.select_families(data, design="~ cell_type", n_jobs=2, progress=False)
timestamps.append(time.perf_counter())
result.test(["cell_type", "type 0", None])
timestamps.append(time.perf_counter())
peak_kib = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
labels = ["read, s", "select, s", "test, s"]
seconds = {label: end - start for label, start, end in zip(labels, timestamps, timestamps[1:])}
percent_with_winner = 100 * result.best["family"].notna().mean()
print(json.dumps(seconds | {"peak GB": peak_kib * 1024 / 1e9, "% with a winner": percent_with_winner}))
"""


def simulate_cell_blocks(
    n_cells: int, n_genes: int, rng: np.random.Generator
) -> Iterator[tuple[sparse.csr_array, np.ndarray]]:
    """Yield blocks of cells by genes, with their types: negative binomial counts of ten types, 95% of them zero."""
    means = rng.lognormal(-4.35, 1.9, n_genes) * rng.lognormal(0, 0.5 * (rng.random(n_genes) < 0.3), (10, n_genes))
    shapes = rng.lognormal(0.5, 0.7, n_genes)
    for start in range(0, n_cells, 2000):
        cell_types = rng.choice(10, min(2000, n_cells - start), p=np.arange(1, 11) / 55)
        mean = means[cell_types] * rng.lognormal(0, 0.5, (len(cell_types), 1))
        yield sparse.csr_array(rng.poisson(rng.gamma(shapes, mean / shapes)).astype(np.float32)), cell_types


def write_cells(path: Path, n_cells: int, n_genes: int, rng: np.random.Generator) -> float:
    """Write simulated cells as an h5ad file, and return the percentage of zeros."""
    blocks = simulate_cell_blocks(n_cells, n_genes, rng)
    first_block, cell_types = next(blocks)
    anndata.AnnData(first_block).write_h5ad(path)
    with h5py.File(path, "a") as file:
        for block, block_types in blocks:
            anndata.io.sparse_dataset(file["X"]).append(block)
            cell_types = np.append(cell_types, block_types)
        labels = pd.Categorical.from_codes(cell_types, [f"type {k}" for k in range(10)])
        anndata.io.write_elem(file, "obs", pd.DataFrame({"cell_type": labels}, [f"c{i}" for i in range(n_cells)]))
        return 100 - 100 * len(file["X/data"]) / n_cells / n_genes


def measure_compression_error(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the absolute log-score error per cell due to compression, and the number of winners that it changes."""
    for name in options.sets or DESIGNS:
        data = subsample_features(
            load_dataset(options.data_directory, name, PREDICTION_DATASETS[name]), options.features, rng
        )
        matrix = data.matrix.loc[:, data.matrix.sum() > 0]
        for design in DESIGNS[name]:
            compressed = pc.select_families(matrix, data.samples, design, progress=False)
            with mock.patch("perseo_cv.study.study.MIN_SAMPLES_FOR_COMPRESSION", np.inf):
                uncompressed = pc.select_families(matrix, data.samples, design, progress=False)
            differences = compressed.scores["log_score"] - uncompressed.scores["log_score"]
            errors = differences.abs().dropna() / matrix.shape[1]
            winner_differs = compressed.best["family"].fillna("") != uncompressed.best["family"].fillna("")
            yield {
                "set": name,
                "design": design,
                "scores": len(errors),
                "median error": f"{errors.median():.0e}",
                "largest": f"{errors.max():.0e}",
                "over 1e-6": (errors > 1e-6).sum(),
                "other winners": winner_differs.sum(),
            }


def measure_large_runs(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the time and the peak memory of a new process, after a smaller run has compiled the code."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cells.h5ad"
        for n_cells in (10_000, 100_000, 1_000_000):
            percent_zeros = write_cells(path, n_cells, 5000, rng)
            output = subprocess.run(
                [sys.executable, "-c", _TIMED_SCRIPT, path], check=True, stdout=subprocess.PIPE
            ).stdout
            yield {"cells": n_cells, "% zeros": percent_zeros} | json.loads(output)


if __name__ == "__main__":
    run_parts(__doc__, {"agreement": measure_compression_error, "million": measure_large_runs}, features=600)
