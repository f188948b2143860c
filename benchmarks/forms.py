"""Fold changes from common transformations of a count matrix, with the kind inferred, against those from the counts.

python -m benchmarks.forms DATA
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import DATASETS, PREDICTION_DATASETS
from perseo_cv.data.pipeline import as_dataset

MAX_FEATURES, MAX_SAMPLES = 3000, 600
# A well-expressed feature has at least these means in both groups. The pseudocount of log(CPM + 1) itself shrinks a
# log fold change by the factor CPM / (CPM + 1).
MIN_MEAN_COUNT, MIN_MEAN_CPM = 20, 20
CONVENTIONAL_FAMILIES = {"count": "NBI", "positive": "LOGNO+0", "real": "NO"}


def transform_counts(
    counts: pd.DataFrame, in_second_group: pd.Series, rng: np.random.Generator
) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "log2(CPM + 1)", np.log2(counts / counts.sum() * 1e6 + 1)
    yield "length-scaled", counts * rng.lognormal(0, 0.3, (len(counts), 1)) * rng.lognormal(0, 0.05, counts.shape)
    yield "unevenly loaded", counts * (np.where(in_second_group, 1.4, 1) * rng.lognormal(0, 0.2, len(in_second_group)))


def assign_groups(data: pc.Dataset, design: str) -> pd.Series:
    """Return a mask of the second group: the samples outside the first level of the last variable of `design`.

    If `design` has no variable, it is the samples whose library size is above the median.
    """
    variable = design.split()[-1]
    if variable == "1":
        return data.matrix.sum() > data.matrix.sum().median()
    return data.samples[variable] != data.samples[variable].iloc[0]


def estimate_fold_changes(matrix: pd.DataFrame, in_second_group: pd.Series) -> tuple[str, pd.Series]:
    data = as_dataset(matrix, pd.DataFrame({"group": in_second_group.map({False: "a", True: "b"})}))
    family = CONVENTIONAL_FAMILIES[data.kind]
    if not (matrix == 0).any(axis=None):
        family = family.removesuffix("+0")
    result = pc.select_families(data, design="~ group", families=family, cv=None, criterion="aic", progress=False)
    return data.kind, result.test(["group", "b", "a"])["log2FoldChange"]


def compare_fold_changes(data: pc.Dataset, design: str) -> Iterator[dict[str, object]]:
    """Yield, per transformation, the slope of its fold changes on those of the counts, and their median difference."""
    rng = np.random.default_rng(0)
    sample_ids = rng.permutation(data.sample_ids)[:MAX_SAMPLES]
    counts, in_second_group = data.matrix[sample_ids], assign_groups(data, design)[sample_ids]
    min_group_mean = counts.T.groupby(in_second_group).mean().min()
    is_well_expressed = (min_group_mean >= MIN_MEAN_COUNT) & (
        min_group_mean / counts.sum().mean() * 1e6 >= MIN_MEAN_CPM
    )
    # Sparse data sets have few well-expressed features, so up to half of the subsample is reserved for them.
    well_expressed_ids = rng.permutation(counts.index[is_well_expressed])[: MAX_FEATURES // 2]
    feature_ids = pd.Index([*well_expressed_ids, *rng.permutation(counts.index.difference(well_expressed_ids))])
    feature_ids = feature_ids[:MAX_FEATURES]
    _, expected = estimate_fold_changes(counts.loc[feature_ids], in_second_group)
    for name, matrix in transform_counts(counts, in_second_group, rng):
        kind, actual = estimate_fold_changes(matrix.loc[feature_ids], in_second_group)
        pairs = pd.DataFrame({"x": expected, "y": actual})[is_well_expressed[feature_ids]].dropna()
        slope = np.polyfit(pairs["x"], pairs["y"], 1)[0] if len(pairs) > 2 else np.nan
        yield {"form": name, "kind": kind, "n": len(pairs), "slope": slope, "shift": (pairs["y"] - pairs["x"]).median()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    data_directory, rows = parser.parse_args().data_directory, []
    for name, config in (DATASETS | PREDICTION_DATASETS).items():
        data = pc.read(data_directory / name / "matrix.tsv.gz", samples=data_directory / name / "samples.tsv")
        print(f"{name}: {data.kind}", flush=True)
        if data.kind == "count" and not (data_directory / name / "totals.tsv.gz").exists():
            rows += [{"set": name} | row for row in compare_fold_changes(data, config.design)]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
