"""Conversion of a Table to a Dataset: its orientation, and its columns of ids, annotation and measurements."""

import re
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.annotation import describe_feature_columns
from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import find_duplicates
from perseo_cv.data.names import (
    SUMMARY_ROW_PATTERN,
    TOTAL_PATTERN,
    are_covariate_names,
    is_annotation_name,
    is_feature_id_name,
    is_footer_continuation_name,
    is_footer_name,
    is_id_name,
    is_label_row_name,
    is_sample_id_name,
    is_trait_name,
)
from perseo_cv.data.numerals import is_missing, is_number, match_regex
from perseo_cv.data.summary_columns import find_summary_columns
from perseo_cv.data.undetected import is_limit_name, is_undetected, reject_ambiguous_columns
from perseo_cv.data.validation import assemble_dataset, describe_dropped_rows
from perseo_cv.errors import InputError, format_list, format_option, inflect
from perseo_cv.io.readers.column_sets import detect_single_sample
from perseo_cv.io.readers.columns import (
    detect_text_columns,
    extract_ids,
    find_column_with_ids,
    is_row_number_column,
    parse_measurements,
)
from perseo_cv.io.readers.format_detection import detect_layout, detect_summary_row_layout, get_implicit_header
from perseo_cv.io.readers.frames import resolve_frame
from perseo_cv.io.readers.layout import Layout, MatrixOptions
from perseo_cv.io.readers.long import detect_long_layout, pivot_long_table
from perseo_cv.io.readers.row_ids import are_rows_samples, select_id_column
from perseo_cv.io.readers.sample_names import derive_sample_name
from perseo_cv.io.readers.samples import SampleTable, parse_covariate, parse_covariate_columns
from perseo_cv.io.readers.sources import read_table
from perseo_cv.io.readers.table import Table


def read_matrix(path: Path, options: MatrixOptions, sample_table: SampleTable) -> tuple[Dataset, Layout]:
    """Return the dataset in `path`, which `as_dataset` has yet to join and validate, and the layout that was used."""
    table = read_table(path, options)
    if options.header_line is None and (header := get_implicit_header(table)):
        table = replace(table.demote_header(), header=header)
    table = resolve_frame(table, sample_table.select_name_variant)
    is_header_certain = options.header_line is not None or table.margins or not table.header_line
    if not is_header_certain and _is_headerless(table, options, sample_table):
        table = table.demote_header()
    layout = detect_layout(table, options, sample_table)
    row_mask = _find_data_rows(table, layout)
    if not layout.tool:
        long_layout = detect_long_layout(table, row_mask, options, sample_table)
        layout = long_layout or detect_single_sample(table, row_mask, options, sample_table) or layout
    if options.layer is not None and not layout.quantity.name:
        raise InputError(
            f"{format_option('layer', options.layer)} was given, but {table.path.name} has a single quantity. Omit it."
        )
    notes = [*table.notes, *layout.notes]
    if not any(table.header):
        notes.append("The file has no header, so samples are named after it.")
    if not row_mask.all():
        label_column = (*layout.sample_id_columns, *layout.id_columns, 0)[0]
        notes.append(describe_dropped_rows(table.get_strings(label_column, ~row_mask)))
    if layout.sample_id_columns:
        dataset = pivot_long_table(table, layout, row_mask, options)
    else:
        dataset = _convert_wide_table(table, layout, row_mask, options, sample_table)
    return replace(dataset, notes=(*notes, *dataset.notes)), layout


def _convert_wide_table(
    table: Table, layout: Layout, row_mask: np.ndarray, options: MatrixOptions, sample_table: SampleTable
) -> Dataset:
    is_text = detect_text_columns(table, row_mask, options.missing_tokens)
    label_columns = [i for i, name in enumerate(table.header) if is_text[i] or i == 0 or is_sample_id_name(name)]
    names = table.header if layout.value_columns is None else list(layout.value_columns.values())
    sample_ids = set() if options.samples_in_rows else sample_table.get_sample_ids(set(names) - {""})
    if sample_table.is_provided and sample_ids.isdisjoint(names):
        labels = {cell for column in label_columns for cell in table.get_strings(column)}
        sample_ids = sample_table.get_sample_ids(labels - {""})

    if options.id_column is not None:
        id_column = table.get_column_index(options.id_column)
    else:
        id_column = (layout.id_columns or [select_id_column(table, row_mask, options, is_text, sample_ids)])[0]
    samples_in_rows = options.samples_in_rows or layout.format.samples_in_rows
    if not (samples_in_rows or options.samples_in_columns or options.is_per_sample_file or layout.tool):
        samples_in_rows = are_rows_samples(table, row_mask, id_column, is_text, sample_ids, options)
    if samples_in_rows and options.id_column is None:
        id_column = find_column_with_ids(table, [id_column, *label_columns], sample_ids) or id_column
    known_names = sample_table.get_covariate_names(sample_ids) if samples_in_rows else sample_ids
    value_columns = _select_value_columns(table, layout, options, is_text, id_column, samples_in_rows, known_names)
    if table.margins and not is_text[0] and 1 in value_columns and id_column > 1:
        raise InputError(
            f"{table.path.name} has several header rows, and its ids are to the right of the measurements, so the "
            f"extent of the measurements is ambiguous. Specify the line of column names with "
            f"{format_option('header_line')}, the column of ids with {format_option('id_column')}, and the numeric "
            f"columns that are not measurements with {format_option('annotation')}."
        )
    label_rows = _find_label_rows(table, row_mask, id_column, list(value_columns), options)
    row_mask = row_mask & ~np.isin(np.arange(len(table)), list(label_rows.values()))
    n_rows = int(row_mask.sum())
    validate_matrix_size((len(value_columns), n_rows) if samples_in_rows else (n_rows, len(value_columns)))

    id_columns = layout.id_columns if layout.id_columns[:1] == (id_column,) and not options.id_column else (id_column,)
    ids, names = extract_ids(table, id_columns, row_mask), list(value_columns.values())
    if options.id_column is None and is_trait_name(table.header[id_column]) and not ids.is_unique:
        raise InputError(
            f"The first column of {table.path.name}, {ids.name!r}, contains labels and not ids. Specify the column of "
            f"ids with {format_option('id_column')}, or add one."
        )
    values, undetected, decimal = parse_measurements(table, list(value_columns), row_mask, id_column, options)
    if not samples_in_rows and (is_summary := find_summary_columns(values, names, sample_ids)).any():
        value_columns, names = dict(compress(value_columns.items(), ~is_summary)), list(compress(names, ~is_summary))
        values, undetected, _ = parse_measurements(
            table, list(value_columns), row_mask, id_column, replace(options, decimal=decimal)
        )
    if layout.value_columns is None:
        reject_ambiguous_columns(
            values, undetected, names, () if samples_in_rows else sample_ids, samples_in_rows=samples_in_rows
        )
    kind = layout.convert_values(values, undetected)
    column_metadata = _parse_column_metadata(table, layout, label_rows, value_columns, decimal)
    metadata_columns = [i for i in table.used_columns if (i,) != id_columns and i not in value_columns]
    metadata_decimal = options.decimal if samples_in_rows else decimal
    row_metadata = parse_covariate_columns(table, metadata_columns, row_mask, metadata_decimal, layout.missing_metadata)
    notes = ["The table has samples in rows."] if samples_in_rows else []
    if metadata_columns:
        role = "covariates" if samples_in_rows else "annotation"
        notes.append(f"Columns set aside as {role}: {format_list(row_metadata, 10)}.")
    if row_names := column_metadata.columns.difference(list(layout.covariates), sort=False).tolist():
        role = "annotation" if samples_in_rows else "covariates"
        notes.append(f"Rows set aside as {role}: {format_list(row_names, 10)}.")
    if layout.format.part_pattern and len(set(names)) < len(names):
        notes.append(f"{len(names)} columns were summed, to give {len(set(names))} samples.")
        values = pd.DataFrame(values.T, names).groupby(level=0, sort=False).sum(min_count=1).to_numpy().T
        undetected = replace(undetected, columns=pd.Index(names).factorize()[0][undetected.columns])
        names, column_metadata = list(dict.fromkeys(names)), column_metadata[~column_metadata.index.duplicated()]
    if not samples_in_rows and not sample_ids and not layout.tool and is_sample_id_name(table.header[id_column]):
        notes.append(
            f"The rows under {ids.name!r} were read as features. If they are samples, state "
            f"{format_option('samples_in_rows', True)}."
        )
    if all_missing_names := [names[i] for i in np.flatnonzero(np.isnan(values[0])) if np.isnan(values[:, i]).all()]:
        notes.append(f"Columns without any value: {format_list(all_missing_names)}.")
    if samples_in_rows:
        features = pd.Index(names)
        notes.append(describe_feature_columns(features))
        covariates, undetected = row_metadata.set_axis(ids), undetected.transpose()
        dataset = assemble_dataset(values.T, features, covariates, column_metadata, notes, undetected=undetected)
    elif duplicate_names := find_duplicates(pd.Index(names)):
        raise InputError(
            f"Sample names occur more than once: {format_list(duplicate_names)}. Give each sample a unique name; if "
            f"these are group labels above the sample names, specify {format_option('header_line')}."
        )
    else:
        dataset = assemble_dataset(values, ids, column_metadata, row_metadata, notes, undetected=undetected)
    return replace(dataset, kind=kind, transposed=samples_in_rows)


def _parse_column_metadata(
    table: Table, layout: Layout, label_rows: dict[str, int], value_columns: dict[int, str], decimal: str
) -> pd.DataFrame:
    """Return a row for each of `value_columns`, from the margins and `label_rows`, without the row of their ids."""
    columns, names = list(value_columns), list(value_columns.values())
    cells_by_label = {label: pa.array(row).take(columns) for label, row in table.margins.items()}
    cells_by_label |= {label: table.get_row_cells(row, columns) for label, row in label_rows.items()}
    metadata = {
        label: parse_covariate(cells, decimal) for label, cells in cells_by_label.items() if cells.to_pylist() != names
    }
    return pd.DataFrame(layout.covariates | metadata, index=names)


def _is_headerless(table: Table, options: MatrixOptions, sample_table: SampleTable) -> bool:
    """Return whether the presumed header is a data row. Raise an InputError if its numbers may be sample names."""
    first_name, *names = table.header
    cells = pa.array(names, pa.string())
    is_numeric = is_number(cells) | is_undetected(cells)
    if not first_name or is_id_name(first_name) or not is_numeric.any():
        return False
    is_text = ~is_numeric & ~is_missing(cells, options.missing_tokens)
    if is_text.any() and len(table):
        is_text_column = detect_text_columns(table, np.ones(len(table), bool), options.missing_tokens)
        if not is_text_column[1:][is_text].all():
            return False
    if options.is_per_sample_file or detect_summary_row_layout(table):
        return True
    if options.id_column or sample_table.get_sample_ids(names).issuperset(cells.filter(is_numeric).to_pylist()):
        return False
    raise InputError(
        f"Line {table.header_line} of {table.path.name} looks like data, not a header: {format_list(table.header)}. "
        f"Specify {format_option('header_line', table.header_line)} if these are the column names, or "
        f"{format_option('header_line', 0)} if there are none."
    )


def _find_data_rows(table: Table, layout: Layout) -> np.ndarray:
    """Return the mask of all rows except summary rows, those that `layout` excludes, and a footer."""
    row_mask = ~match_regex(table.get_column(0), SUMMARY_ROW_PATTERN) & ~_find_footer_rows(table)
    if layout.excluded_rows is not None:
        row_mask &= ~layout.excluded_rows
    if not row_mask.any():
        raise InputError(f"{table.path.name} has no rows of data below its header. Check that the file is complete.")
    if len(table.used_columns) < 2:
        raise InputError(
            f"{table.path.name} has a single column, {table.header[0][:40]!r}. A matrix needs ids and values; "
            f"if it has them, specify {format_option('separator')}."
        )
    return row_mask


def _find_footer_rows(table: Table) -> np.ndarray:
    """Return the mask of the final rows such as Total, and of the summaries in a last paragraph starting with one."""
    labels, is_footer = table.get_column(0), np.zeros(len(table), dtype=bool)
    start = int(np.flatnonzero(np.diff(table.line_numbers) > 1).max(initial=-1)) + 1
    if start and is_footer_name(labels[start].as_py()):
        # A row is a feature if its id differs from one above the paragraph only in its digits.
        stems = [re.sub(r"\d+", "0", label) for label in labels.to_pylist()]
        feature_stems = set(stems[:start]) - {""}
        for row in (row for row in range(start, len(table)) if stems[row] not in feature_stems):
            has_numbers = is_number(table.get_row_cells(row, range(1, len(table.header)))).any()
            if has_numbers and stems[row] and not is_footer_continuation_name(label := labels[row].as_py()):
                raise InputError(
                    f"Line {table.line_numbers[row]} of {table.path.name}, {label!r}, follows the summary row "
                    f"{labels[start].as_py()!r}, so it may be data or a summary. Remove the rows of summaries."
                )
            is_footer[row] = True
        is_footer[start] = True
    for row in range(len(table) - 1, 0, -1):
        if not (is_footer[row] or is_footer_name(labels[row].as_py())):
            break
        is_footer[row] = True
    return is_footer


def _find_label_rows(
    table: Table, row_mask: np.ndarray, id_column: int, columns: list[int], options: MatrixOptions
) -> dict[str, int]:
    """Return the indices, by name, of the leading rows that have a covariate's name or contain factor levels."""
    rows_by_name: dict[str, int] = {}
    for row in np.flatnonzero(row_mask)[:-1]:
        name, cells = table.get_row_cells(row, [id_column])[0].as_py(), table.get_row_cells(row, columns)
        present_cells = cells.filter(~is_missing(cells, options.missing_tokens))
        has_levels = 1 < len(present_cells.unique()) < len(present_cells) and 2 * len(present_cells) > len(cells)
        has_number_or_limit = (is_number(present_cells) | is_limit_name(present_cells)).any()
        is_measurement = has_number_or_limit or is_undetected(present_cells).all()
        has_labels = (has_levels or is_feature_id_name(name)) and not is_measurement
        if name in ("", "-") and not (is_number(cells) | is_undetected(cells)).any():  # A row of units has no id.
            name = f"line {table.line_numbers[row]}"
        elif not name or name in rows_by_name or not (is_label_row_name(name) or has_labels):
            break
        rows_by_name[name] = int(row)
    return rows_by_name


def _select_value_columns(
    table: Table,
    layout: Layout,
    options: MatrixOptions,
    is_text: np.ndarray,
    id_column: int,
    samples_in_rows: bool,
    known_names: set[str],
) -> dict[int, str]:
    """Return the names of the measurement columns, by index.

    `known_names` comes from the sample table: its covariate names if `samples_in_rows`, and otherwise its sample ids.
    """
    columns = set(table.block_columns or table.used_columns).intersection(table.used_columns)
    columns -= {id_column, *map(table.get_column_index, options.annotation)}
    candidates = dict(enumerate(table.header)) if layout.value_columns is None else layout.value_columns
    candidates = {column: name for column, name in candidates.items() if column in columns}
    if layout.lists_value_columns:
        return candidates

    def is_metadata(column: int, name: str) -> bool:
        if name in known_names and not samples_in_rows:
            return False
        is_row_number = column < id_column and is_row_number_column(table, column)
        if is_text[column] or is_row_number or re.match(TOTAL_PATTERN, name):
            return True
        return not samples_in_rows and is_annotation_name(name)

    value_columns = {column: name for column, name in candidates.items() if not is_metadata(column, name)}
    if samples_in_rows:
        is_covariate = are_covariate_names(list(value_columns.values()), known_names)
        value_columns = dict(compress(value_columns.items(), ~is_covariate))
    if not value_columns:
        raise InputError(
            f"{table.path.name} has no column of measurements; its columns are {format_list(table.header, 8)}. Check "
            "that it is the matrix, and that its cells contain only numbers."
        )
    if not any(table.header):
        stem = derive_sample_name(table.path)
        return {column: f"{stem}_{i}" if len(value_columns) > 1 else stem for i, column in enumerate(value_columns, 1)}
    if unnamed_column_numbers := [column + 1 for column, name in value_columns.items() if not name]:
        n_unnamed = len(unnamed_column_numbers)
        pronoun = inflect(n_unnamed, "it", "them")
        raise InputError(
            f"{inflect(n_unnamed, 'Column', 'Columns')} {format_list(unnamed_column_numbers)} of {table.path.name} "
            f"{inflect(n_unnamed, 'has', 'have')} numbers but no name on line {table.header_line}. Name {pronoun} or "
            f"remove {pronoun}; if another line is the header, specify {format_option('header_line')}."
        )
    return value_columns
