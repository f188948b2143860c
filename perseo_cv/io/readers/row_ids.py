"""The ids of a wide table's rows: which column has them, and whether they identify features or samples."""

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.names import (
    are_covariate_names,
    is_annotation_name,
    is_feature_id_name,
    is_feature_property_name,
    is_id_name,
    is_sample_id_name,
    is_subject_id_name,
    is_trait_name,
    normalise_name,
)
from perseo_cv.data.numerals import detect_unambiguous_decimal_mark, is_missing, is_number, parse_numbers
from perseo_cv.data.orientation import (
    has_doubtful_shape,
    has_samples_in_rows,
    infer_feature_axis,
    infer_feature_axis_from_ids,
)
from perseo_cv.data.undetected import is_undetected
from perseo_cv.errors import InputError, format_list, format_option
from perseo_cv.io.readers.columns import is_decimal_column, is_row_number_column, select_probe_rows
from perseo_cv.io.readers.layout import MatrixOptions
from perseo_cv.io.readers.table import Table

# Above the row ids, these may instead label the header row, as in UCSC Xena's files.
_HEADER_ROW_LABELS = ("sample", "samples", "sampleid", "samplename")


def select_id_column(
    table: Table, row_mask: np.ndarray, options: MatrixOptions, is_text: np.ndarray, known_ids: set[str]
) -> int:
    """Return the index of the column of row ids. Raise an InputError if the first column may be a measurement."""
    first_column, second_column, *_ = columns = table.used_columns
    name, cells = table.header[first_column], table.get_column(first_column, select_probe_rows(table, row_mask))
    has_levels = 2 * len(cells.unique()) <= len(cells) and not is_feature_id_name(name)
    if has_levels or (table.margins and not is_text[first_column] and name and not is_id_name(name)):
        # The first column is then a grouping such as Plate, or numeric annotation in the corner of a frame.
        label_columns = [i for i in columns if is_id_name(table.header[i]) or (is_text[i] and table.margins)]
        for column in label_columns:
            ids = table.get_strings(column, row_mask)
            if is_sample_id_name(table.header[column]) or len(set(ids) - {""}) == len(ids):
                return column
    if is_text[first_column]:
        return first_column
    second_may_be_ids = is_text[second_column] or is_id_name(table.header[second_column])
    if second_may_be_ids and is_row_number_column(table, first_column):
        return second_column
    cells = table.get_column(first_column)
    has_text = not (is_number(cells) | is_undetected(cells) | is_missing(cells, options.missing_tokens)).all()
    has_text = has_text and not is_decimal_column(table, first_column)
    if not name or is_id_name(name) or known_ids.issuperset(table.get_strings(first_column)) or has_text:
        return first_column
    if named_id_columns := [column for column in np.flatnonzero(is_text) if is_id_name(table.header[column])]:
        return int(named_id_columns[0])
    raise InputError(
        f"The first column of {table.path.name}, {name!r}, is numeric, so it may be ids or measurements. Specify "
        f"the column of ids with {format_option('id_column')}, or add one."
    )


def are_rows_samples(
    table: Table, row_mask: np.ndarray, id_column: int, is_text: np.ndarray, known_ids: set[str], options: MatrixOptions
) -> bool:
    """Return whether the rows are samples, or raise an InputError if there is no evidence and the shape is doubtful.

    `known_ids`, from the sample table, is decisive. The other evidence is the ids' form, their header, and the values.
    """
    if known_ids:
        row_ids, column_ids = pd.Index(table.get_strings(id_column)), pd.Index(table.header[id_column + 1 :])
        return has_samples_in_rows(row_ids, column_ids, pd.Index(list(known_ids)))
    is_measurement = ~is_text & ~are_covariate_names(table.header, ()) & ~np.isin(table.header, options.annotation)
    columns = [i for i in table.block_columns or range(len(is_text)) if is_measurement[i] and i != id_column]
    probe_mask, names = select_probe_rows(table, row_mask), [table.header[column] for column in columns]
    if (id_axis := infer_feature_axis_from_ids(table.get_strings(id_column, probe_mask), names)) == 0:
        return False
    if is_feature_id_name(table.column_id_label) or is_sample_id_name(table.column_id_label):
        return is_feature_id_name(table.column_id_label)
    id_header, other_headers = table.header[id_column], np.delete(table.header, id_column)
    has_traits, has_text_columns = any(map(is_trait_name, other_headers)), np.delete(is_text, id_column).any()
    if is_sample_id_name(id_header) and (has_text_columns or normalise_name(id_header) not in _HEADER_ROW_LABELS):
        return True
    if (is_feature_id_name(id_header) and id_axis is None) or not any(table.header):
        return False

    # Generic headers also occur above feature ids, and genes can have a status or lipids a class, so test the values.
    columns = [column for column in columns if not is_annotation_name(table.header[column])]
    cells = pa.concat_arrays(list(table.iter_cells(columns, probe_mask)))
    decimal = options.decimal or table.decimal or detect_unambiguous_decimal_mark(cells) or "."
    values = parse_numbers(cells, decimal, options.missing_tokens)[0].reshape(probe_mask.sum(), len(columns))
    feature_axis, is_wide = infer_feature_axis(values), len(columns) > row_mask.sum()
    # The form of the ids may mislead: samples are named after silenced genes, and CRISPR guides look like barcodes.
    if is_feature_id_name(id_header):
        return feature_axis == 1
    if id_axis == 1 and feature_axis != 0:
        return True
    if is_subject_id_name(id_header):
        return bool(feature_axis != 0 or has_text_columns or has_traits)
    is_plain_id = normalise_name(id_header) == "id"
    has_labels = is_plain_id and not {"class", "label"}.isdisjoint(map(normalise_name, other_headers))
    if is_plain_id and has_traits:
        return feature_axis != 0
    if feature_axis == 1 and (has_traits or has_labels or is_sample_id_name(id_header)):
        return True
    is_doubtful = id_axis == 1 or (feature_axis == 1 and has_doubtful_shape(values, is_wide))
    if (is_doubtful or (is_sample_id_name(id_header) and is_wide)) and not any(map(is_feature_property_name, names)):
        row_ids = table.get_strings(id_column, row_mask)
        raise InputError(
            f"The samples of {table.path.name} may be its rows ({format_list(row_ids, 3)}) or its columns "
            f"({format_list(names, 3)}). Specify {format_option('samples_in_rows', True)} or "
            f"{format_option('samples_in_columns', True)}, or pass a sample table as {format_option('samples')}."
        )
    return False
