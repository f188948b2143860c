"""Storage of a run's candidates, scores, fits and chosen families."""

import math
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.kinds import Kind
from perseo_cv.errors import InputError
from perseo_cv.families.registry import get_families
from perseo_cv.fitting.candidate import Candidate, parse_candidate
from perseo_cv.fitting.fit import Fit
from perseo_cv.io.store import parquet
from perseo_cv.io.store.directory import PathResolver, TableLoader
from perseo_cv.io.store.parquet import extract_array
from perseo_cv.numerics.arrays import Floats
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import NO_CANDIDATE, Choice
from perseo_cv.selection.scores import Scores


def serialise_candidate(candidate: Candidate) -> dict[str, Any]:
    """Return the manifest's record of `candidate`. An infinite bound is stored as null."""
    bounds = candidate.transform.bounds
    return {
        "name": candidate.name,
        "family": candidate.family.code,
        "bounds": bounds and [bound if math.isfinite(bound) else None for bound in bounds],
        "links": {parameter.name: parameter.link.name for parameter in candidate.family.parameters},
        "designs": list(candidate.design_names.values()),
    }


def deserialise_candidate(record: dict[str, Any], kind: Kind) -> Candidate:
    """Rebuild a candidate from the registry, and check that its family still has the saved parameters and links."""
    name, code, bounds = record["name"], record["family"], record["bounds"]
    if code not in get_families():
        raise InputError(
            f"The saved result uses the family {code}, which is not registered. Register it with register_family "
            "before loading; on the command line, name its module with --import."
        )
    restored = parse_candidate(name, kind, bounds and (bounds[0], math.inf if bounds[1] is None else bounds[1]))
    if any(serialise_candidate(restored)[key] != record[key] for key in ("links", "designs")):
        raise InputError(
            f"{name} was saved with the parameters and links {record['links']}, and {code} now has others. "
            "Register the family as it was, or run the analysis again."
        )
    return restored


def write_scores(analysis: Analysis, resolve_path: PathResolver) -> None:
    """Write "best" and "features" (a row per feature), and "scores" and "fits" (a row per feature and candidate)."""
    scores = analysis.score_arrays
    n_features, n_candidates = scores.status.shape
    parquet.write_table(resolve_path("best"), _to_arrow_columns(analysis.best.reset_index()))
    parquet.write_table(resolve_path("scores"), _to_arrow_columns(analysis.scores))

    feature_columns = {
        "feature": analysis.features.tolist(),
        "n": scores.n_observed,
        "n_scored": scores.n_scored,
        "n_clusters": scores.n_clusters,
        "held_out": analysis.choice.is_held_out,
    }
    if analysis.pooling_weight is not None:
        feature_columns["pooling_weight"] = analysis.pooling_weight
    parquet.write_table(resolve_path("features"), feature_columns)

    fit_columns = {
        "status": scores.status.ravel(),
        "random_df": scores.random_df.ravel(),
        "log_marginal": scores.log_marginal.ravel(),
        "fit": _pack_arrays([_get_estimate_arrays(fit) for fit in scores.fits], n_features),
        "posterior": _pack_arrays(
            [[] if fit.is_point_estimate else _get_posterior_arrays(fit) for fit in scores.fits], n_features
        ),
    }
    list_lengths = np.full(n_features * n_candidates, n_candidates)
    for score_name in scores.paired_se:
        fit_columns[f"{score_name}_error"] = parquet.split_into_lists(scores.paired_se[score_name], list_lengths)
        fit_columns[f"{score_name}_largest"] = parquet.split_into_lists(
            scores.max_paired_difference[score_name], list_lengths
        )
    parquet.write_table(resolve_path("fits"), fit_columns)


def read_scores(
    load_table: TableLoader, plan: EvaluationPlan, mixture_weights: list[float] | None
) -> tuple[Scores, Choice, Floats | None]:
    """Return the scores, the choice of families as it was saved, and the pooling weights."""
    feature_table, best_table, score_table, fit_table = map(load_table, ("features", "best", "scores", "fits"))
    shape = (len(feature_table), len(plan.candidates))
    score_names = ("loglik", "log_score", "crps") if plan.crps else ("loglik", "log_score")
    random_df = extract_array(fit_table, "random_df").reshape(shape)
    scores = Scores(
        n_observed=extract_array(feature_table, "n"),
        n_scored=extract_array(feature_table, "n_scored"),
        n_clusters=extract_array(feature_table, "n_clusters"),
        status=extract_array(fit_table, "status").reshape(shape),
        df=np.rint(extract_array(score_table, "df").reshape(shape) - random_df).astype(np.int64),
        random_df=random_df,
        loglik=extract_array(score_table, "loglik").reshape(shape),
        log_score=extract_array(score_table, "log_score").reshape(shape),
        crps=extract_array(score_table, "crps").reshape(shape),
        log_marginal=extract_array(fit_table, "log_marginal").reshape(shape),
        paired_se={name: extract_array(fit_table, f"{name}_error").reshape(*shape, shape[1]) for name in score_names},
        max_paired_difference={
            name: extract_array(fit_table, f"{name}_largest").reshape(*shape, shape[1]) for name in score_names
        },
        fits=_deserialise_fits(fit_table, plan, shape[0]),
    )
    indices_by_name = {candidate.name: index for index, candidate in enumerate(plan.candidates)}
    candidate_indices = {None: NO_CANDIDATE} | indices_by_name
    choice = Choice(
        winner=np.array([candidate_indices[name] for name in best_table["family"].to_pylist()]),
        runner_up=np.array([candidate_indices[name] for name in best_table["runner_up"].to_pylist()]),
        margin=extract_array(best_table, "margin"),
        margin_se=extract_array(best_table, "margin_se"),
        decisive=extract_array(best_table, "decisive"),
        is_held_out=extract_array(feature_table, "held_out"),
        weight=extract_array(score_table, "weight").reshape(shape),
        mixture_weights=None if mixture_weights is None else np.array(mixture_weights),
    )
    has_pooling_weight = "pooling_weight" in feature_table.column_names
    return scores, choice, extract_array(feature_table, "pooling_weight") if has_pooling_weight else None


def _deserialise_fits(table: pa.Table, plan: EvaluationPlan, n_features: int) -> tuple[Fit, ...]:
    fits = []
    for index, candidate in enumerate(plan.candidates):
        fit = plan.allocate_fit(candidate, n_features)
        rows = table.take(np.arange(index, len(table), len(plan.candidates)))
        _unpack_arrays(_get_estimate_arrays(fit), extract_array(rows, "fit"))
        fit.converged[:] = ~np.isnan(fit.origin[:, 0])
        if len(posterior := extract_array(rows, "posterior")):
            _unpack_arrays(_get_posterior_arrays(fit), posterior)
        else:
            point_estimate = fit.select_features(fit.converged).as_point_estimate(plan.full_state.designs)
            fit.assign_features(point_estimate, fit.converged)
        fits.append(fit)
    return tuple(fits)


def _get_estimate_arrays(fit: Fit) -> list[Floats]:
    """Return the arrays of the column "fit", each (n_features, k). Their order is part of the format."""
    return [fit.origin, fit.unit, *fit.coefficients.values(), *fit.random_effects.values()]


def _get_posterior_arrays(fit: Fit) -> list[Floats]:
    """Return the arrays of the column "posterior", each (n_features, k). Their order is part of the format."""
    return [fit.log_se_slope[:, None], *fit.prior_precisions.values(), *fit.expansion_point.values()]


def _pack_arrays(arrays_by_candidate: list[list[Floats]], n_features: int) -> pa.Array:
    """Return a list column with a row per feature and candidate, which concatenates that candidate's arrays."""
    widths = [sum(array.shape[1] for array in arrays) for arrays in arrays_by_candidate]
    values = np.hstack([np.empty((n_features, 0)), *(array for arrays in arrays_by_candidate for array in arrays)])
    return parquet.split_into_lists(values, np.tile(widths, n_features))


def _unpack_arrays(targets: list[Floats], values: Floats) -> None:
    """Fill the arrays `targets` in place from one candidate's packed `values`."""
    ends = np.cumsum([target.shape[1] for target in targets])
    sources = np.split(values.reshape(len(targets[0]), ends[-1]), ends[:-1], axis=1)
    for target, source in zip(targets, sources, strict=True):
        target[:] = source


def _to_arrow_columns(table: pd.DataFrame) -> dict[str, Any]:
    return {
        str(name): pa.array(column, pa.string() if column.dtype.kind == "O" else None) for name, column in table.items()
    }
