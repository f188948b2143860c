"""The findings of a run, as prose for the page's sections on differences, samples and families.

Each `_describe_*` function yields the text of one paragraph, in pieces that are joined with spaces.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.errors import format_count, inflect
from perseo_cv.prediction.summaries import compare_with_cv
from perseo_cv.report.contents import MAX_DISPLAYED_CONTRASTS, ReportContents
from perseo_cv.report.contrasts import ContrastResult
from perseo_cv.report.formatting import format_percent
from perseo_cv.report.input_checks import DEFAULT_ALPHA
from perseo_cv.report.measures import compute_agreement, select_winners_by_criterion
from perseo_cv.report.structure import CovariateRole
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE, TIE_TOLERANCE
from perseo_cv.selection.summary import describe_hidden_structure, describe_rule, tabulate_winners
from perseo_cv.status import Status
from perseo_cv.study.notes import describe_size_factor_confounding

# Below this coverage, 95% prediction intervals exclude more than twice the nominal fraction of values.
_MIN_COVERAGE = 0.9
_ADVICE_BY_ROLE = {
    CovariateRole.LEFT_OUT: "If such a column is no consequence of what is tested, consider adding it to the design.",
    CovariateRole.REPEATS: (
        "Samples that share a donor or the like are not independent: consider a random intercept for it."
    ),
}


def build_findings(contents: ReportContents) -> dict[str, dict[str, str]]:
    """Return the paragraphs by section and topic. Topics that do not apply to the run are omitted."""
    sections = {
        "differences": _collect_difference_topics(contents),
        "samples": _collect_sample_topics(contents),
        "families": _collect_family_topics(contents),
    }
    return {
        section: {topic: text for topic, sentences in topics.items() if (text := " ".join(sentences))}
        for section, topics in sections.items()
    }


def list_test_caveats(contents: ReportContents) -> Iterator[str]:
    """Yield, by contrast and status, the number of features with a winner whose test failed, was skipped or flagged."""
    for contrast in contents.contrasts:
        statuses = contrast.table["status"]
        test_statuses = statuses[statuses != contents.analysis.best["status"].reindex(statuses.index)]
        for status, count in test_statuses.value_counts().items():
            yield f"Test of “{contrast.name}”, for {format_count(count, 'feature')}: {status}."


def _collect_difference_topics(contents: ReportContents) -> dict[str, Iterator[str]]:
    """Return the topics on the number of significant features in each contrast."""
    n_features = len(contents.analysis.features)
    topics = {contrast.name: _describe_contrast(contrast, n_features) for contrast in contents.contrasts}
    return topics | {"How to read this": _describe_interpretation(contents)}


def _describe_contrast(contrast: ContrastResult, n_features: int) -> Iterator[str]:
    table = contrast.table
    effects, n_tested = table["log2FoldChange"][table["padj"] < DEFAULT_ALPHA], table["pvalue"].count()
    directions = f": {(effects > 0).sum():,} up and {(effects < 0).sum():,} down" if effects.count() else ""
    yield f"{len(effects):,} of {format_count(n_tested, 'tested feature')} {inflect(len(effects), 'has', 'have')}"
    yield f"an {contrast.padj_label} below {DEFAULT_ALPHA}{directions}."
    if len(table) < n_features:
        yield f"The table that was passed holds only {len(table):,} of the run's {format_count(n_features, 'feature')}."


def _describe_interpretation(contents: ReportContents) -> Iterator[str]:
    contrasts = contents.contrasts
    if any(contrast.compares_levels and contrast.has_effect for contrast in contrasts):
        yield "Up means higher in the level that is named first."
    for contrast in contrasts:
        if contrast.has_effect and contrast.name == contrast.find_variable(contents.analysis.study):
            yield f"The effect of {contrast.name} is per unit of it."
    adjustments = dict.fromkeys(contrast.adjustment for contrast in contrasts)
    for adjustment in adjustments:
        names = ", ".join(f"“{contrast.name}”" for contrast in contrasts if contrast.adjustment == adjustment)
        subject = "P-values" if len(adjustments) == 1 else f"The p-values of {names}"
        if adjustment:
            yield f"{subject} were adjusted by {adjustment}."
        else:
            yield f"{subject} do not allow for the number of tests, so chance alone calls about one feature in twenty."
    if len(contrasts) > MAX_DISPLAYED_CONTRASTS:
        yield f"The plots and the table show the first {MAX_DISPLAYED_CONTRASTS} of these {len(contrasts)} contrasts."


def _collect_sample_topics(contents: ReportContents) -> dict[str, Iterator[str]]:
    """Return the topics on the structure among the samples, and on outlier samples."""
    return {
        "Structure": _describe_principal_components(contents),
        "Hidden factors": iter(describe_hidden_structure(contents.analysis)),
        "Size factors": _describe_size_factor_range(contents),
        "Outliers": _describe_outliers(contents),
    }


def _describe_principal_components(contents: ReportContents) -> Iterator[str]:
    if (components := contents.components) is None:
        return
    n_features = len(components.loadings)
    yield f"The first principal component holds {format_percent(components.variance_fractions.iloc[0])} of the variance"
    yield f"of the {format_count(n_features, 'feature')} that {inflect(n_features, 'varies', 'vary')} most."
    omitted_covariates = defaultdict(list)
    for component, associations in contents.covariate_associations.items():
        for column, _, role in associations:
            if role in _ADVICE_BY_ROLE:
                omitted_covariates[column, role].append(component)
    for (column, _), component_names in omitted_covariates.items():
        yield f"The design leaves out {column}, which follows {', '.join(component_names)}."
    yield from dict.fromkeys(_ADVICE_BY_ROLE[role] for _, role in omitted_covariates)
    study = contents.analysis.study
    if not omitted_covariates and set(study.dataset.samples.columns) - set(study.designs["mu"].variables):
        yield "No other column of the sample table clearly adds to the design on a leading component."


def _describe_size_factor_range(contents: ReportContents) -> Iterator[str]:
    if (size_factors := contents.analysis.size_factors) is None:
        return
    if contents.include_values:
        yield (
            f"They run from {size_factors.min():.3g} ({size_factors.idxmin()}) "
            f"to {size_factors.max():.3g} ({size_factors.idxmax()})."
        )
    yield from describe_size_factor_confounding(np.log(size_factors.to_numpy()), contents.analysis.study.designs["mu"])


def _describe_outliers(contents: ReportContents) -> Iterator[str]:
    if (diagnostics := contents.sample_diagnostics) is None:
        return
    if len(outlier_ids := diagnostics.index[diagnostics["outlier"]]):
        id_list = f" ({', '.join(outlier_ids)})" if contents.include_values else ""
        count_text = format_count(len(outlier_ids), "sample")
        yield f"Predicted much worse than the rest, and worth a look: {count_text}{id_list}."
    else:
        yield "No sample stands out as badly predicted."


def _collect_family_topics(contents: ReportContents) -> dict[str, Iterator[str]]:
    """Return the topics on the selected families, and on the reliability of the selection."""
    analysis = contents.analysis
    topics = {"Winners": _describe_winners(analysis)}
    if contents.n_winners and len(analysis.candidates) > 1:
        topics |= {"Certainty": _describe_certainty(analysis), "Criteria": _describe_criteria(analysis)}
    if contents.held_out:
        topics["Gain"] = _describe_gain(analysis, contents.held_out.gains)
    if contents.validation is not None:
        topics["New samples"] = _describe_validation(contents.validation)
    if contents.held_out:
        topics["Calibration"] = _describe_calibration(contents.held_out.residuals, contents.n_winners)
    return topics


def _describe_winners(analysis: Analysis) -> Iterator[str]:
    table, total_text = tabulate_winners(analysis), format_count(len(analysis.features), "feature")
    if not (n_winners := table["features"].sum()):
        yield "No family could be chosen for any feature. The reasons are under “What was skipped”."
        return
    if len(table) == 1:
        yield f"{table.index[0]} was the only candidate, so nothing was compared."
        yield f"It could be scored on {n_winners:,} of {total_text}."
        return
    yield f"A family was chosen for {n_winners:,} of {total_text}, by {describe_rule(analysis)}."
    (top_family, top_fraction), *runners_up = table["share"][table["features"] > 0].head(3).items()
    runners_up_text = " and ".join(f"{family} {format_percent(fraction)}" for family, fraction in runners_up)
    yield f"{top_family} won {format_percent(top_fraction)} of them{', ' if runners_up else ''}{runners_up_text}."
    conventional = analysis.study.conventional_candidate
    if conventional in table.index:
        outcome = f"won {format_count(table['features'][conventional], 'feature')}"
    else:
        outcome = "was not a candidate"
    yield f"{conventional}, the conventional family for such data, {outcome}."
    yield from analysis.notes


def _describe_certainty(analysis: Analysis) -> Iterator[str]:
    best = analysis.best.dropna(subset="family")
    is_decisive, lacks_runner_up = best["decisive"], best["runner_up"].isna()
    if is_decisive.any():
        count_text = f"{format_count(is_decisive.sum(), 'feature')} ({format_percent(is_decisive.mean())})"
        yield f"The winner is decisively ahead of its best rival for {count_text}."
    else:
        yield "No winner is decisively ahead of its best rival."
    if lacks_runner_up.any():
        count_text = format_count(lacks_runner_up.sum(), "feature")
        yield f"For {count_text}, there is no runner-up, as no other candidate has a finite score."
    if not (is_decisive | lacks_runner_up).all():
        yield "Where the data do not clearly separate the two, read the winner as a best guess."
    max_scores = np.fmax.reduce(analysis.score_arrays.log_score, axis=1)
    winner_scores = analysis.score_arrays.log_score[np.arange(len(max_scores)), analysis.choice.winner]
    is_overruled = (winner_scores < max_scores - TIE_TOLERANCE) & (analysis.choice.winner != NO_CANDIDATE)
    if analysis.rule.is_pooled and is_overruled.any():
        count_text = format_count(is_overruled.sum(), "feature")
        yield f"For {count_text}, pooling or the marginal likelihood overrules the best score."


def _describe_criteria(analysis: Analysis) -> Iterator[str]:
    families = select_winners_by_criterion(analysis)
    agreements = {name: compute_agreement(families.iloc[:, 0], families[name]) for name in families.columns[1:]}
    disagreements = [
        f"{format_percent(1 - agreement)} by {name.replace('log-score', 'log-score without pooling')}"
        for name, agreement in agreements.items()
        if not np.isnan(agreement)
    ]
    if disagreements:
        yield f"The share of features that would get another family is {', '.join(disagreements)}."
    if (analysis.score_arrays.status == Status.SCREENED_OUT).any():
        yield "Each criterion chose among the candidates that screening left, so a full run may differ more."
    if not analysis.plan.fold_states:
        yield "No samples were held out, so nothing here shows how well the winners predict."


def _describe_gain(analysis: Analysis, gains: pd.Series) -> Iterator[str]:
    conventional, families = analysis.study.conventional_candidate, analysis.best["family"]
    gains = gains[families.notna() & (families != conventional)]
    if len(finite_gains := gains[np.isfinite(gains)]):
        median_gain = finite_gains.median()
        yield (
            f"Over the {format_count(len(finite_gains), 'feature')} with another winner and finite held-out scores, "
            f"the median gain in log-score over {conventional} is {median_gain:+.3f} per sample: a typical held-out "
            f"value is {np.exp(min(median_gain, 700)):.4g} times as probable."
        )
        yield "This is optimistic, because the same samples chose the winners. Only new samples give a fair figure."
    for family, count in ((conventional, np.isposinf(gains).sum()), ("the winner", np.isneginf(gains).sum())):
        if count:
            yield f"For {format_count(count, 'feature')}, {family} gave a held-out value no probability at all."
    if n_unscored := gains.isna().sum():
        count_text = format_count(n_unscored, "feature")
        yield f"For {count_text}, the winner or {conventional} has no held-out score to compare."


def _describe_validation(table: pd.DataFrame) -> Iterator[str]:
    comparison = compare_with_cv(table)
    if comparison.empty or not comparison["features"].iloc[0]:
        yield "No feature has finite scores on the new samples that can be compared."
    else:
        means = comparison["mean"]
        yield (
            f"Over {format_count(comparison['features'].iloc[0], 'feature')}, the mean log-score per new sample is "
            f"{means['new samples, winner']:.3f} for the winners and {means['new samples, mixture']:.3f} for the "
            "mixture of all candidates (higher is better)."
        )
        if "cross-validated, winner" in means:
            yield f"The winners' cross-validated score, which is optimistic, is {means['cross-validated, winner']:.3f}."
    failure_statuses = table["status"][table["family"].notna() & (table["status"] != Status.OK.text)]
    for status, count in failure_statuses.value_counts().items():
        yield f"Left out of this: {format_count(count, 'feature')} ({status})."


def _describe_calibration(residuals: pd.DataFrame, n_winners: int) -> Iterator[str]:
    if not (n_values := residuals.count().sum()):
        return
    coverage = (residuals.abs() < special.ndtri(0.975)).sum().sum() / n_values
    yield f"The winners' 95% prediction intervals hold {coverage:.1%} of the held-out values"
    if len(residuals) == n_winners:
        yield "of all features."
    else:
        yield f"of {format_count(len(residuals), 'feature')} drawn at random."
    if coverage < _MIN_COVERAGE:
        yield "That is well short: the predictions are too narrow, as they tend to be with few samples."
