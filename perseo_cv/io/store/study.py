"""Storage of a Study: the input of a run, with its designs and splits exactly as they were used."""

import ast
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.dataset import Dataset
from perseo_cv.design.design import Design
from perseo_cv.design.expressions import Labels, as_floats, as_labels, evaluate_factor
from perseo_cv.design.formulas import Formula, parse_formula
from perseo_cv.design.terms import Term
from perseo_cv.errors import InputWarning
from perseo_cv.io.store import parquet
from perseo_cv.io.store.directory import PathResolver
from perseo_cv.selection.fingerprints import compute_input_fingerprint
from perseo_cv.study.study import Study


def write_study(study: Study, resolve_path: PathResolver) -> dict[str, Any]:
    """Write the tables of `study`, and return its sections of the manifest."""
    dataset = study.dataset
    matrices = {"matrix": dataset.values, "trials": study.trials, "offset": study.user_offset}
    matrix_metadata = {
        name: None if values is None else parquet.write_matrix(resolve_path(f"input-{name}"), values)
        for name, values in matrices.items()
    }
    group_column = {} if study.group_labels is None else {"group": study.group_labels}
    parquet.write_table(
        resolve_path("samples"), {"sample": dataset.sample_ids.tolist(), "cluster": study.clusters} | group_column
    )
    if study.detection_limits is not None:
        parquet.write_table(resolve_path("limits"), {"limit": study.detection_limits})
    parquet.write_frame(resolve_path("covariates"), dataset.samples)
    parquet.write_frame(resolve_path("annotation"), dataset.annotation)
    return {
        "input": {
            "fingerprint": compute_input_fingerprint(study),
            "kind": dataset.kind,
            "has_zeros": 0.0 in study.mass_points,
            "has_ones": 1.0 in study.mass_points,
            "transposed": bool(dataset.transposed),
            "zero_is_missing": dataset.zero_is_missing,
            "id_names": [None if ids.name is None else str(ids.name) for ids in (dataset.features, dataset.sample_ids)],
            "source_columns": study.source_columns,
            "notes": dataset.notes,
            "source": dataset.source,
            **matrix_metadata,
        },
        "seed": study.seed,
        "resampling": {"description": study.cv_description, "groups": study.groups},
        "size_factors": study.has_size_factors,
        "detection": {"learned": study.learns_detection, "limits": study.detection_limits is not None},
        "designs": {parameter: _serialise_design(design) for parameter, design in study.designs.items()},
        "study_notes": study.notes,
    }


def read_study(manifest: dict[str, Any], resolve_path: PathResolver) -> Study:
    input_section, sample_table = manifest["input"], parquet.read_table(resolve_path("samples"))
    values, trials, offset = (
        input_section[name] and parquet.read_matrix(resolve_path(f"input-{name}"), input_section[name])
        for name in ("matrix", "trials", "offset")
    )
    features = pd.Index(
        parquet.read_table(resolve_path("features"))["feature"].to_pylist(), name=input_section["id_names"][0]
    )
    sample_ids = pd.Index(sample_table["sample"].to_pylist(), name=input_section["id_names"][1])
    if values.shape != (len(features), len(sample_ids)):
        raise ValueError("the shape of the matrix does not match its ids")
    dataset = Dataset(
        values=values,
        features=features,
        sample_ids=sample_ids,
        samples=parquet.read_frame(resolve_path("covariates"), sample_ids),
        kind=input_section["kind"],
        annotation=parquet.read_frame(resolve_path("annotation"), features),
        notes=tuple(input_section["notes"]),
        transposed=input_section["transposed"],
        source=input_section["source"],
        zero_is_missing=input_section["zero_is_missing"],
    )
    full_row, *fold_rows = parquet.iter_rows(parquet.read_table(resolve_path("folds")))
    groups = manifest["resampling"]["groups"]
    return Study(
        dataset=dataset,
        trials=trials,
        user_offset=offset,
        mass_points=tuple(point for point, key in ((0.0, "has_zeros"), (1.0, "has_ones")) if input_section[key]),
        designs=_deserialise_designs(manifest["designs"], dataset.samples, full_row),
        splits=tuple((row["train"], row["test"]) for row in fold_rows),
        has_size_factors=manifest["size_factors"],
        learns_detection=manifest["detection"]["learned"],
        detection_limits=_read_detection_limits(resolve_path) if manifest["detection"]["limits"] else None,
        clusters=parquet.extract_array(sample_table, "cluster"),
        groups=groups,
        group_labels=None if groups is None else parquet.extract_array(sample_table, "group"),
        source_columns=input_section["source_columns"],
        seed=manifest["seed"],
        cv_description=manifest["resampling"]["description"],
        notes=tuple(manifest["study_notes"]),
    )


def _read_detection_limits(resolve_path: PathResolver) -> np.ndarray:
    return parquet.extract_array(parquet.read_table(resolve_path("limits")), "limit")


def _serialise_design(design: Design) -> dict[str, Any]:
    """Return the manifest's record of `design`: its formula, its columns, and the state of its stateful transforms."""
    return {
        "formula": design.formula,
        "variables": design.variables,
        "columns": design.columns,
        "terms": design.term_columns,
        "levels": design.levels,
        "absorbed": design.absorbed_term,
        "factors": [
            {"position": index, "levels": labels.levels, "coding": labels.coding}
            for index, labels in design.factor_labels.items()
        ],
        "learned": [_to_json(design.transform_state.get(key)) for key in _list_state_keys(design.parsed_formula)],
    }


def _deserialise_designs(records: dict[str, Any], samples: pd.DataFrame, full_row: dict[str, Any]) -> dict[str, Design]:
    """Restore each parameter's design. Parameters with equal records and matrices share one Design object."""
    designs: dict[str, Design] = {}
    for parameter, record in records.items():
        matrix = full_row[f"design_{parameter}"].reshape(len(samples), -1)
        equal_designs = (
            designs[other]
            for other in designs
            if records[other] == record and np.array_equal(designs[other].matrix, matrix)
        )
        if record["formula"] is None:
            table = pd.DataFrame(matrix, samples.index, record["variables"])
        else:
            table = samples[record["variables"]]
        designs[parameter] = next(equal_designs, None) or _deserialise_design(record, table, matrix)
    return designs


def _deserialise_design(record: dict[str, Any], table: pd.DataFrame, matrix: np.ndarray) -> Design:
    """Restore one design, parsing its formula like user input."""
    terms = tuple(Term(name, tuple(columns)) for name, columns in record["terms"].items())
    levels = {name: tuple(factor_levels) for name, factor_levels in record["levels"].items()}
    design = Design(matrix, tuple(record["columns"]), terms, table, levels, absorbed_term=record["absorbed"])
    if record["formula"] is None:
        return design
    with suppress(ValueError):
        return _restore_formula(design, record)
    design = _restore_formula(replace(design, comparison_function=_compare_alphabetically), record)
    warnings.warn(
        f"This result was saved by a version that compared the text in {design.formula!r} alphabetically. Its tests "
        "and new samples still use that order. Run the selection again to use the order of the categories.",
        InputWarning,
        stacklevel=2,
    )
    return design


def _compare_alphabetically(_: pd.DataFrame, relation: Callable[[Any, Any], Any], *operands: Any) -> Any:
    """Evaluate a comparison as earlier versions did, ignoring the order of categories."""
    if any(isinstance(operand, str) for operand in operands):
        return relation(*(as_labels(operand).values for operand in operands))
    return relation(*map(as_floats, operands))


def _restore_formula(design: Design, record: dict[str, Any]) -> Design:
    """Return `design` with the formula in `record` and its learned state.

    The formula must reproduce `design.matrix`, since otherwise new samples would be encoded incorrectly.
    """
    table, matrix = design.table, design.matrix
    formula = parse_formula(record["formula"], list(table.columns))
    saved_states = zip(_list_state_keys(formula), record["learned"], strict=False)
    state = {key: _from_json(saved_state) for key, saved_state in saved_states if saved_state is not None}
    values = [evaluate_factor(factor, table, state, design.comparator) for factor in formula.factors]
    factor_records = {factor["position"]: factor for factor in record["factors"]}
    labels = {
        index: Labels(value.values, tuple(factor_records[index]["levels"]), factor_records[index]["coding"])
        for index, value in enumerate(values)
        if isinstance(value, Labels)
    }
    design = replace(
        design,
        terms=formula.build_terms(term.columns for term in design.terms),
        parsed_formula=formula,
        factor_labels=labels,
        transform_state=state,
    )
    encoded = design.encode_samples(table)
    if encoded.shape != matrix.shape or (np.abs(encoded - matrix) > 1e-8 * np.abs(matrix).max(axis=0)).any():
        raise ValueError(f"the formula {formula.text!r} does not reproduce the saved design matrix")
    return design


def _list_state_keys(formula: Formula | None) -> list[str]:
    """List the state key of each call in `formula`. Keys differ between Python versions, so they are not saved."""
    nodes = (node for factor in (formula.factors if formula else ()) for node in ast.walk(factor.tree))
    return [ast.dump(node) for node in nodes if isinstance(node, ast.Call)]


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {"items": [[key, _to_json(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    return np.array(value["array"]) if "array" in value else {key: _from_json(item) for key, item in value["items"]}
