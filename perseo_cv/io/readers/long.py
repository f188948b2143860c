"""Detection and pivoting of long-format tables, which have one row for each pair of feature and sample."""

import re
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd

from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.names import is_feature_id_name, is_id_name, is_sample_id_name, is_subject_id_name, normalise_name
from perseo_cv.data.validation import assemble_dataset
from perseo_cv.errors import InputError, format_list, format_option, inflect
from perseo_cv.io.readers.columns import detect_text_columns, extract_ids, is_row_number_column, parse_measurements
from perseo_cv.io.readers.formats import MEASURE_NAMES, Quantity
from perseo_cv.io.readers.layout import Layout, MatrixOptions, resolve_layer
from perseo_cv.io.readers.samples import SampleTable, parse_covariate_columns
from perseo_cv.io.readers.table import Table

MAX_COLUMNS = 100  # A table with more columns is not tested for the long format.
MAX_DISTINCT_FRACTION = 0.75  # A key column (features or samples) has at most this many distinct values per row.
MIN_PAIR_FRACTION = 0.25  # Unless its column names identify it, a long table has rows for this fraction of all pairs.

# Ranks of the evidence that a column contains sample ids, in ascending order. 0 means no evidence.
_RANK_SUBJECT_NAME = 1
_RANK_RUN_NAME = 2
_RANK_SAMPLE_NAME = 3
_RANK_IN_SAMPLE_TABLE = 4

_RUN_HEADER = re.compile(r"(run|library|replicate|r?filename|rawfile|barcode|cell)(id|name)?")
_NORMALISED_MEASURE_NAMES = [normalise_name(name) for name in MEASURE_NAMES]


def detect_long_layout(
    table: Table, row_mask: np.ndarray, options: MatrixOptions, sample_table: SampleTable
) -> Layout | None:
    """Return a long layout if two columns with repeated values form a composite key of the rows, or else None."""
    header, n_rows = table.header, int(row_mask.sum())
    if len(header) > MAX_COLUMNS or options.samples_in_rows:
        return None
    is_label = detect_text_columns(table, row_mask, options.missing_tokens)
    is_label |= [is_id_name(name) or _rank_sample_header(name) > 0 or name == options.id_column for name in header]
    columns = [column for column in table.used_columns if not is_row_number_column(table, column)]
    numeric_columns = [i for i in columns if not is_label[i] and header[i] not in options.annotation]
    label_codes = {column: _factorise_column(table, column, row_mask) for column in columns if is_label[column]}
    n_distinct = {column: int(codes.max()) + 1 for column, codes in label_codes.items()}
    key_codes = {i: label_codes[i] for i, count in n_distinct.items() if 2 <= count <= MAX_DISTINCT_FRACTION * n_rows}
    has_row_ids = n_rows in n_distinct.values()
    if not key_codes or not numeric_columns:
        return None
    if (key := _select_key_columns(table, key_codes, row_mask, options, sample_table)) is None:
        feature_headers = [header[column] for column in key_codes if is_feature_id_name(header[column])]
        if feature_headers and _find_measure_columns(header, numeric_columns) and not has_row_ids:
            raise InputError(
                f"{table.path.name} is a long table, with several rows for each {feature_headers[0]}, but no single "
                "column identifies their samples. Add a column of sample ids, and name it 'sample'."
            )
        return None

    feature_column, sample_column, sample_rank = key
    has_feature_header = _is_feature_header(header[feature_column], options)
    groupings = [
        (key_codes[column], _find_first_indices(key_codes[column])) for column in (feature_column, sample_column)
    ]
    varying_columns = [
        column
        for column in numeric_columns
        if not any(_is_constant_within(_factorise_column(table, column, row_mask), *grouping) for grouping in groupings)
    ] or numeric_columns
    value_columns = varying_columns if len(varying_columns) == 1 else _find_measure_columns(header, varying_columns)
    has_sample_column = sample_rank >= _RANK_RUN_NAME and not has_row_ids
    is_identified_by_names = (sample_rank and has_feature_header) or has_sample_column
    is_incomplete = n_rows < MIN_PAIR_FRACTION * n_distinct[feature_column] * n_distinct[sample_column]
    if not is_identified_by_names and (has_row_ids or not value_columns or is_incomplete):
        return None  # A wide table whose rows have two labels, such as subject and visit.
    description = (
        f"{table.path.name} is a long table, with a row for each pair of {header[feature_column]} and "
        f"{header[sample_column]}"
    )
    if not sample_rank and not has_feature_header:
        raise InputError(f"{description}. Specify the column of features with {format_option('id_column')}.")
    if options.layer is not None:
        layer = resolve_layer(options.layer, [header[column] for column in numeric_columns])
        value_columns = [table.get_column_index(layer)]
    if not value_columns:
        raise InputError(
            f"{description}, and several columns may contain its values: "
            f"{format_list((header[column] for column in varying_columns), 10)}. Choose one with "
            f"{format_option('layer')}. If those are features, give each row a unique sample id."
        )
    quantity = Quantity(header[value_columns[0]], header[value_columns[0]])
    return Layout(
        quantity=quantity,
        id_columns=(feature_column,),
        value_columns={value_columns[0]: ""},
        sample_id_columns=(sample_column,),
    )


def pivot_long_table(table: Table, layout: Layout, row_mask: np.ndarray, options: MatrixOptions) -> Dataset:
    """Pivot `table` to a matrix. Columns constant within samples become covariates, and within features annotation."""
    (value_column,) = layout.value_columns or {}
    id_columns = layout.id_columns if options.id_column is None else (table.get_column_index(options.id_column),)
    feature_codes, features = extract_ids(table, id_columns, row_mask).factorize()
    sample_codes, sample_ids = extract_ids(table, layout.sample_id_columns, row_mask).factorize()
    validate_matrix_size((len(features), len(sample_ids)))
    row_values, undetected, _ = parse_measurements(table, [value_column], row_mask, id_columns[0], options)
    kind = layout.convert_values(row_values, undetected)
    rows = pd.DataFrame({"cell": feature_codes * len(sample_ids) + sample_codes, "value": row_values[:, 0]})
    rows["fraction"] = _factorise_column(table, layout.fraction_columns[0], row_mask) if layout.fraction_columns else 0
    if layout.quantity.id_column_specs:  # A protein's quantity is repeated in the row of each of its precursors.
        rows = rows.drop_duplicates()
    if (is_duplicate := rows.duplicated(["cell", "fraction"])).any():
        row, n_duplicates = is_duplicate.idxmax(), is_duplicate.sum()
        raise InputError(
            f"{table.path.name} is a long table, but {n_duplicates} {inflect(n_duplicates, 'pair', 'pairs')} of "
            f"feature and sample {inflect(n_duplicates, 'occurs', 'occur')} again, such as "
            f"{features[feature_codes[row]]} in {sample_ids[sample_codes[row]]} on line "
            f"{table.line_numbers[row_mask][row]}. Keep one row for each pair, or specify a column that identifies "
            f"the features with {format_option('id_column')}."
        )
    feature_names, sample_names, value_name = (
        " and ".join(table.header[column] for column in columns)
        for columns in (id_columns, layout.sample_id_columns, [value_column])
    )
    notes = [f"The table is long: features are {feature_names}, samples {sample_names}, and values {value_name}."]
    if layout.fraction_columns:
        rows = rows.groupby("cell", as_index=False).sum(min_count=1)
        notes.append("The fractions of each sample were summed.")
    values = np.empty((len(features), len(sample_ids)))
    if n_absent := values.size - len(rows):
        assumed_kind = "positive" if options.kind == "auto" and len(undetected) else options.kind
        values[:] = fill_value = _infer_fill_value(table, n_absent, row_values, layout, assumed_kind)
        meaning = "missing" if fill_value else inflect(n_absent, "zero", "zeros")
        notes.append(
            f"{n_absent} {inflect(n_absent, 'pair', 'pairs')} of feature and sample {inflect(n_absent, 'has', 'have')} "
            f"no row, and {inflect(n_absent, 'is', 'are')} {meaning}."
        )
    values.flat[rows["cell"]] = rows["value"]
    undetected = replace(undetected, rows=feature_codes[undetected.rows], columns=sample_codes[undetected.rows])

    key_columns = [columns[0] for columns in (id_columns, layout.sample_id_columns) if len(columns) == 1]
    remaining_columns = [column for column in table.used_columns if column not in (value_column, *key_columns)]
    frames = []
    for group_codes, role in ((sample_codes, "covariates"), (feature_codes, "annotation")):
        first_indices = _find_first_indices(group_codes)
        columns = [
            column
            for column in remaining_columns
            if _is_constant_within(_factorise_column(table, column, row_mask), group_codes, first_indices)
        ]
        is_first_row = np.isin(np.arange(len(table)), np.flatnonzero(row_mask)[first_indices])
        frames.append(parse_covariate_columns(table, columns, is_first_row, options.decimal))
        remaining_columns = [column for column in remaining_columns if column not in columns]
        if columns:
            notes.append(f"Columns set aside as {role}: {format_list(frames[-1].columns, 10)}.")
    if remaining_columns:
        names = (table.header[column] or f"column {column + 1}" for column in remaining_columns)
        notes.append(f"Columns left out, which vary within both samples and features: {format_list(names, 10)}.")
    covariates, annotation = frames
    dataset = assemble_dataset(
        values, features, covariates.set_axis(sample_ids), annotation, notes, undetected=undetected
    )
    return replace(dataset, kind=kind)


def _select_key_columns(
    table: Table,
    key_codes: dict[int, np.ndarray],
    row_mask: np.ndarray,
    options: MatrixOptions,
    sample_table: SampleTable,
) -> tuple[int, int, int] | None:
    """Return the likeliest feature column and sample column of `key_codes`, and the evidence rank of the latter."""
    header = table.header
    distinct_values = {column: set(table.get_column(column, row_mask).unique().to_pylist()) for column in key_codes}
    sample_ids = sample_table.get_sample_ids(set().union(*distinct_values.values()))
    listed_columns = {column for column, names in distinct_values.items() if 2 * len(names & sample_ids) > len(names)}
    ranks = {
        column: _RANK_IN_SAMPLE_TABLE if column in listed_columns else _rank_sample_header(header[column])
        for column in key_codes
    }
    pairs = [pair for pair in permutations(key_codes, 2) if options.id_column in (None, header[pair[0]])]
    n_rows = row_mask.sum()  # Exceeds every code, so that each pair of codes gives another number.
    distinct_fractions = {(i, j): len(pd.unique(key_codes[i] * n_rows + key_codes[j])) / n_rows for i, j in pairs}
    has_feature_header = {column: _is_feature_header(header[column], options) for column in key_codes}
    # A key that the column names identify may have duplicates, which `pivot_long_table` then rejects.
    pairs = [
        pair
        for pair in pairs
        if distinct_fractions[pair] == 1
        or (has_feature_header[pair[0]] and ranks[pair[1]] >= _RANK_SAMPLE_NAME)
        or (has_feature_header[pair[0]] and ranks[pair[1]] == _RANK_RUN_NAME and distinct_fractions[pair] > 0.5)
    ]
    if not pairs:
        return None
    feature_column, sample_column = max(
        pairs, key=lambda pair: (ranks[pair[1]], distinct_fractions[pair], has_feature_header[pair[0]])
    )
    return feature_column, sample_column, ranks[sample_column]


def _rank_sample_header(name: str) -> int:
    """Return the rank of the evidence that a column called `name` contains sample ids, or 0 if there is none."""
    if is_sample_id_name(name):
        return _RANK_SAMPLE_NAME
    if _RUN_HEADER.fullmatch(normalise_name(name)):
        return _RANK_RUN_NAME
    return _RANK_SUBJECT_NAME if is_subject_id_name(name) else 0


def _is_feature_header(name: str, options: MatrixOptions) -> bool:
    return name == options.id_column or is_feature_id_name(name)


def _find_measure_columns(header: list[str], columns: list[int]) -> list[int]:
    """Return those of `columns` that are named in `MEASURE_NAMES`, in its order of preference."""
    measure_columns = (column for column in columns if normalise_name(header[column]) in _NORMALISED_MEASURE_NAMES)
    return sorted(measure_columns, key=lambda column: _NORMALISED_MEASURE_NAMES.index(normalise_name(header[column])))


def _infer_fill_value(table: Table, n_absent: int, values: np.ndarray, layout: Layout, kind: str) -> float:
    """Return the value of a pair that has no row: 0 or NaN. Count tables often omit zeros, and then contain none."""
    if layout.tool:
        return np.nan if layout.format.fill_value is None else layout.format.fill_value
    observed = values[~np.isnan(values)]
    if kind not in ("auto", "count") or (observed <= 0).any() or (observed != np.round(observed)).any():
        return np.nan
    if kind == "count":
        return 0
    raise InputError(
        f"The long table {table.path.name} has no row for {n_absent} {inflect(n_absent, 'pair', 'pairs')} of feature "
        f"and sample, and no zeros. Specify {format_option('kind', 'count')} if absent pairs are zeros, or "
        f"{format_option('kind', 'positive')} if they are missing."
    )


def _factorise_column(table: Table, column: int, row_mask: np.ndarray) -> np.ndarray:
    """Return an integer code for each cell of `column`, in order of first appearance."""
    return table.get_column(column, row_mask).dictionary_encode().indices.to_numpy().astype(np.int64)


def _find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each code."""
    return np.unique(codes, return_index=True)[1]


def _is_constant_within(codes: np.ndarray, group_codes: np.ndarray, first_indices: np.ndarray) -> bool:
    """Return whether `codes` is constant within each group. `first_indices` has the first row of each group."""
    return bool((codes == codes[first_indices][group_codes]).all())
