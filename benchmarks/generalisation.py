"""Log-scores of held-out samples of the real data sets, against edgeR for counts and limma otherwise.

Run as `python -m benchmarks.generalisation DATA_DIRECTORY`. It needs R with edgeR and statmod.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import PREDICTION_DATASETS, RealDataset, load_dataset
from benchmarks.outer_splits import draw_outer_split
from perseo_cv.study.cohorts import build_cohort

PEER_SCRIPT = Path(__file__).parent / "peers" / "predictive.R"
SMALL_TRAINING_SIZES = (8, 12)
MAX_TRAINING_SAMPLES, MAX_TEST_SAMPLES = 100, 100
# A feature's mean difference is clipped to this many nats, so that no single outlier dominates an average.
MAX_SCORE_DIFFERENCE = 5.0
# edgeR's users filter out the features with a lower mean count.
MIN_MEAN_COUNT = 10


@dataclass(frozen=True, eq=False)
class Holdout:
    """A random subset of a real data set's features, with training and test samples."""

    data: RealDataset
    train_ids: pd.Index
    test_ids: pd.Index
    seed: int

    @classmethod
    def draw_split(cls, data: RealDataset, n_train: int, n_features: int, seed: list[int]) -> Holdout:
        rng = np.random.default_rng(seed)
        train_ids, test_ids = draw_outer_split(data, n_train, rng)
        test_ids = test_ids[np.sort(rng.permutation(len(test_ids))[:MAX_TEST_SAMPLES])]
        matrix = data.matrix.iloc[np.sort(rng.permutation(len(data.matrix))[:n_features])]
        return cls(replace(data, matrix=matrix), train_ids, test_ids, int(rng.integers(2**31)))

    def run_selection(self, **options: object) -> pc.Result:
        data = self.data
        options |= {"groups": data.groups, "kind": data.kind, "trials": data.trials, "rng": self.seed}
        # The peers do not model missingness, so both methods score only the observed values.
        options["detection"] = None
        return pc.select_families(
            data.matrix[self.train_ids], data.samples, data.design, n_jobs=1, progress=False, **options
        )

    def compute_peer_scores(self, result: pc.Result) -> pd.DataFrame:
        """Return the peer's log-score of each test value, with the size factors and the design of `result`."""
        study, feature_indices = result.study, np.arange(len(result.features))
        cohort = build_cohort(study, self.data.matrix[self.test_ids], self.data.samples, trials=self.data.trials)
        partitions = (
            result.build_observations(feature_indices),
            result.plan.full_state.apply_to_cohort(cohort, study).build_observations(cohort.get_chunk(feature_indices)),
        )
        tables = {
            "design": np.vstack([partition.designs["mu"].values for partition in partitions]),
            "is_training": np.repeat([1, 0], [partition.y.shape[1] for partition in partitions]),
        }
        for name in ("y", "offset", "trials"):
            if getattr(partitions[0], name) is not None:
                tables[name] = np.hstack(
                    [np.broadcast_to(getattr(partition, name), partition.y.shape) for partition in partitions]
                )
        with tempfile.TemporaryDirectory() as directory:
            for name, values in tables.items():
                np.savetxt(Path(directory, f"{name}.tsv"), values, "%.12g", "\t")
            subprocess.run(["Rscript", PEER_SCRIPT, directory, study.kind.name], check=True)
            scores = pd.read_csv(Path(directory, "scores.tsv"), sep="\t", header=None)
        return scores.set_axis(result.features).set_axis(cohort.dataset.sample_ids, axis=1)

    def compute_gains(self, result: pc.Result, peer_scores: pd.DataFrame, column: str = "log_score") -> pd.Series:
        """Return each feature's mean log-score minus the peer's, over the values that the peer could score."""
        test_matrix = self.data.matrix[peer_scores.columns]
        if self.data.kind != "count":  # The peer scores every count, and the size factors need them all.
            test_matrix = test_matrix.where(peer_scores.notna())
        table = result.validate(test_matrix, self.data.samples, trials=self.data.trials, crps=False)
        perseo_means = table[column] / table["n"]
        peer_means = peer_scores.mean(axis=1).where(peer_scores.count(axis=1) == table["n"])
        return (
            (perseo_means - peer_means)
            .mask(perseo_means == peer_means, 0.0)
            .clip(-MAX_SCORE_DIFFERENCE, MAX_SCORE_DIFFERENCE)
            .dropna()
        )

    def filter_abundant(self, gains: pd.Series) -> pd.Series:
        means = self.data.matrix.loc[gains.index, self.train_ids].mean(axis=1)
        return gains[means >= MIN_MEAN_COUNT] if self.data.kind == "count" else gains

    def measure_gains(self) -> dict[str, float]:
        default_result = self.run_selection()
        peer_scores = self.compute_peer_scores(default_result)
        conventional_options = {"families": default_result.study.conventional_candidate, "cv": None, "criterion": "bic"}
        gains = self.compute_gains(default_result, peer_scores)
        conventional_gains = self.compute_gains(self.run_selection(**conventional_options), peer_scores)
        return {
            "trained on": len(self.train_ids),
            "features": len(gains),
            "default": gains.mean(),
            "median": gains.median(),
            "abundant": self.filter_abundant(gains).mean(),
            "conventional": conventional_gains.reindex(gains.index).mean(),
            "mixture": self.compute_gains(default_result, peer_scores, "log_score_mixture").mean(),
            "fixed": self.compute_gains(self.run_selection(priors="fixed"), peer_scores).mean(),
        }


def list_training_sizes(data: RealDataset) -> list[int]:
    large_size = min(data.matrix.shape[1] // 2, MAX_TRAINING_SAMPLES)
    return [*SMALL_TRAINING_SIZES, large_size] if large_size >= 20 else list(SMALL_TRAINING_SIZES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(PREDICTION_DATASETS))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--features", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pc.InputWarning)  # A sample can be all zeros in a subset of the features.
    rows = {}
    for name in options.sets:
        data = load_dataset(options.data_directory, name, PREDICTION_DATASETS[name])
        for n_train in list_training_sizes(data):
            holdouts = (
                Holdout.draw_split(data, n_train, options.features, [options.seed, n_train, split_index])
                for split_index in range(options.splits)
            )
            split_table = pd.DataFrame([holdout.measure_gains() for holdout in holdouts])
            rows[name, n_train] = {**split_table.mean(), "default, se": split_table["default"].sem()}
        print(name, "done", file=sys.stderr, flush=True)

    table = pd.DataFrame.from_dict(rows, orient="index")
    is_small = table.index.get_level_values(1).isin(SMALL_TRAINING_SIZES)
    averages = pd.DataFrame(
        {
            "small, mean": table[is_small].mean(),
            "small, median": table[is_small].median(),
            "large, mean": table[~is_small].mean(),
            "least": table.min(),
        }
    )
    print("Nats per unseen value above edgeR or limma")
    print(*(frame.to_string(float_format="{:.3f}".format) for frame in (table, averages.T)), sep="\n\n")


if __name__ == "__main__":
    main()
