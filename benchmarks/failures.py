"""The failure rate of fits on all features of each real data set, with the default candidates and with all families."""

import argparse
from pathlib import Path

import perseo_cv as pc
from benchmarks.datasets import DATASETS, load_dataset

MIN_NON_ZERO_COUNT = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of the data sets")
    data_directory = parser.parse_args().data_directory
    for families in (None, "all"):
        for name in DATASETS:
            data = load_dataset(data_directory, name)
            options = {"trials": data.trials, "groups": data.groups, "families": families, "progress": False}
            result = pc.select_families(data.matrix, data.samples, data.design, **options)
            scores = result.scores
            is_unexplained_nan = scores[["loglik", "log_score"]].isna().any(axis=1) & (scores["status"] == "ok")
            is_informative = scores["feature"].map((data.matrix > 0).sum(axis=1) >= MIN_NON_ZERO_COUNT)
            failed_families = scores["family"][scores["status"].str.startswith("failed") & is_informative]
            print(
                f"{name}, {families or 'defaults'}: {result.study.kind.name}, {len(result.candidates)} candidates, "
                f"{len(result.best):,} of {len(data.matrix):,} features, "
                f"{is_unexplained_nan.sum()} NaN without a reason. "
                f"With {MIN_NON_ZERO_COUNT} non-zero values, {len(failed_families)} of {is_informative.sum():,} failed",
                failed_families.value_counts().to_dict(),
                flush=True,
            )


if __name__ == "__main__":
    main()
