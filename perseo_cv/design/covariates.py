"""Selecting the columns of the sample table that a design uses."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.arrays import validate_array
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import as_ids, locate_ids
from perseo_cv.data.sample_table import select_variables
from perseo_cv.design.formulas import Formula, find_variable_names, parse_formula
from perseo_cv.errors import InputError, format_count, format_option


@dataclass(frozen=True, eq=False)
class Covariates:
    """The inputs of a design: the formula (None for a design matrix), and its variables with one row per sample."""

    formula: Formula | None
    table: pd.DataFrame


def reject_misread_columns(dataset: Dataset, designs: Iterable[Any]) -> None:
    """Raise an InputError if a formula uses a column that was read as part of the matrix, not of the sample table."""
    names = (name for design in designs if isinstance(design, str) for name in find_variable_names(design))
    for name in (name for name in names if name not in dataset.samples.columns):
        if name in dataset.features:
            raise InputError(
                f"{name!r} was read as a feature of the matrix, not as a covariate. If it describes the samples, "
                "put it in the sample table; when reading a file with samples in rows, name it in "
                f"{format_option('annotation')}."
            )
        if name in dataset.annotation.columns and not len(dataset.samples.columns):
            raise InputError(
                f"{name!r} is a column of the matrix, which was read with a feature in each row. If its rows are "
                f"samples, read it with {format_option('samples_in_rows', True)}, or pass its covariates as the sample "
                "table."
            )


def find_covariates(design: Any, samples: pd.DataFrame, option: str = "design") -> Covariates:
    """Return the covariates of `design`: a formula, a DataFrame indexed by sample id, or an array in sample order.

    `option` is the argument's name, for error messages and for the column names of an array.
    """
    if isinstance(design, str):
        formula = parse_formula(design, list(samples.columns))
        return Covariates(formula, select_variables(samples, formula.variables))
    if isinstance(design, pd.DataFrame):
        table = design.iloc[locate_ids(samples.index, as_ids(design.index), f"the {option} matrix")]
        table = table.set_axis(samples.index).set_axis(as_ids(design.columns), axis=1)
        return Covariates(None, select_variables(table, tuple(dict.fromkeys(table.columns))))
    if getattr(design, "ndim", None) != 2 or design.shape[0] != len(samples):
        raise InputError(
            f"{option} must be a formula such as '~ group + age', or a matrix with a row for each of the "
            f"{format_count(len(samples), 'sample')}."
        )
    values = validate_array(design, option)
    values = values if isinstance(values, np.ndarray) else values.toarray()
    names = [f"{option}_{index}" for index in range(values.shape[1])]
    return Covariates(None, pd.DataFrame(values, index=samples.index, columns=names))
