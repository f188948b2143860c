"""The text summary of a run: its winners, notes and caveats."""

import textwrap

import numpy as np
import pandas as pd

from perseo_cv.errors import format_count, inflect
from perseo_cv.learning.detection import describe_detection
from perseo_cv.learning.residual_structure import describe_residual_structure
from perseo_cv.learning.state import describe_priors, describe_size_factors
from perseo_cv.numerics.arrays import Bools
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.selection.scores import MIN_BIC_MARGIN
from perseo_cv.status import Status

_LINE_WIDTH = 110


def format_summary(analysis: Analysis) -> str:
    """Return the text of `Result.summary`: a heading, the table of winners, the notes and the caveats."""
    n_features, n_samples = analysis.study.dataset.values.shape
    heading = (
        f"{format_count(n_features, 'feature')}, {format_count(n_samples, 'sample')}. "
        f"Families chosen by {describe_rule(analysis)}."
    )
    table = tabulate_winners(analysis).reset_index().to_string(index=False, formatters={"share": "{:.1%}".format})
    lines = [*collect_notes(analysis), *collect_caveats(analysis)]
    paragraphs = (textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False) for line in lines)
    return "\n".join([heading, "", table, "", *paragraphs])


def describe_rule(analysis: Analysis) -> str:
    """Return the criterion as a phrase that completes "Families chosen by"."""
    rule = analysis.rule
    return {
        "log_score": "held-out log-score" + (", pooled over features" if rule.is_pooled else ""),
        "crps": "held-out CRPS",
        "gaic": f"GAIC with k = {rule.gaic_k:g}",
        "auto": f"BIC, or by held-out log-score where the top two are within {MIN_BIC_MARGIN:g}",
    }.get(rule.criterion, rule.criterion.upper())


def tabulate_winners(analysis: Analysis) -> pd.DataFrame:
    """Return, by candidate in descending order of wins: their number, their proportion, and the number decisive."""
    choice, n_candidates = analysis.choice, len(analysis.candidates)
    n_wins = np.bincount(choice.winner[choice.winner != NO_CANDIDATE], minlength=n_candidates)
    n_decisive = np.bincount(choice.winner[choice.decisive], minlength=n_candidates)
    table = pd.DataFrame({"features": n_wins, "share": n_wins / max(int(n_wins.sum()), 1), "decisive": n_decisive})
    table.index = pd.Index(analysis.candidates, name="family")
    return table.sort_values("features", ascending=False, kind="stable")


def choose_example_feature(analysis: Analysis) -> str:
    """Return the id of a feature to plot, preferring one that an unconventional family wins, and then a decisive one.

    Among those it takes the median margin, because the largest margins tend to be anomalies.
    """
    best = analysis.best.dropna(subset="family")
    priority = best["decisive"] + 2 * (best["family"] != analysis.study.conventional_candidate)
    margins = best["margin"][priority == priority.max()].sort_values(kind="stable")
    return margins.index[len(margins) // 2]


def describe_hidden_structure(analysis: Analysis) -> list[str]:
    """Return the note on the run's hidden factors or, if none were requested, on strong structure in its residuals."""
    plan = analysis.plan
    structure = None if plan.hidden else analysis.residual_structure
    return describe_residual_structure(analysis.study, plan.full_state, plan.hidden, structure)


def collect_notes(analysis: Analysis) -> list[str]:
    """Return the notes, without duplicates, on the input, on the estimates shared across features, and on the run."""
    study, full_state = analysis.study, analysis.plan.full_state
    learning_notes = [
        *describe_size_factors(study, full_state),
        *describe_detection(study, full_state.detection),
        describe_priors(full_state),
        *describe_hidden_structure(analysis),
    ]
    return list(dict.fromkeys([*study.notes, *learning_notes, *analysis.notes]))


def collect_caveats(analysis: Analysis) -> list[str]:
    """Return one line for each reason that features, candidates or values were skipped, failed or left unscored."""
    best, scores = analysis.best, analysis.score_arrays
    has_winner = analysis.choice.winner != NO_CANDIDATE
    lines = [
        f"Nothing was chosen for {format_count(count, 'feature')} ({reason})."
        for reason, count in best["status"][~has_winner].value_counts().items()
    ]
    for status in map(Status, np.unique(scores.status[has_winner])):
        if status != Status.OK:
            counts_text = _format_candidate_counts(analysis, scores.status[has_winner] == status)
            lines.append(f"{status.text.capitalize()}: {counts_text}.")
    if (is_infinite := np.isinf(scores.crps)).any():
        lines.append(f"CRPS is infinite, and so cannot win: {_format_candidate_counts(analysis, is_infinite)}.")
    unscored_counts = (scores.n_observed - scores.n_scored)[scores.n_scored > 0]
    if unscored_counts.any():
        n_values, n_features = unscored_counts.sum(), np.count_nonzero(unscored_counts)
        cause = inflect(
            n_values,
            "it was never held out, or its training samples cannot estimate its level of the design",
            "they were never held out, or their training samples cannot estimate their level of the design",
        )
        lines.append(
            f"{format_count(n_values, 'value')} of {format_count(n_features, 'feature')} "
            f"{inflect(n_values, 'is', 'are')} unscored for all candidates: {cause}."
        )
    if analysis.rule.criterion == "auto":
        n_cross_validated = np.count_nonzero(analysis.choice.is_held_out)
        lines.append(
            f"Cross-validation decided {format_count(n_cross_validated, 'feature')}, "
            f"and BIC {has_winner.sum() - n_cross_validated:,}."
        )
    return lines


def _format_candidate_counts(analysis: Analysis, is_affected: Bools) -> str:
    """Format a non-empty mask (n_features, n_candidates) as "NBI on 3, PO on 1 feature"."""
    counts = {name: count for name, count in zip(analysis.candidates, is_affected.sum(axis=0), strict=True) if count}
    noun = inflect(list(counts.values())[-1], "feature", "features")
    return ", ".join(f"{name} on {count:,}" for name, count in counts.items()) + f" {noun}"
