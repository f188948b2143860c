"""The driver of `Result.test`: validate the arguments, test the features in chunks, and assemble the table.

docs/testing.md explains the method. It is implemented in:

- `nested`: the full and null fits of the likelihood ratio test, with the Cox-Reid adjustment and the Firth penalty.
- `statistics`: the moderated F statistic and the effect of one regression.
- `hurdle`: the hurdle test, which combines the tests of the location and of each point mass.
- `results_table`: confidence limits, shrunken effects and adjusted p-values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.chunks import Chunk, SparseChunk
from perseo_cv.design.contrasts import parse_hypotheses
from perseo_cv.errors import InputError, build_choice_error, format_list
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.priors import LearnedPriors
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.inference.depth import count_binned_rows, is_depth_confounded
from perseo_cv.inference.effects import LOG2_ODDS_RATIO, get_effect_scale
from perseo_cv.inference.factor_overlap import add_factor_overlap
from perseo_cv.inference.family_substitution import SMALL_COUNT_LIMIT, choose_test_candidates, has_hurdle_component
from perseo_cv.inference.hurdle import run_hurdle_test
from perseo_cv.inference.pseudoreplication import reject_pseudoreplication
from perseo_cv.inference.pvalues import combine_simes, invert_f_log_pvalue, resolve_adjustment_method
from perseo_cv.inference.results_table import build_results_table
from perseo_cv.inference.statistics import STATISTIC_COLUMNS, Comparison
from perseo_cv.learning.compression import estimate_compressed_rows
from perseo_cv.learning.empirical_bayes import learn_priors
from perseo_cv.learning.state import FoldState
from perseo_cv.learning.subsampling import select_prior_features, shuffle_features
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.selection.workers import limit_blas_threads
from perseo_cv.status import Status, format_statuses

# With fewer features, the variation of the scale between features cannot be estimated.
_MIN_FEATURES_FOR_PRIORS = 10
# A p-value far in the tail needs a more precise prior than a prediction does, so the priors of a test are learned from
# this multiple of the usual number of features.
_PRIOR_SUBSAMPLE_MULTIPLIER = 4


def run_differential_test(
    analysis: Analysis,
    contrast: Any,
    term: str | None,
    parameter: str,
    adjust: str | None,
    confidence_level: float,
    threshold: float,
    independent: bool,
) -> pd.DataFrame:
    """Return the table of `Result.test`, which documents the arguments."""
    study, adjustment_method = analysis.study, resolve_adjustment_method(adjust)
    design_name = _resolve_design_name(analysis, parameter)
    hypotheses = parse_hypotheses(study.designs[design_name], contrast, term)
    if not (isinstance(confidence_level, Real) and 0 < float(confidence_level) < 1):
        raise InputError(f"level must be a confidence level between 0 and 1, such as 0.95, got {confidence_level!r}.")
    if not (isinstance(threshold, Real) and 0 <= float(threshold) < math.inf):
        raise InputError(f"threshold must be a finite number >= 0, got {threshold!r}.")
    if threshold and hypotheses[0].is_joint:
        raise InputError(
            f"A joint test has no single effect to compare with threshold={threshold!r}. Test a contrast instead."
        )
    if not independent:
        reject_pseudoreplication(analysis, hypotheses[0].tested_columns, hypotheses[0].label)
    is_clustered = study.has_unmodelled_groups and len(np.unique(study.clusters)) < len(study.clusters)
    clusters = study.clusters if is_clustered else None
    base_mean, has_small_counts, log_size_factors = _summarise_abundance(analysis)
    candidates, candidate_indices = choose_test_candidates(analysis, parameter, has_small_counts)
    priors = _learn_moderation_priors(analysis, candidates)
    # Index -1, for no candidate or no outlier, selects the final None.
    family_names = np.array([*(candidate.name for candidate in candidates), None], object)
    sample_ids = np.array([*study.dataset.sample_ids, None], object)
    is_moderated = priors is not None and clusters is None
    annotation = study.dataset.annotation.set_axis(analysis.features)
    tables = []
    for hypothesis in hypotheses:
        comparison = Comparison(
            hypothesis, parameter, design_name, study.kind, study.sample_indices, clusters, log_size_factors, priors
        )
        statistics = _compute_statistics(analysis, candidates, candidate_indices, comparison)
        if nonlinear_statistics := [
            _compute_statistics(analysis, candidates, candidate_indices, replace(comparison, hypothesis=variant))
            for variant in hypothesis.nonlinear_variants
        ]:
            statistics = _combine_smoother_tests([statistics, *nonlinear_statistics])
        statistics[["effect", "standard_error", "tested", "reference"]] *= hypothesis.effect_multiplier
        table = build_results_table(
            statistics, hypothesis.is_joint, is_moderated, adjustment_method, confidence_level, threshold
        )
        table.insert(0, "baseMean", base_mean)
        table.insert(6, "family", family_names[candidate_indices])
        statuses = format_statuses(statistics["status"].to_numpy(int), analysis.rule.criterion, parameter)
        table.insert(7, "status", statuses)
        table["scale"] = statistics["scale"].where(table["pvalue"].notna(), None)
        if parameter == "mu" and get_effect_scale(study.kind) is LOG2_ODDS_RATIO:
            table["difference"] = (statistics["tested"] - statistics["reference"]).where(table["pvalue"].notna())
        if parameter != "mu":
            table["parameter"] = parameter
        table = table.assign(contrast=hypothesis.label, outlier=sample_ids[statistics["outlier"].to_numpy(int)])
        tables.append(table.set_axis(analysis.features).join(annotation, suffixes=("", "_annotation")))
    stacked = pd.concat(tables)
    scale_names = [get_effect_scale(study.kind).name] if parameter == "mu" else stacked["scale"].dropna().unique()
    stacked.attrs = {
        "label": format_list([hypothesis.label for hypothesis in hypotheses], 3),
        "scale": " or ".join(scale_names),
        "parameter": parameter,
        "level": confidence_level,
        "threshold": threshold,
        "adjust": adjustment_method,
        "run": analysis.run_id,
    }
    return stacked


def _resolve_design_name(analysis: Analysis, parameter: str) -> str:
    """Return the name of the design in which `parameter` is tested.

    If nu's design has no variables, a test of "nu" is one of presence (the hurdle component) on mu's design.
    """
    designs = analysis.study.designs
    if parameter not in designs:
        raise build_choice_error("parameter", parameter, designs)
    if parameter == "mu" or designs[parameter].variables:
        return parameter
    if parameter == "nu" and any(map(has_hurdle_component, analysis.plan.candidates)):
        return "mu"
    raise InputError(f"{parameter} has no term to test. Run select_families again with a {parameter}_design.")


def _learn_moderation_priors(analysis: Analysis, candidates: Sequence[Candidate]) -> dict[str, LearnedPriors] | None:
    """Learn the empirical Bayes priors that moderate the test. Return None if there are too few features.

    Only candidates with a scale need them, because these substitute for the others. All use the same features.
    """
    study, candidates = analysis.study, [candidate for candidate in candidates if candidate.family.scale]
    feature_indices = select_prior_features(
        study, shuffle_features(study), study.sample_indices, _PRIOR_SUBSAMPLE_MULTIPLIER
    )
    if len(feature_indices) < _MIN_FEATURES_FOR_PRIORS or not candidates:
        return None
    with limit_blas_threads():
        chunk = study.get_chunk_for_fitting(feature_indices, analysis.plan.full_state.can_compress(study, candidates))
        return learn_priors(TrainingSet(analysis.plan.full_state.select_samples(chunk, "train")), candidates)


def _summarise_abundance(analysis: Analysis) -> tuple[Floats, Bools, Floats]:
    """Return `base_mean` and `has_small_counts` by feature, and `log_size_factors` by sample.

    `base_mean` is the mean at the average size factor, or for binomial data the mean proportion. `has_small_counts`
    marks the features with over a quarter of their values below `SMALL_COUNT_LIMIT`. `log_size_factors` is each
    sample's offset, averaged over the features.
    """
    study, state, feature_indices = analysis.study, analysis.plan.full_state, np.arange(len(analysis.features))
    base_mean, has_small_counts = np.empty(len(feature_indices)), np.empty(len(feature_indices), bool)
    n_samples = len(study.clusters)
    log_size_factors = np.zeros(n_samples)
    if state.can_compress(study, ()):
        offset = state.build_observations(study.get_chunk(feature_indices[:1])).offset
        log_size_factors += 0.0 if offset is None else offset[0]
        for indices in analysis.workers.split_by_row_count(feature_indices, study.count_summary[0] + 1):
            counts = study.get_sparse_counts(indices)
            base_mean[indices] = counts @ np.exp(log_size_factors.mean() - log_size_factors) / n_samples
            has_small_counts[indices] = 4 * (counts >= SMALL_COUNT_LIMIT).sum(axis=1) < 3 * n_samples
        return base_mean, has_small_counts, log_size_factors
    for indices in analysis.workers.split_features(feature_indices, n_samples):
        data = analysis.build_observations(indices)
        with np.errstate(all="ignore"):
            size_factors = 1.0 if data.offset is None else np.exp(data.offset - data.offset.mean(axis=1, keepdims=True))
            values = data.y / (size_factors if data.trials is None else data.trials)
            base_mean[indices] = np.nansum(values, axis=1) / (~np.isnan(data.y)).sum(axis=1)
        n_small, n_large = (data.y < SMALL_COUNT_LIMIT).sum(axis=1), (data.y >= SMALL_COUNT_LIMIT).sum(axis=1)
        has_small_counts[indices] = 3 * n_small > n_large
        log_size_factors += 0.0 if data.offset is None else data.offset.mean(axis=0) * len(indices) / len(base_mean)
    return base_mean, has_small_counts, log_size_factors


def _compute_statistics(
    analysis: Analysis, candidates: Sequence[Candidate], candidate_indices: Ints, comparison: Comparison
) -> pd.DataFrame:
    """Return the table of `run_hurdle_test` for all features, in their original order."""
    workers, n_samples = analysis.workers, len(comparison.sample_indices)
    untested_statuses = np.where(analysis.status == Status.OK, Status.NO_PARAMETER, analysis.status)
    untested_indices = np.flatnonzero(candidate_indices == NO_CANDIDATE)
    untested = pd.DataFrame(np.nan, untested_indices, [*STATISTIC_COLUMNS, "log_pvalue"]).assign(
        scale="", status=untested_statuses[untested_indices], is_tested=False, outlier=-1
    )
    if comparison.design_name == "mu":
        with limit_blas_threads():
            comparison = replace(comparison, hypothesis=add_factor_overlap(analysis, comparison.hypothesis))
    study, state = analysis.study, analysis.plan.strip_for_workers().full_state
    if any(map(has_hurdle_component, candidates)):
        is_confounded = is_depth_confounded(comparison.hypothesis, comparison.log_size_factors)
        comparison = replace(comparison, strata=study.strata, is_depth_confounded=is_confounded)
    design = comparison.hypothesis.full_design
    # A feature needs several (n_coefficients, n_coefficients) matrices, which with many batches exceed its data.
    min_entries = (design.n_columns if comparison.clusters is None else design.n_effects) ** 2
    n_binned_rows = [
        count_binned_rows(comparison) if has_hurdle_component(candidate) else 0 for candidate in candidates
    ]

    def test_features(is_selected: Bools, compressed: bool) -> list[pd.DataFrame]:
        """Test the features `is_selected` in chunks with one candidate each, and return a table per chunk."""
        chunks = []
        for candidate_index in range(len(candidates)):
            indices = np.flatnonzero(is_selected & (candidate_indices == candidate_index))
            if compressed:
                min_rows = max(min_entries, n_binned_rows[candidate_index])
                row_counts = np.maximum(estimate_compressed_rows(study, indices), min_rows)
                chunks += workers.split_by_row_count(indices, row_counts)
            else:
                chunks += workers.split_features(indices, max(n_samples, min_entries))

        def build_arguments(indices: Ints) -> tuple[Any, ...]:
            candidate = candidates[candidate_indices[indices[0]]]
            return state, study.get_chunk_for_fitting(indices, compressed), candidate, comparison

        results = workers.map_chunks(_test_chunk, build_arguments, chunks, "Testing")
        return [table.set_axis(indices) for indices, table in results]

    is_compressible = [
        comparison.parameter == "mu" and state.can_compress(study, [candidate]) and n_rows < n_samples
        for candidate, n_rows in zip(candidates, n_binned_rows, strict=True)
    ]
    is_compressed = np.isin(candidate_indices, np.flatnonzero(is_compressible))
    compressed_tables = []
    if is_compressed.any():
        # Only uncompressed data can identify a dominant sample, so a feature that has one is tested again below.
        compressed_tables = [table[~table["needs_uncompressed_test"]] for table in test_features(is_compressed, True)]
    finished_indices = [index for table in compressed_tables for index in table.index]
    is_remaining = ~np.isin(np.arange(len(candidate_indices)), finished_indices)
    tables = (untested, *compressed_tables, *test_features(is_remaining, False))
    return pd.concat([table for table in tables if len(table)]).sort_index()


def _test_chunk(
    state: FoldState, chunk: Chunk | SparseChunk, candidate: Candidate, comparison: Comparison
) -> pd.DataFrame:
    data = state.build_observations(chunk) if isinstance(chunk, Chunk) else state.select_samples(chunk, "train")
    comparison = comparison.to_compressed(data.compressed.sample_indices) if data.compressed else comparison
    design = comparison.hypothesis.full_design.select_features(chunk.feature_indices)
    data = replace(data, designs={**data.designs, comparison.design_name: design})
    return run_hurdle_test(data, candidate, comparison)


def _combine_smoother_tests(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return each feature's row from the basis size with the smallest p-value, with Simes' correction for that choice.

    `tables` has the statistics of each basis size.
    """
    log_pvalues = np.array([table["log_pvalue"] for table in tables], float)
    best_indices = np.nan_to_num(log_pvalues, nan=1.0).argmin(axis=0)
    best = pd.concat([table[best_indices == k] for k, table in enumerate(tables)]).sort_index()
    best = best.assign(log_pvalue=combine_simes(log_pvalues))
    return best.assign(f=invert_f_log_pvalue(*(best[name].to_numpy(float) for name in ("log_pvalue", "rank", "df"))))
