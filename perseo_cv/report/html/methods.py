"""The methods paragraph of the report, generated from the run's settings."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from perseo_cv.errors import format_count
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.report import structure
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.contrasts import ContrastResult
from perseo_cv.report.input_checks import DEFAULT_ALPHA
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import MIN_MARGIN_NATS
from perseo_cv.selection.summary import describe_rule
from perseo_cv.status import Status
from perseo_cv.version import __version__


def build_methods_paragraph(contents: ReportContents) -> str:
    analysis = contents.analysis
    sentences = [
        *_describe_models(analysis),
        *_describe_selection(analysis),
        *_describe_tests(contents),
        *_describe_diagnostics(contents),
    ]
    return " ".join(sentences)


def describe_candidate(candidate: Candidate) -> str:
    """Return a description such as "logistic, after a log transform, with a point mass at 0"."""
    phrases = [candidate.family.title]
    if candidate.transform.name not in ("identity", "zscore"):
        phrases.append(f"after a {candidate.transform.name} transform")
    if candidate.mass_points:
        phrases.append("with a point mass at " + " and at ".join(f"{point:g}" for point in candidate.mass_points))
    return ", ".join(phrases)


def _describe_models(analysis: Analysis) -> Iterator[str]:
    study, candidates = analysis.study, analysis.plan.candidates
    n_features, n_samples = study.dataset.values.shape
    yield (
        f"Each of {format_count(n_features, 'feature')}, measured in {format_count(n_samples, 'sample')}, was modelled "
        f"with perseo-cv {__version__} by distributional regression (GAMLSS; Rigby and Stasinopoulos 2005)."
    )
    yield f"The values were taken as {study.kind.description}."
    if n_skipped := np.count_nonzero(analysis.status != Status.OK):
        yield f"No family could be chosen for {format_count(n_skipped, 'feature')}, which took no part in any test."
    yield _describe_missing_values(analysis) + " None was imputed for a fit or a test."
    candidate_list = "; ".join(f"{candidate.name} ({describe_candidate(candidate)})" for candidate in candidates)
    if len(candidates) > 1:
        yield f"The candidates were: {candidate_list}."
    else:
        yield f"The only candidate was {candidate_list}."
    for parameter, design in study.designs.items():
        if design.variables or parameter == "mu":
            yield f"The design of {parameter} was {design.formula or 'a given matrix'}."
    yield from _describe_latent_terms(analysis)
    yield from _describe_offsets(analysis)
    if any(candidate.transform.rounded for candidate in candidates):
        yield "Continuous candidates gave each count the probability of the interval that rounds to it."
    elif any(candidate.transform.name != "identity" for candidate in candidates):
        yield "Densities were compared on the original scale, with the Jacobian of each transform."


def _describe_missing_values(analysis: Analysis) -> str:
    if (detection := analysis.plan.full_state.detection) is None:
        return "Missing values, if any, were left out for their feature alone."
    if isinstance(detection.mechanism, DetectionCurve):
        text = "Missing values counted as undetected, under a probit curve of detection learned from each training set"
    else:
        text = "Values that were missing or at most their feature's limit of detection were left-censored there"
    if detection.blocks:
        text += ", except for blocks of cells that were never measured"
    return text + "."


def _describe_latent_terms(analysis: Analysis) -> Iterator[str]:
    designs = analysis.plan.full_state.designs
    roles = {term.role for design in designs.values() for term in design.random_terms}
    if "intercept" in roles:
        yield "Random intercepts were integrated out by Laplace's approximation."
    if "smoother" in roles:
        yield "Smoothers were cubic P-splines (Eilers and Marx 1996), with their smoothness estimated for each feature."
    if designs["mu"].hidden_factors:
        yield (
            f"The design of mu also had {format_count(analysis.hidden.shape[1], 'hidden factor')}, which each half "
            "of the features took from the singular vectors of the other half's residuals. Tests allowed for their "
            "overlap with the tested term (Wang et al. 2017)."
        )


def _describe_offsets(analysis: Analysis) -> Iterator[str]:
    if (reference := analysis.plan.full_state.size_factor_reference) is not None:
        yield f"Size factors from {reference.method} entered as offsets."
    elif analysis.study.user_offset is not None:
        yield "Offsets were supplied with the data."
    elif analysis.study.kind.has_size_factors:
        yield "The samples were not normalised for depth or loading."


def _describe_selection(analysis: Analysis) -> Iterator[str]:
    study, plan = analysis.study, analysis.plan
    if plan.fold_states:
        yield (
            f"Held-out scores came from cross-validation ({study.cv_description}; seed {study.seed}), with "
            "everything that a fit uses learned from its training samples alone."
        )
    yield from _describe_priors(analysis)
    if len(plan.candidates) > 1:
        yield f"Each feature's family was chosen by {describe_rule(analysis)}."
        if analysis.rule.is_pooled:
            yield "Pooling estimates the candidates' shares in the whole matrix, and uses them as each feature's prior."
        if analysis.rule.is_pooled and np.isfinite(analysis.score_arrays.log_marginal).any():
            yield "Between nested candidates whose scores were within noise, the marginal likelihood decided."
        yield (
            "A choice was called decisive if the winner's lead over its best rival passed a one-sided paired t test "
            "at 2.5%, and no one sample or group made up half of it."
        )
        if analysis.rule.criterion != "crps":
            yield f"The lead also had to exceed {MIN_MARGIN_NATS:g} nats, and the winner to hold 99% of the weight."
    yield from analysis.notes


def _describe_priors(analysis: Analysis) -> Iterator[str]:
    priors = analysis.plan.full_state.priors
    if priors.is_flat:
        yield "All fits were by plain maximum likelihood."
        return
    source = "learned across features in each training set by empirical Bayes" if priors.learned else "weak and fixed"
    yield f"The priors of scale, shape and effects were {source} (shrinkage {priors.shrinkage:g})."
    if not any(fit.is_point_estimate for fit in analysis.score_arrays.fits):
        yield "Predictions were integrated over the approximate posterior of location and scale."
    yield "Information criteria came from plain maximum likelihood."


def _describe_diagnostics(contents: ReportContents) -> Iterator[str]:
    if contents.held_out:
        yield "Calibration was judged by held-out randomised quantile residuals (Dunn and Smyth 1996)"
        if (n_features := len(contents.held_out.residuals)) == contents.n_winners:
            yield "of all features with a winner."
        else:
            yield f"of {format_count(n_features, 'feature')}, drawn at random with the same seed."
        yield (
            "A sample was called badly predicted if the log root mean square of its residuals had a robust z-score "
            "above 3.5 among the samples. No sample was removed for that."
        )
    if contents.validation is not None:
        yield "New samples were scored with all coefficients, transforms and weights frozen."
    if contents.components is not None:
        yield (
            "Principal components came from the variance-stabilised values of the most variable features "
            f"({len(contents.components.loadings):,} of them), centred and not scaled. A column of the sample table "
            f"was said to follow a component if it explained at least {structure.MIN_R_SQUARED:.0%} of its variance, "
            f"with an F-test significant at {structure.ALPHA} after Bonferroni's correction."
        )


def _describe_tests(contents: ReportContents) -> Iterator[str]:
    """Describe each distinct test method once, naming the contrasts that used it."""
    names_by_method = defaultdict(list)
    for contrast in contents.contrasts:
        method = _describe_test_statistic(contents.analysis, contrast), *_describe_significance(contrast)
        names_by_method[method].append(contrast.name)
    for (statistic, *sentences), names in names_by_method.items():
        yield f"Differences ({'; '.join(names)}) were tested for each feature by {statistic}."
        yield from sentences
    if not contents.contrasts:
        return
    yield "Each feature was tested under its chosen family or, if that was unfit for the test, the next best that was."
    tables = [contrast.table for contrast in contents.contrasts]
    if any(
        candidate.mass_points or candidate.family.get_parameter_names("inflation")
        for candidate in contents.analysis.plan.candidates
    ):
        yield (
            "Under a family with a point mass or extra zeros, a test of the location included a logistic regression "
            "of presence, and the two p-values were combined by the method of Lancaster (1961)."
        )
    if any((table["status"] == Status.OUTLIER_EXCLUDED.text).any() for table in tables):
        yield "Where a difference rested on one sample, the feature was tested without it, and the larger p-value kept."
    if any("lfcShrunk" in table and table["lfcShrunk"].notna().any() for table in tables):
        yield "Shrunken effects are posterior means under a mixture of zero-centred normals (Stephens 2017)."


def _describe_test_statistic(analysis: Analysis, contrast: ContrastResult) -> str:
    study = analysis.study
    if study.has_unmodelled_groups and len(set(study.clusters)) < len(study.clusters):
        return f"a score test with the CR2 sandwich variance over {study.groups} (Bell and McCaffrey 2002)"
    if contrast.parameter != "mu" or not any(candidate.family.scale for candidate in analysis.plan.candidates):
        return "a likelihood ratio, divided by Pearson's dispersion where that was above 1"
    is_moderated = "df" in contrast.table and np.isinf(contrast.table["df"]).any()
    prior_clause = ", under priors of scale and shape learned across features" if is_moderated else ""
    return f"a likelihood ratio with the adjustment of Cox and Reid (1987){prior_clause}"


def _describe_significance(contrast: ContrastResult) -> Iterator[str]:
    if contrast.threshold:
        yield f"The null hypothesis was an effect within ±{contrast.threshold:g} (McCarthy and Smyth 2009)."
    if contrast.adjustment:
        yield (
            f"P-values were adjusted within each contrast by {contrast.adjustment}, counting for each the features "
            "that could have reached it (Tarone 1990)."
        )
    else:
        yield "P-values were not adjusted for multiple testing."
    yield f"A feature was called different at an {contrast.padj_label} below {DEFAULT_ALPHA}."
