"""Format detection: the order in which all formats are tried, and those identified by marker rows (GEO, GCT, STAR)."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.names import HTSEQ_SUMMARY_ROWS, STAR_SUMMARY_ROWS
from perseo_cv.data.numerals import clear_missing_cells, match_regex
from perseo_cv.errors import InputError, inflect
from perseo_cv.io.readers.column_sets import detect_known_format, detect_measure_sets
from perseo_cv.io.readers.formats import IMPLICIT_HEADERS, Quantity
from perseo_cv.io.readers.layout import Layout, MatrixOptions, resolve_layer
from perseo_cv.io.readers.sample_names import derive_sample_name
from perseo_cv.io.readers.samples import SampleTable, parse_covariate
from perseo_cv.io.readers.table import Table

_ARRAY_PROBE_PATTERN = r"^(AFFX-|ILMN_\d|A_\d\d_P\d)|_(at|st)$"  # Affymetrix, Illumina and Agilent.
_GCT_MISSING_TOKENS = ("-666", "-666.0")


def detect_layout(table: Table, options: MatrixOptions, sample_table: SampleTable) -> Layout:
    """Return the layout of the tool that wrote `table`, or the default layout for a generic table."""
    return (
        _detect_geo_layout(table)
        or _detect_gct_layout(table)
        or detect_known_format(table, options.layer, sample_table)
        or _detect_star_layout(table, options.layer)
        or detect_measure_sets(table, options, sample_table)
        or detect_summary_row_layout(table)
        or Layout()
    )


def get_implicit_header(table: Table) -> list[str] | None:
    """Return the column names of a format that has no header, if the presumed header is one of its rows."""
    first_line = " ".join(table.header).strip()
    names = next((text.split() for pattern, text in IMPLICIT_HEADERS.items() if re.fullmatch(pattern, first_line)), [])
    unused_names = iter(names)
    is_complete = names and len(names) == sum(map(bool, table.header))
    return [next(unused_names) if cell else "" for cell in table.header] if is_complete else None


def are_array_probes(features: pd.Index) -> bool:
    """Return whether `features` are microarray probes, whose intensities are not counts even if they are integers."""
    return bool(match_regex(pa.array(features[:1000].tolist()), _ARRAY_PROBE_PATTERN).mean() > 0.5)


def _detect_geo_layout(table: Table) -> Layout | None:
    if ["!series_matrix_table_begin"] not in table.comment_rows:
        return None
    if ["!series_matrix_table_end"] not in table.comment_rows:
        raise InputError(f"{table.path.name} is truncated: it lacks !series_matrix_table_end. Download it again.")
    value_columns = _get_columns_from(table, 1)
    n_samples = len(value_columns)
    if not len(table):
        raise InputError(
            f"The GEO series matrix {table.path.name} describes {n_samples} {inflect(n_samples, 'sample', 'samples')}, "
            "but its table is empty: it has no features, as is usual for sequencing series. Read the counts from the "
            "series' supplementary file."
        )
    covariates = _parse_geo_covariates(table.comment_rows, n_samples)
    return Layout(tool="a GEO series matrix", id_columns=(0,), value_columns=value_columns, covariates=covariates)


def _parse_geo_covariates(comment_rows: list[list[str]], n_samples: int) -> dict[str, np.ndarray]:
    """Parse the !Sample_* lines. Characteristics are keyed by each cell's label, which can vary within a line."""
    cells_by_name: dict[str, list[str]] = {}
    for key, *cells in comment_rows:
        if not (match := re.fullmatch(r"!Sample_(title|source_name|characteristics)(?:_ch1|(_ch\d))?", key)):
            continue
        for sample_index, cell in enumerate(cells[:n_samples]):
            name, value = match[1], cell
            if name == "characteristics" and ":" in cell:
                name, value = (part.strip() for part in cell.split(": " if ": " in cell else ":", 1))
            if value:
                values = cells_by_name.setdefault(name + (match[2] or ""), [""] * n_samples)
                values[sample_index] = f"{values[sample_index]}; {value}" if values[sample_index] else value
    return {name: parse_covariate(pa.array(values)) for name, values in cells_by_name.items()}


def _detect_gct_layout(table: Table) -> Layout | None:
    if len(table.comment_rows) < 2 or table.comment_rows[0] not in (["#1.2"], ["#1.3"]):
        return None
    dimensions = " ".join(table.comment_rows[1]).split()
    if len(dimensions) not in (2, 4) or not all(size.isdecimal() for size in dimensions):
        raise InputError(f"Line 2 of the GCT file {table.path.name} must give the shape of its table. Restore it.")
    n_features, n_samples, n_annotations, n_covariates = [*map(int, dimensions), 1, 0][:4]
    value_columns = _get_columns_from(table, 1 + n_annotations)
    if (len(table) - n_covariates, len(value_columns)) != (n_features, n_samples):
        raise InputError(
            f"The GCT file {table.path.name} declares {n_features} {inflect(n_features, 'feature', 'features')} and "
            f"{n_samples} {inflect(n_samples, 'sample', 'samples')}, but has {len(table) - n_covariates} and "
            f"{len(value_columns)}. If it is not truncated, correct line 2."
        )
    is_covariate_row = np.arange(len(table)) < n_covariates
    covariates = {
        name: parse_covariate(clear_missing_cells(table.get_row_cells(row, list(value_columns)), _GCT_MISSING_TOKENS))
        for row, name in enumerate(table.get_strings(0, is_covariate_row))
    }
    return Layout(
        tool="GCT",
        id_columns=(0,),
        value_columns=value_columns,
        excluded_rows=is_covariate_row,
        covariates=covariates,
        missing_metadata=_GCT_MISSING_TOKENS,
    )


def _detect_star_layout(table: Table, layer: str | None) -> Layout | None:
    """Detect one sample with a column per strandedness. STAR writes no header; the Genomic Data Commons adds one."""
    if "unstranded" in table.header:
        columns = _get_columns_from(table, table.get_column_index("unstranded"))
        columns_by_layer = {name: column for column, name in columns.items()}
    elif not any(table.header) and len(table.used_columns) == 4:
        columns_by_layer = {"unstranded": 1, "forward": 2, "reverse": 3}
    else:
        return None
    if not _has_row_id(table, STAR_SUMMARY_ROWS):
        return None
    layer = resolve_layer(layer, list(columns_by_layer))
    value_columns = {columns_by_layer[layer]: derive_sample_name(table.path)}
    return Layout(tool="STAR", quantity=Quantity(layer, layer), id_columns=(0,), value_columns=value_columns)


def detect_summary_row_layout(table: Table) -> Layout | None:
    """Detect HTSeq's output, and tables that were merged manually from HTSeq's or STAR's. Neither writes a header."""
    for tool, summary_ids in (("HTSeq", HTSEQ_SUMMARY_ROWS), ("STAR", STAR_SUMMARY_ROWS)):
        if _has_row_id(table, summary_ids):
            return Layout(tool=tool, id_columns=(0,))
    return None


def _get_columns_from(table: Table, start: int) -> dict[int, str]:
    """Return the names of the non-empty columns from index `start` on, by index."""
    return {column: table.header[column] for column in table.used_columns if column >= start}


def _has_row_id(table: Table, ids: Sequence[str]) -> bool:
    """Return whether the first cell of any row is one of `ids`."""
    return bool(match_regex(table.get_column(0), f"^({'|'.join(ids)})$").any())
