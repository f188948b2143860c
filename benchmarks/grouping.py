"""The optimistic bias of folds that split a donor's samples, on plaque proteomics with four runs per donor.

Run as `python -m benchmarks.grouping DATA_DIRECTORY`.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import RealDataset, load_dataset
from benchmarks.generalisation import MAX_SCORE_DIFFERENCE
from benchmarks.outer_splits import draw_outer_split

GROUPINGS = {"ungrouped": None, "by specimen": "specimen", "by donor": "donor"}


def run_selection(data: RealDataset, sample_ids: pd.Index, groups: str | None, seed: int) -> pc.Result:
    return pc.select_families(
        data.matrix[sample_ids], data.samples, data.design, groups=groups, rng=seed, progress=False
    )


def compute_cv_scores(result: pc.Result) -> pd.Series:
    """Return, by feature, the winner's cross-validated log-score per observation."""
    scores = result.scores.merge(result.best[["family", "n"]].reset_index()).set_index("feature")
    return scores["log_score"] / scores["n"]


def summarise_differences(differences: pd.Series) -> dict[str, float]:
    return {
        "mean": differences.clip(-MAX_SCORE_DIFFERENCE, MAX_SCORE_DIFFERENCE).mean(),
        "median": differences.median(),
        "share above 0": (differences > 0).mean(),
    }


def compare_with_donor_folds(data: RealDataset, seed: int) -> pd.DataFrame:
    """On all samples: each grouping's score minus that of folds by donor."""
    results = {name: run_selection(data, data.matrix.columns, groups, seed) for name, groups in GROUPINGS.items()}
    scores = pd.DataFrame({name: compute_cv_scores(result) for name, result in results.items()}).dropna()
    donor_winners = results["by donor"].best["family"][scores.index]
    rows = {
        name: summarise_differences(scores[name] - scores["by donor"])
        | {"same winner": (result.best["family"][scores.index] == donor_winners).mean()}
        | {"decisive": result.best["decisive"].sum(), "features": len(scores)}
        for name, result in results.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def compare_with_new_donors(data: RealDataset, seed: int) -> pd.DataFrame:
    """On seven of the ten donors: each grouping's score minus its winners' score on the other three."""
    train_ids, test_ids = draw_outer_split(data, 28, np.random.default_rng(seed))
    differences = {}
    for name, groups in GROUPINGS.items():
        table = run_selection(data, train_ids, groups, seed).validate(data.matrix[test_ids], data.samples, crps=False)
        differences[name] = table["cv_log_score"] / table["cv_n"] - table["log_score"] / table["n"]
    return pd.DataFrame(
        {name: summarise_differences(difference) for name, difference in pd.DataFrame(differences).dropna().items()}
    ).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    data = load_dataset(options.data_directory, "proteomics_plaque_diann")
    for compare_scores in (compare_with_donor_folds, compare_with_new_donors):
        repeats = pd.concat(compare_scores(data, options.seed + repeat) for repeat in range(options.repeats))
        by_grouping = repeats.groupby(level=0, sort=False)
        table = by_grouping.mean().assign(**{"se of mean": by_grouping["mean"].sem()})
        print(compare_scores.__doc__, table.to_string(float_format="{:.3f}".format), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
