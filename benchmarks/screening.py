"""The time and log-score of screening against a full run, and each acquisition function's recall of rare families.

Run as `python -m benchmarks.screening DATA_DIRECTORY`.

Time, fits and loss come from real runs. Recall needs many runs, so those reuse the full run's scores, with the same
folds, instead of fitting. The benchmark fails if such a replayed run differs from the real one.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import perseo_cv as pc
from benchmarks.datasets import load_dataset
from benchmarks.known_families import simulate_dataset
from perseo_cv.api import build_run_plan
from perseo_cv.selection.cross_validation import score_features
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import SelectionRule
from perseo_cv.selection.scores import Scores
from perseo_cv.selection.screening.acquisition import ACQUISITION_FUNCTIONS
from perseo_cv.selection.screening.active_learning import Screening, run_active_learning
from perseo_cv.selection.screening.allocation import score_with_screening
from perseo_cv.selection.screening.feature_summaries import summarise_features
from perseo_cv.status import Status
from perseo_cv.study.study import prepare_study

SCREEN_FRACTION = 0.1
SIMULATED_FRACTIONS = {"NBI": 0.5, "LOGNO": 0.2, "PIG": 0.14, "PO": 0.12, "ZINBI": 0.02, "logLO": 0.02}
# In a real data set, a family is rare if it wins less than `RARE_FRACTION` of the full run's features, but at least
# `MIN_WINS` of them.
RARE_FRACTION, MIN_WINS = 0.1, 10


def time_selection(arguments: dict[str, Any], screen: float | None) -> tuple[pc.Result, float]:
    """Return the result of a run on one core, and its CPU time."""
    start = time.process_time()
    result = pc.select_families(**arguments, screen=screen, n_jobs=1, progress=False)
    assert len(result.best)
    return result, time.process_time() - start


def compare_with_full_run(full_result: pc.Result, screened_result: pc.Result) -> dict[str, float]:
    """Compare the features with a winner. The loss is in the full run's log-score, in nats per observation."""
    feature_indices, scores = np.flatnonzero(full_result.choice.winner >= 0), full_result.score_arrays
    full_winners = full_result.choice.winner[feature_indices]
    screened_winners = screened_result.choice.winner[feature_indices]
    assert (screened_winners >= 0).all()
    return {
        "fits": (screened_result.score_arrays.status[feature_indices] != Status.SCREENED_OUT).mean(),
        "loss": (
            (scores.log_score[feature_indices, full_winners] - scores.log_score[feature_indices, screened_winners])
            / scores.n_scored[feature_indices]
        ).mean(),
        "same winner": (full_winners == screened_winners).mean(),
    }


def extract_scores(full_result: pc.Result, plan: EvaluationPlan, feature_indices: np.ndarray) -> Scores:
    scores = full_result.score_arrays
    candidate_indices = [full_result.candidates.index(candidate.name) for candidate in plan.candidates]
    entries = np.ix_(feature_indices, candidate_indices)
    pairs = np.ix_(feature_indices, candidate_indices, candidate_indices)
    return Scores(
        *(getattr(scores, name)[feature_indices] for name in ("n_observed", "n_scored", "n_clusters")),
        *(
            getattr(scores, name)[entries]
            for name in ("status", "df", "random_df", "loglik", "log_score", "crps", "log_marginal")
        ),
        *(
            {name: array[pairs] for name, array in arrays_by_score.items()}
            for arrays_by_score in (scores.paired_se, scores.max_paired_difference)
        ),
        tuple(scores.fits[candidate_index].select_features(feature_indices) for candidate_index in candidate_indices),
    )


@contextmanager
def patch_scoring(full_result: pc.Result) -> Iterator[None]:
    """Make screening reuse the scores and feature summaries of `full_result` instead of computing them."""

    def get_cached_scores(study: object, plan: EvaluationPlan, workers: object, feature_indices: np.ndarray) -> Scores:
        return extract_scores(full_result, plan, feature_indices)

    summaries = summarise_features(full_result.study, full_result.plan.full_state, full_result.workers)
    with (
        mock.patch("perseo_cv.selection.screening.active_learning.summarise_features", lambda *_: summaries),
        mock.patch("perseo_cv.selection.screening.active_learning.score_features", get_cached_scores),
        mock.patch("perseo_cv.selection.screening.allocation.score_features", get_cached_scores),
    ):
        yield


def run_screening(full_result: pc.Result, acquisition: str, seed: int) -> tuple[pc.Result, np.ndarray, list[str]]:
    """Return the result, the indices of the fully evaluated features, and the shortlist of families."""
    study = replace(full_result.study, seed=seed)
    arguments = study, full_result.plan, full_result.workers, pc.Screen(SCREEN_FRACTION, acquisition), full_result.rule
    scores, weight, _ = score_with_screening(*arguments)
    subset = run_active_learning(*arguments)
    return (
        replace(full_result, score_arrays=scores, pooling_weight=weight),
        subset.feature_indices,
        Screening.from_subset(study, subset).shortlist,
    )


def run_top_four_vote(full_result: pc.Result, seed: int) -> tuple[pc.Result, np.ndarray, list[str]]:
    """Apply PERSEO's method: random features vote by BIC without covariates; all features get the top four families."""
    usable_indices, rule = np.flatnonzero(full_result.choice.winner >= 0), SelectionRule("bic")
    voter_indices = np.random.default_rng(seed).choice(
        usable_indices, round(SCREEN_FRACTION * len(usable_indices)), replace=False
    )
    study = prepare_study(full_result.study.dataset, cv=None)
    bic = score_features(
        study,
        build_run_plan(study, rule, full_result.workers, full_result.candidates, None, "learned", 1.0),
        full_result.workers,
        voter_indices,
    ).bic
    top_indices = pd.Series(np.nan_to_num(bic, nan=np.inf).argmin(axis=1)).value_counts().index[:4].tolist()
    plan, all_indices = full_result.build_refit_plan(top_indices), np.arange(len(full_result.features))
    scores = Scores.allocate(full_result.plan, len(all_indices))
    scores.assign_features(extract_scores(full_result, plan, all_indices), all_indices, top_indices)
    return (
        replace(full_result, score_arrays=scores),
        voter_indices,
        [full_result.candidates[index] for index in top_indices],
    )


def measure_recall(full_result: pc.Result, rare_families: list[str], n_seeds: int) -> pd.DataFrame:
    """Return, by method and seed, the mean over `rare_families` of the recall of their features in `full_result`."""
    winners, rows = full_result.best["family"].to_numpy(), {}
    for method in [*ACQUISITION_FUNCTIONS, "top-four vote"]:
        for seed in range(n_seeds):
            result, subset, shortlist = (
                run_screening(full_result, method, seed)
                if method in ACQUISITION_FUNCTIONS
                else run_top_four_vote(full_result, seed)
            )
            selected_families = result.best["family"].to_numpy()
            rows[method, seed] = {
                "named": np.mean([(selected_families[winners == family] == family).mean() for family in rare_families]),
                "in subset": np.mean(
                    [(winners[subset] == family).sum() / (winners == family).sum() for family in rare_families]
                ),
                "shortlisted": np.isin(rare_families, shortlist).mean(),
                **compare_with_full_run(full_result, result),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["method", "seed"])


def find_rare_families(full_result: pc.Result) -> list[str]:
    wins = full_result.best["family"].value_counts()
    return list(wins.index[(wins < RARE_FRACTION * wins.sum()) & (wins >= MIN_WINS)])


def print_recall_table(title: str, runs: pd.DataFrame) -> None:
    table = runs.groupby("method", sort=False).mean()
    table.insert(1, "its se", runs["named"].groupby("method").sem())
    print(
        f"{title}\n{table.to_string(float_format='{:.3f}'.format, formatters={'loss': '{:.5f}'.format})}\n", flush=True
    )


def iterate_inputs(data_directory: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in ("rnaseq_yeast48", "sc_mixology_celseq2"):
        data = load_dataset(data_directory, name)
        yield name, {"matrix": data.matrix, "samples": data.samples, "design": data.design}
    simulated = simulate_dataset("count", SIMULATED_FRACTIONS, 20_000, 100, np.random.default_rng(2027))
    yield (
        "simulated",
        {
            "matrix": simulated.matrix,
            "samples": simulated.samples,
            "design": "~ group",
            "families": [*SIMULATED_FRACTIONS],
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    costs, recalls = {}, []
    for name, arguments in iterate_inputs(options.data_directory):
        # A warm-up run loads the compiled code.
        time_selection(arguments | {"matrix": arguments["matrix"].iloc[::40]}, SCREEN_FRACTION)
        full_result, full_time = time_selection(arguments, None)
        screened_result, screened_time = time_selection(arguments, SCREEN_FRACTION)
        costs[name] = {"time": screened_time / full_time, **compare_with_full_run(full_result, screened_result)}
        rare_families = (
            [family for family, fraction in SIMULATED_FRACTIONS.items() if fraction < RARE_FRACTION]
            if name == "simulated"
            else None
        )
        with patch_scoring(full_result):
            pd.testing.assert_frame_equal(
                run_screening(full_result, pc.Screen().acquisition, 0)[0].best, screened_result.best
            )
            if not (rare_families or find_rare_families(full_result)):
                name = f"{name}, pooling=False as pooling leaves no family rare"
                full_result = full_result.reselect(pooling=False)
            rare_families = rare_families or find_rare_families(full_result)
            recalls.append(measure_recall(full_result, rare_families, options.seeds))
        print_recall_table(
            f"{name}. Rare: {full_result.best['family'].value_counts()[rare_families].to_dict()}", recalls[-1]
        )
    print_recall_table("Mean of the matrices", pd.concat(recalls).groupby(["method", "seed"], sort=False).mean())
    table = pd.DataFrame.from_dict(costs, orient="index")
    print(f"screen={SCREEN_FRACTION} beside a full run\n{table.to_string(float_format='{:.5f}'.format)}")


if __name__ == "__main__":
    main()
