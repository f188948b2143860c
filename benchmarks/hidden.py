"""Hidden factors and outliers: power against edgeR and sva, injected outliers against a truncated SVD, and cost.

Run as `python -m benchmarks.hidden DATA_DIRECTORY`. The part `power` needs R with edgeR, statmod and sva.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.rows import Row, run_parts
from benchmarks.testing import add_adjusted_pvalues, build_power_row, compute_average_precision, compute_peer_pvalues
from benchmarks.testing_splits import Split, draw_unpaired_split, load_population, subsample_features, thin_counts
from perseo_cv.learning.factor_analysis import count_factors

DEFAULT_DATASETS = ("rnaseq_geuvadis", "rnaseq_gtex_abeille")
RUN_OPTIONS: dict[str, Any] = {"n_jobs": 1, "progress": False}


def run_hidden_factor_test(split: Split) -> pd.DataFrame:
    return pc.select_families(split.matrix, split.samples, "~ side", hidden="auto", **RUN_OPTIONS).test()


def measure_power(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    for name in options.sets or DEFAULT_DATASETS:
        data = load_population(options.data_directory, name)
        for n_per_side in (10, 20, 30):
            subsets = (subsample_features(data, options.features, rng) for _ in range(options.splits))
            splits = [thin_counts(draw_unpaired_split(subset, n_per_side, rng), rng) for subset in subsets]
            label = f"{name}, {n_per_side}"
            peer_tables = compute_peer_pvalues(splits, "hidden.R")
            yield build_power_row(label, "perseo-cv", list(map(run_hidden_factor_test, splits)), splits)
            for method in peer_tables[0]:
                tables = [add_adjusted_pvalues(table[method]) for table in peer_tables]
                yield build_power_row(label, method, tables, splits)


def measure_false_positives(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    for name in options.sets or DEFAULT_DATASETS:
        data = load_population(options.data_directory, name)
        for n_per_side in (10, 30):
            subsets = (subsample_features(data, options.features, rng) for _ in range(options.splits))
            pvalues = pd.concat(
                [run_hidden_factor_test(draw_unpaired_split(subset, n_per_side, rng))["pvalue"] for subset in subsets]
            ).dropna()
            yield {"set": name, "a side": n_per_side} | {
                f"% below {alpha}": 100 * (pvalues < alpha).mean() for alpha in (0.05, 0.001)
            }


def measure_outlier_detection(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Shift 0.3% of the cells of expressed genes by about 3 standard deviations of the log, and rank all cells."""
    counts = load_population(options.data_directory, "rnaseq_gtex_abeille").matrix
    counts = counts[counts.quantile(0.25, axis=1) >= 5]
    counts = counts.iloc[np.sort(rng.permutation(len(counts))[: 2 * options.features])]
    size_factors = np.exp(np.log(counts + 1).sub(np.log(counts + 1).mean(axis=1), axis=0).median())
    log_counts, is_outlier = np.log(counts / size_factors + 1), rng.random(counts.shape) < 0.003
    shifts = rng.choice([-1, 1], counts.shape) * rng.lognormal(np.log(3), np.log(1.6) / 2, counts.shape)
    shifted = log_counts.mean(axis=1).to_numpy()[:, None] + shifts * log_counts.std(axis=1).to_numpy()[:, None]
    counts = counts.mask(is_outlier, (np.maximum(np.expm1(shifted), 0) * size_factors.to_numpy()).round())

    def compute_pr_area(scores: np.ndarray) -> float:
        return compute_average_precision(pd.Series(-scores.ravel()), is_outlier.ravel())

    centred = np.log(counts / size_factors + 1).to_numpy(copy=True)
    centred -= centred.mean(axis=1, keepdims=True)
    _, singular_values, right_vectors = np.linalg.svd(centred, full_matrices=False)
    estimated_rank = count_factors(np.square(singular_values), len(centred), centred.shape[1] - 1)
    for rank in sorted({10, 20, 40, estimated_rank}):
        residuals = centred - centred @ right_vectors[:rank].T @ right_vectors[:rank]
        label = f"SVD of rank {rank}"
        if rank == estimated_rank:
            label += ", by Gavish and Donoho"
        yield {
            "method": label,
            "area": compute_pr_area(np.abs(residuals / residuals.std(axis=1, keepdims=True))),
            "calls": "",
            "true": "",
        }
    table = pc.select_families(counts, hidden="auto", **RUN_OPTIONS).outliers(padj=1).set_index(["feature", "sample"])
    z, padj = (table[name].unstack().reindex_like(counts).to_numpy() for name in ("z", "padj"))
    yield {
        "method": "perseo-cv",
        "area": compute_pr_area(np.abs(z)),
        "calls": (padj < 0.05).sum(),
        "true": (padj < 0.05)[is_outlier].sum(),
    }


def measure_false_outliers(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the estimated number of factors and the percentage of samples with a call, on counts without outliers."""
    n_features = options.features
    for n_samples, n_factors, heavy_tailed_fraction in ((20, 0, 0.0), (100, 0, 0.0), (100, 5, 0.0), (100, 5, 0.3)):
        log_mean = rng.normal(4, 2, (n_features, 1)) + rng.normal(0, 0.3, n_samples)
        log_mean += rng.normal(0, 0.2, (n_features, n_factors)) @ rng.normal(size=(n_factors, n_samples))
        size = rng.lognormal(3, 0.7, (n_features, 1))
        gamma_noise = rng.gamma(size, 1 / size, log_mean.shape)
        log_logistic_noise = np.exp(rng.logistic(0, 0.55 / np.sqrt(size), log_mean.shape))
        counts = rng.poisson(
            np.exp(log_mean)
            * np.where(rng.random((n_features, 1)) < heavy_tailed_fraction, log_logistic_noise, gamma_noise)
        )
        result = pc.select_families(counts, hidden="auto", **RUN_OPTIONS)
        row: Row = {
            "samples": n_samples,
            "factors": n_factors,
            "log-logistic": heavy_tailed_fraction,
            "found": result.hidden.shape[1],
        }
        yield row | {"% of samples with a call": 100 * result.outliers()["sample"].nunique() / n_samples}


def measure_cost(options: argparse.Namespace, rng: np.random.Generator) -> Iterator[Row]:
    """Yield the CPU time of a run with hidden factors, and of `outliers`, relative to that of the default run."""
    counts = load_population(options.data_directory, "rnaseq_gtex_abeille").matrix
    pc.select_families(counts[:100], hidden=2, **RUN_OPTIONS).outliers()
    start, _ = time.process_time(), pc.select_families(counts, **RUN_OPTIONS)
    default_end, result = time.process_time(), pc.select_families(counts, hidden="auto", **RUN_OPTIONS)
    hidden_end, _, outliers_end = time.process_time(), result.outliers(), time.process_time()
    ratios = {
        "selection": (hidden_end - default_end) / (default_end - start),
        "outliers": (outliers_end - hidden_end) / (default_end - start),
    }
    yield {"matrix": counts.shape, "factors": result.hidden.shape[1], **ratios}


if __name__ == "__main__":
    PARTS = {
        "power": measure_power,
        "null": measure_false_positives,
        "injected": measure_outlier_detection,
        "clean": measure_false_outliers,
        "cost": measure_cost,
    }
    run_parts(__doc__, PARTS, splits=5, features=2000)
