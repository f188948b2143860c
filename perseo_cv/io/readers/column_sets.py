"""Grouping of a header's columns by quantity, from a known Format or from a prefix or suffix that their names share."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from perseo_cv.data.names import (
    is_annotation_name,
    is_feature_id_name,
    is_id_name,
    is_sample_id_name,
    is_statistic_name,
    is_subject_id_name,
    normalise_name,
    split_words,
)
from perseo_cv.data.numerals import detect_unambiguous_decimal_mark, is_number, match_regex, parse_numbers
from perseo_cv.errors import InputError, format_list, format_option
from perseo_cv.io.readers.columns import detect_text_columns
from perseo_cv.io.readers.formats import FORMATS, MEASURE_NAMES, QUALITY_METRIC_NAMES, QUANTITY_WORDS, Format, Quantity
from perseo_cv.io.readers.layout import GENERIC_FORMAT, Layout, MatrixOptions, resolve_layer
from perseo_cv.io.readers.sample_names import derive_sample_name, strip_common_suffixes
from perseo_cv.io.readers.samples import SampleTable
from perseo_cv.io.readers.table import Table

ColumnSets = dict[Quantity, dict[int, str]]  # For each quantity, the sample names by column index.

_UNLABELLED_QUANTITY = Quantity("plain", "{}")  # The columns a and b, in a table that also has a_pval and b_pval.
# Quantities that also name groups, as in alpha and beta cells, or SD for a standard diet.
_GROUP_NAMES = {"raw", "beta", "signal", "fraction", "sd", "se", "sem", "cv", "ci", "var"}
_UNAMBIGUOUS_MEASURES = set(MEASURE_NAMES) - _GROUP_NAMES
_QUANTITY_NAMES = {name.lower() for name in (*MEASURE_NAMES, *QUALITY_METRIC_NAMES, *QUANTITY_WORDS)} - _GROUP_NAMES


def detect_known_format(table: Table, layer: str | None, sample_table: SampleTable) -> Layout | None:
    """Return the layout under the first of `FORMATS` that matches the header, or None."""
    margin_names = (f"row:{normalise_name(label)}" for label in table.margins)
    header_text = "\n".join((*map(normalise_name, table.header), *margin_names, f"first:{table.header[0]}"))
    for file_format in FORMATS:
        has_signature = all(re.search(f"^({pattern})$", header_text, re.MULTILINE) for pattern in file_format.signature)
        if has_signature and (column_sets := _match_column_sets(table.header, file_format)):
            # A long table can have the annotation columns of a wide format.
            is_wide_format = all(quantity.is_catch_all for quantity in column_sets) and not file_format.samples_in_rows
            if is_wide_format and not table.margins and any(map(is_sample_id_name, table.header)):
                continue
            n_value_columns = sum(map(len, column_sets.values()))
            if file_format.has_annotation or n_value_columns == len(table.used_columns) - 1:
                return _build_layout(table, file_format, column_sets, layer, sample_table)
    return None


def detect_measure_sets(table: Table, options: MatrixOptions, sample_table: SampleTable) -> Layout | None:
    """Return the layout of a table with several measures per sample, as in a_count, a_tpm, b_count, b_tpm, or None."""
    header = ["" if name in options.annotation else name for name in table.header]
    column_sets = _find_parallel_sets(header, "{} %s") or _find_parallel_sets(header, "%s {}")
    if options.samples_in_rows or all(quantity.name in QUALITY_METRIC_NAMES for quantity in column_sets):
        return None
    is_text = detect_text_columns(table, np.ones(len(table), dtype=bool), options.missing_tokens)
    may_be_groups = _may_be_groups(column_sets, is_text)
    column_sets = {quantity: columns for quantity, columns in column_sets.items() if not is_text[list(columns)].any()}
    excluded_columns = {0, *map(table.get_column_index, options.annotation)}.union(*column_sets.values())
    ungrouped_names = _list_numeric_names(table, is_text, excluded_columns)

    def contains_sample_id(names: Collection[str]) -> bool:
        return not sample_table.get_sample_ids(names).isdisjoint(names)

    has_row_per_sample = is_subject_id_name(header[0]) or (is_sample_id_name(header[0]) and is_text[1:].any())
    are_all_samples = (
        contains_sample_id(ungrouped_names)
        or sum(contains_sample_id([header[i] for i in columns]) for columns in column_sets.values()) > 1
    )
    if not column_sets or are_all_samples or has_row_per_sample or contains_sample_id(table.get_strings(0)):
        return None
    has_row_ids = any(len(table.get_column(int(i)).unique()) == len(table) for i in np.flatnonzero(is_text))
    if max(map(len, column_sets.values())) == 1 and not has_row_ids:  # A long table with peak_area and peak_height.
        return None
    file_format = replace(GENERIC_FORMAT, tool="a table with several measures of each sample")
    layout = _build_layout(table, file_format, column_sets, options.layer, sample_table)
    sample_names = set(column_sets[layout.quantity].values())
    omits_samples = not all(names <= sample_names for names in _get_samples_by_measure(column_sets).values())
    is_ambiguous = may_be_groups or omits_samples or len(ungrouped_names) >= len(layout.value_columns or ())
    if is_ambiguous and options.layer is None and not sample_table.is_provided:
        raise InputError(
            f"The samples of {table.path.name} may be {format_list(ungrouped_names) or 'all its numeric columns'}, or "
            f"the sets of columns named {format_list(quantity.name for quantity in column_sets)}. Choose a set "
            f"with {format_option('layer')}, list the columns that are not samples in {format_option('annotation')}, "
            f"or pass a table with the samples' full column names as {format_option('samples')}."
        )
    return layout


def detect_single_sample(
    table: Table, row_mask: np.ndarray, options: MatrixOptions, sample_table: SampleTable
) -> Layout | None:
    """Return the layout of a table whose numeric columns are mostly one sample's measures (TPM, FPKM), or None."""
    names = list(map(normalise_name, table.header))
    measures = [measure for measure in MEASURE_NAMES if normalise_name(measure) in names]
    if set(measures) <= _GROUP_NAMES or options.samples_in_rows or not any(map(is_feature_id_name, table.header)):
        return None
    is_text = detect_text_columns(table, row_mask, options.missing_tokens)
    columns = {measure: names.index(normalise_name(measure)) for measure in measures}
    column_sets = {Quantity(name, name): {column: ""} for name, column in columns.items() if not is_text[column]}
    other_names = _list_numeric_names(table, is_text, columns.values())
    n_unknown = sum(set(split_words(name)).isdisjoint(QUALITY_METRIC_NAMES) for name in other_names)
    if not column_sets or len(column_sets) + len(other_names) <= max(1, 2 * n_unknown):
        return None
    file_format = replace(GENERIC_FORMAT, tool="a table with several measures of one sample")
    return _build_layout(table, file_format, column_sets, options.layer, sample_table)


def _get_samples_by_measure(column_sets: ColumnSets) -> dict[Quantity, set[str]]:
    """Return the sample names of each of `column_sets` that is named after a measure, and not possibly a group."""
    return {key: set(columns.values()) for key, columns in column_sets.items() if key.name in _UNAMBIGUOUS_MEASURES}


def _may_be_groups(column_sets: ColumnSets, is_text: np.ndarray) -> bool:
    """Return whether the sets may be groups of samples, as Area_a and Ctrl_a may, and not quantities of each sample."""
    names = [key.name.lower() for key in column_sets if key != _UNLABELLED_QUANTITY]
    n_quantities = sum(
        is_text[list(columns)].any() or not _QUANTITY_NAMES.isdisjoint([key.name.lower(), *split_words(key.name)])
        for key, columns in column_sets.items()
    )
    # One set may be named like a quantity by coincidence, so it does not show that an unknown name is a quantity too.
    return n_quantities == 0 or (n_quantities == 1 and len(set(names) - _GROUP_NAMES) > 1)


def _list_numeric_names(table: Table, is_text: np.ndarray, excluded_columns: Collection[int]) -> list[str]:
    """Return the names of the columns with numbers that are neither ids, annotation nor in `excluded_columns`."""
    columns = [i for i, name in enumerate(table.header) if name and not is_text[i] and i not in excluded_columns]
    names = (table.header[i] for i in columns if any(is_number(cells).any() for cells in table.iter_cells([i])))
    return [name for name in names if not (is_id_name(name) or is_annotation_name(name))]


def _is_sample_name(name: str) -> bool:
    """Return whether `name`, beside that of a measure, may be a sample, unlike "total" in total_count."""
    return not (is_annotation_name(name) or is_statistic_name(name))


def _compile_column_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern in the syntax of `Quantity.column_pattern`."""
    return re.compile(pattern.replace(" ", r"[\W_]+?").replace("{}", "(?P<sample>.+)"), re.IGNORECASE)


def _match_column_sets(header: Sequence[str], file_format: Format) -> ColumnSets:
    """Assign each column to the matching quantity of `file_format` that leaves the shortest sample name."""
    names = list(map(normalise_name, header)) if file_format.last_annotation_column else []
    start = names.index(name) + 1 if (name := file_format.last_annotation_column) in names else len(names)
    patterns = {quantity: _compile_column_pattern(quantity.column_pattern) for quantity in file_format.quantities}
    non_sample_pattern = _compile_column_pattern(file_format.non_sample_pattern)
    column_sets: ColumnSets = {quantity: {} for quantity in file_format.quantities}
    for column, name in enumerate(header):
        sample_names = {
            quantity: match.groupdict().get("sample", "").strip()
            for quantity, pattern in patterns.items()
            if (column >= start or not quantity.is_catch_all) and (match := pattern.fullmatch(name))
        }
        if sample_names and not non_sample_pattern.fullmatch(name):
            quantity = min(sample_names, key=lambda quantity: len(sample_names[quantity]))
            column_sets[quantity][column] = sample_names[quantity]
    return {quantity: columns for quantity, columns in column_sets.items() if columns}


def _find_parallel_sets(header: Sequence[str], template: str) -> ColumnSets:
    """Return the column sets that match `template` and share a majority of their samples with another set.

    Two known measures need to share only one sample.
    In `template`, `%s` is the name of a measure and `{}` is the name of a sample.
    """
    header_text = "\n".join(map(normalise_name, header))
    measures = [name for name in (*MEASURE_NAMES, *QUALITY_METRIC_NAMES) if normalise_name(name) in header_text]
    quantities = tuple(Quantity(measure, template % measure) for measure in measures)
    column_sets = _match_column_sets(header, replace(GENERIC_FORMAT, quantities=quantities))
    # The other columns of one sample show the other quantities. A number indicates a replicate, not a quantity.
    measure_sets = [column_sets[key] for key in _get_samples_by_measure(column_sets) if len(column_sets[key]) > 1]
    names = [name for columns in measure_sets[:1] for name in columns.values() if _is_sample_name(name)]
    if names and not (name := max(names, key=len)).isdecimal():
        pattern = re.compile(template.replace(" ", r"[\W_]+").replace("%s", r"(\D.*\D)").format(re.escape(name)))
        affixes = [match[1] for match in map(pattern.fullmatch, header) if match]
        affixes = [affix for affix in affixes if normalise_name(affix) not in map(normalise_name, measures)]
        quantities += tuple(Quantity(affix, template % " ".join(map(re.escape, affix.split()))) for affix in affixes)
        column_sets = _match_column_sets(header, replace(GENERIC_FORMAT, quantities=quantities))
    sample_names = {name for columns in column_sets.values() for name in columns.values() if _is_sample_name(name)}
    column_sets = {_UNLABELLED_QUANTITY: dict(enumerate(header)), **column_sets}
    column_sets = {
        quantity: {i: name for i, name in columns.items() if name in sample_names}
        for quantity, columns in column_sets.items()
    }
    samples_by_quantity = {quantity: set(columns.values()) for quantity, columns in column_sets.items()}
    samples_by_measure = _get_samples_by_measure(column_sets)
    return {
        quantity: column_sets[quantity]
        for quantity, samples in samples_by_quantity.items()
        # One of the overlaps is that of the set with itself.
        if sum(len(samples & others) > max(1, len(samples) / 2) for others in samples_by_quantity.values()) > 1
        or (quantity in samples_by_measure and sum(bool(samples & other) for other in samples_by_measure.values()) > 1)
    }


def _build_layout(
    table: Table, file_format: Format, column_sets: ColumnSets, layer: str | None, sample_table: SampleTable
) -> Layout:
    """Build the layout of one set: `layer`, else the one whose full headers `sample_table` lists, else the first."""
    quantities_by_name = {quantity.name: quantity for quantity in column_sets}
    if layer is None or list(quantities_by_name) == [""]:
        sample_ids = sample_table.get_sample_ids(table.header)
        quantity = max(column_sets, key=lambda key: sum(table.header[i] in sample_ids for i in column_sets[key]))
    else:
        quantity = quantities_by_name[resolve_layer(layer, list(quantities_by_name))]
    columns = column_sets[quantity]
    if file_format.part_pattern:  # The parts of a sample are read only if no column has their sum.
        names_by_column = {column: re.sub(file_format.part_pattern, "", name) for column, name in columns.items()}
        summed_names = set(columns.values())
        columns = {i: name for i, name in names_by_column.items() if name == columns[i] or name not in summed_names}
    if file_format.channel_pattern:
        columns = _drop_channel_totals(columns, file_format.channel_pattern)
    names = [name or derive_sample_name(table.path) for name in columns.values()]
    names = [name if "[" in name else name.removesuffix("]") for name in names]  # The remainder of "Area[a]".
    default_names = strip_common_suffixes(names, r"[\s:,]+")[-1] if file_format.has_sample_suffix else names
    full_names = [table.header[column] for column in columns]
    name_variants = [default_names, *strip_common_suffixes(names, r"[\W_]+"), full_names]
    id_columns = _find_columns(table.header, quantity.id_column_specs or file_format.id_column_specs)
    if quantity.id_column_specs and not id_columns:
        raise InputError(f"{table.path.name} has {quantity.name}, but not the ids of its features. Export those too.")
    sample_id_columns = _find_columns(table.header, file_format.sample_column_specs)
    fraction_columns = _find_columns(table.header, file_format.fraction_column_specs)
    if fraction_columns and len(table.get_column(fraction_columns[0]).unique()) > 1:
        fraction_columns, sample_id_columns = fraction_columns[:1], _drop_redundant_columns(table, fraction_columns[1:])
    else:
        fraction_columns = ()
    # Single-sample files may have been concatenated, with an added column of sample ids.
    if not sample_id_columns and list(columns.values()) == [""]:
        candidates = (i for i, name in enumerate(table.header) if is_sample_id_name(name) and i not in id_columns)
        if sample_id_columns := tuple(candidates)[:1]:
            id_columns = id_columns or (int(sample_id_columns == (0,)),)
    return Layout(
        tool=file_format.tool,
        format=file_format,
        quantity=quantity,
        id_columns=id_columns,
        value_columns=dict(zip(columns, sample_table.select_name_variant(name_variants), strict=True)),
        sample_id_columns=sample_id_columns,
        fraction_columns=fraction_columns,
        excluded_rows=_find_flagged_rows(table, file_format),
    )


def _drop_channel_totals(value_columns: dict[int, str], channel_pattern: str) -> dict[int, str]:
    """Drop the marginal totals of a labelled experiment: "L", "H", "a" and "b", beside "L a", "H a", "L b", "H b"."""
    names = set(value_columns.values())
    pairs = [match.groups() for name in names if (match := re.fullmatch(f"({channel_pattern})[ ._](.+)", name))]
    channels = {channel for channel, _ in pairs}
    # Label-free samples may have such names too, but then channels and experiments are not fully crossed.
    if len(channels) < 2 or not channels <= names or len(pairs) < len(channels) * len({name for _, name in pairs}):
        return value_columns
    total_names = {name for pair in pairs for name in pair}
    return {column: name for column, name in value_columns.items() if name not in total_names}


def _find_columns(header: Sequence[str], specs: Sequence[str]) -> tuple[int, ...]:
    """Return the column indices of the first of `specs`, such as "sequence charge?", that `header` satisfies, or ()."""
    names = list(map(normalise_name, header))
    spec = next((spec for spec in specs if all(name in names or name.endswith("?") for name in spec.split())), "")
    return tuple(names.index(name) for name in spec.replace("?", "").split() if name in names)


def _drop_redundant_columns(table: Table, columns: tuple[int, ...]) -> tuple[int, ...]:
    """Return those of `columns` that distinguish rows which the columns before them do not."""
    cells = [table.get_strings(column) for column in columns]
    key_counts = [len(set(zip(*cells[: i + 1], strict=True))) for i in range(len(columns))]
    return tuple(compress(columns, np.diff(key_counts, prepend=0)))


def _find_flagged_rows(table: Table, file_format: Format) -> np.ndarray:
    is_flagged = np.zeros(len(table), dtype=bool)
    for column, name in enumerate(map(normalise_name, table.header)):
        for column_pattern, cell_pattern in file_format.exclusion_flags.items():
            if re.fullmatch(column_pattern, name):
                is_flagged |= match_regex(table.get_column(column), cell_pattern)
        if name in file_format.max_q_values:
            cells = table.get_column(column)
            q_values, _ = parse_numbers(cells, detect_unambiguous_decimal_mark(cells) or ".", ())
            is_flagged |= q_values > file_format.max_q_values[name]
    return is_flagged
