"""Storage of each training set's FoldState: designs, size factors, hidden factors, detection model and priors."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from perseo_cv.design.terms import HiddenFactors
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.priors import LearnedPriors, PredictorPrior, Priors, Trend
from perseo_cv.io.store import parquet
from perseo_cv.io.store.directory import PathResolver, TableLoader
from perseo_cv.io.store.parquet import build_list_column
from perseo_cv.io.store.size_factors_v1 import ReferenceV1, TotalCountOffsets
from perseo_cv.learning.detection import DetectionModel, UnmeasuredBlock
from perseo_cv.learning.hidden_factors import Loadings, attach_hidden_factors
from perseo_cv.learning.size_factors import OffsetReference, SizeFactorReference, SizeFactors
from perseo_cv.learning.state import FoldState
from perseo_cv.study.study import Study

_FLOAT_LIST = pa.large_list(pa.float64())
PRIORS_SCHEMA = pa.schema(
    {
        "fold": pa.int64(),
        "part": pa.string(),
        "parameter": pa.string(),
        "knots": _FLOAT_LIST,
        "shifts": _FLOAT_LIST,
        "scale": pa.float64(),
        "log_unit": pa.float64(),
        "unit_share": pa.float64(),
        "terms": pa.list_(pa.string()),
        "shares": _FLOAT_LIST,
    }
)


def write_states(study: Study, states: Sequence[FoldState], resolve_path: PathResolver) -> None:
    """Write one row per state. `states[0]` is that of all samples, and a fold that shares its design stores null."""
    full_state = states[0]
    columns = {
        "train": build_list_column((state.train for state in states), np.int64),
        "test": build_list_column((state.test for state in states), np.int64),
    }
    for parameter, full_design in full_state.designs.items():
        fold_matrices = (
            None if (values := state.designs[parameter].values) is full_design.values else values
            for state in states[1:]
        )
        columns[f"design_{parameter}"] = build_list_column(
            [study.designs[parameter].matrix, *fold_matrices], np.float64
        )
    size_factors = [state.size_factors if isinstance(state.size_factors, SizeFactors) else None for state in states]
    v1_offsets = [state.size_factors if isinstance(state.size_factors, TotalCountOffsets) else None for state in states]
    columns |= {
        "log_sizes": build_list_column(
            (model.log_size_factors if model else None for model in size_factors), np.float64
        ),
        "totals": build_list_column((model.totals if model else None for model in v1_offsets), np.float64),
        "centre": pa.array([model.centre if model else None for model in v1_offsets], pa.float64()),
        "profile": build_list_column((model.profile if model else None for model in v1_offsets), np.float64),
        "observed": build_list_column((model.observed_fraction if model else None for model in v1_offsets), np.float64),
    }
    if any(hidden_factors := [state.designs["mu"].hidden_factors for state in states]):
        columns["factors"] = build_list_column(
            (factors.values if factors else None for factors in hidden_factors), np.float64
        )
        columns["halves"] = build_list_column(
            (factors.half_indices if factors else None for factors in hidden_factors), np.int8
        )
    if full_state.loadings is not None:
        _write_loadings(full_state.loadings, resolve_path("loadings"))
    parquet.write_table(resolve_path("folds"), columns | _serialise_detections([state.detection for state in states]))
    parquet.write_table(resolve_path("priors"), _serialise_priors([state.priors for state in states]))
    if full_state.size_factor_reference is not None:
        _write_reference(full_state.size_factor_reference, resolve_path("reference"))


def read_states(load_table: TableLoader, study: Study, shrinkage: float) -> list[FoldState]:
    """Read the state of all samples, followed by that of each fold. Only the first has loadings and a reference."""
    states: list[FoldState] = []
    priors_by_state = _deserialise_priors(load_table("priors"), 1 + len(study.splits), shrinkage)
    for row, priors in zip(parquet.iter_rows(load_table("folds")), priors_by_state, strict=True):
        is_full_state = not states
        designs = {}
        for parameter, design in study.designs.items():
            fold_values = None if is_full_state else row[f"design_{parameter}"]
            model_matrix = design.model_matrix
            if fold_values is not None:  # A fold's smoothers are not saved, but rebuilt from its training samples.
                random_terms = (
                    design.build_fold_model_matrix(row["train"]).random_terms if model_matrix.random_terms else ()
                )
                model_matrix = replace(
                    model_matrix, values=fold_values.reshape(model_matrix.values.shape), random_terms=random_terms
                )
            designs[parameter] = model_matrix
        loadings = None
        if row.get("factors") is not None:
            factor_values = row["factors"].reshape(2, len(study.clusters), -1)
            designs = attach_hidden_factors(designs, HiddenFactors(factor_values, row["halves"].astype(np.int64)))
            loadings = _deserialise_loadings(load_table("loadings")) if is_full_state else None
        offset_model: SizeFactors | TotalCountOffsets | None = None
        if row["log_sizes"] is not None:
            offset_model = SizeFactors(row["log_sizes"])
        elif row["totals"] is not None:
            offset_model = TotalCountOffsets(
                totals=row["totals"], centre=row["centre"], profile=row["profile"], observed_fraction=row["observed"]
            )
        reference = (
            _deserialise_reference(load_table("reference")) if study.has_size_factors and is_full_state else None
        )
        detection = _deserialise_detection(row, study)
        states.append(
            FoldState(row["train"], row["test"], designs, priors, offset_model, reference, detection, loadings)
        )
    return states


def _write_loadings(loadings: Loadings, path: Path) -> None:
    columns = {"rows": loadings.feature_indices, "weights": loadings.weights, "coverage": loadings.coverage}
    parquet.write_table(path, {name: build_list_column([array], array.dtype.type) for name, array in columns.items()})


def _deserialise_loadings(table: pa.Table) -> Loadings:
    (row,) = parquet.iter_rows(table)
    return Loadings(row["rows"], row["weights"].reshape(len(row["rows"]), -1), row["coverage"])


def _write_reference(reference: OffsetReference, path: Path) -> None:
    if isinstance(reference, SizeFactorReference):
        columns = {
            "features": build_list_column([reference.feature_indices], np.int64),
            "levels": build_list_column([reference.mean_abundances], np.float64),
            "dispersions": build_list_column([reference.dispersions], np.float64),
            "centre": [reference.centre],
        }
    else:
        assert isinstance(reference, ReferenceV1)
        columns = {
            "features": build_list_column([reference.feature_indices], np.int64),
            "profile": build_list_column([reference.profile], np.float64),
            "total_centre": [float(reference.total_centre)],
            "log_means": build_list_column([reference.log_means], np.float64),
            "ratio_centre": [float(reference.ratio_centre)],
        }
    parquet.write_table(path, columns)


def _deserialise_reference(table: pa.Table) -> SizeFactorReference | ReferenceV1:
    (row,) = parquet.iter_rows(table)
    if "levels" in row:
        return SizeFactorReference(row["features"], row["levels"], row["dispersions"], row["centre"])
    return ReferenceV1(
        profile=row["profile"],
        total_centre=row["total_centre"],
        feature_indices=row["features"],
        log_means=row["log_means"],
        ratio_centre=row["ratio_centre"],
    )


def _serialise_detections(detections: Sequence[DetectionModel | None]) -> dict[str, Any]:
    """Return the detection columns of the table "folds", with one row per training set.

    "block_features" concatenates each block's feature indices and signature, and "block_ends" has their end offsets.
    """
    rules = [detection and detection.mechanism for detection in detections]
    block_arrays = [
        [
            indices
            for block in (detection.blocks if detection else ())
            for indices in (block.feature_indices, block.signature_indices)
        ]
        for detection in detections
    ]
    return {
        "curve": build_list_column(
            (np.array(astuple(rule)) if isinstance(rule, DetectionCurve) else None for rule in rules), np.float64
        ),
        "limits": build_list_column((rule if isinstance(rule, np.ndarray) else None for rule in rules), np.float64),
        "block_features": build_list_column(
            (np.concatenate([np.empty(0, int), *arrays]) for arrays in block_arrays), np.int64
        ),
        "block_ends": build_list_column((np.cumsum([0, *map(len, arrays)])[1:] for arrays in block_arrays), np.int64),
    }


def _deserialise_detection(row: dict[str, Any], study: Study) -> DetectionModel | None:
    models_detection = study.learns_detection or study.detection_limits is not None
    if not models_detection or (row["curve"] is None and row["limits"] is None):
        return None
    arrays = np.split(row["block_features"], row["block_ends"])
    rule = row["limits"] if row["curve"] is None else DetectionCurve(*row["curve"].tolist())
    blocks = tuple(map(UnmeasuredBlock, arrays[0::2], arrays[1::2], strict=False))
    return DetectionModel(rule, blocks).apply_to_samples(study)


def _serialise_priors(priors_by_state: Sequence[Priors]) -> pa.Table:
    """Return one row per training set, candidate component and parameter. A component without priors has a null row."""
    rows: list[dict[str, Any]] = []
    for state_index, priors in enumerate(priors_by_state):
        for component, priors_by_parameter in priors.learned.items():
            if not priors_by_parameter:
                rows.append({"fold": state_index, "part": component})
            for parameter, prior in priors_by_parameter.items():
                trend = _serialise_trend(prior.trend) if prior.trend else {}
                effects = {"terms": list(prior.effect_weights), "shares": np.ravel(list(prior.effect_weights.values()))}
                rows.append({"fold": state_index, "part": component, "parameter": parameter, **trend, **effects})
    return pa.Table.from_pylist(rows, PRIORS_SCHEMA)


def _deserialise_priors(table: pa.Table, n_states: int, shrinkage: float) -> list[Priors]:
    components_by_state: list[dict[str, LearnedPriors]] = [{} for _ in range(n_states)]
    for row in parquet.iter_rows(table):
        priors_by_parameter = components_by_state[row["fold"]].setdefault(row["part"], {})
        if row["parameter"] is not None:
            trend = None if row["knots"] is None else _deserialise_trend(row)
            mixture_weights = np.split(row["shares"], len(row["terms"])) if row["terms"] else []
            priors_by_parameter[row["parameter"]] = PredictorPrior(
                trend, dict(zip(row["terms"], mixture_weights, strict=True))
            )
    return [Priors(shrinkage, components) for components in components_by_state]


def _serialise_trend(trend: Trend) -> dict[str, Any]:
    return {
        "knots": trend.knots,
        "shifts": trend.shifts,
        "scale": trend.scale,
        "log_unit": trend.mean_log_unit,
        "unit_share": trend.log_unit_coefficient,
    }


def _deserialise_trend(row: dict[str, Any]) -> Trend:
    return Trend(
        knots=row["knots"],
        shifts=row["shifts"],
        scale=row["scale"],
        mean_log_unit=row["log_unit"],
        log_unit_coefficient=row["unit_share"],
    )
