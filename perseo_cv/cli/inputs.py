"""The options that specify a matrix, its sample table, trials and offset, and the reading of those inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import perseo_cv as pc
from perseo_cv.cli.options import FILE_PATH, Decorator, combine_options
from perseo_cv.errors import use_sample_table_flags

_TABLE_OPTION_NAMES = ("sheet", "separator", "decimal", "header_line", "id_column")
_MATRIX_OPTION_NAMES = ("layer", "samples_in_rows", "samples_in_columns", "annotation", "missing")


def _make_callback(convert: Callable[[str], Any]) -> Callable[..., Any]:
    """Return a click callback that applies `convert` to an option's value, unless that is None."""
    return lambda _, __, text: None if text is None else convert(text)


def _build_table_options(prefix: str, table_name: str) -> Decorator:
    """Build the options of `_TABLE_OPTION_NAMES` for one table, with `prefix` before each flag."""
    return combine_options(
        click.option(
            f"--{prefix}sheet",
            metavar="SHEET",
            callback=_make_callback(lambda text: int(text) if text.isdecimal() else text),
            help=f"The sheet of {table_name}, by name or by zero-based index.",
        ),
        click.option(
            f"--{prefix}separator",
            metavar="CHARACTER",
            callback=_make_callback(lambda text: "\t" if text in (r"\t", "tab") else text),
            help=f"The field separator of {table_name}, or 'tab'.",
        ),
        click.option(f"--{prefix}decimal", type=click.Choice([".", ","]), help=f"The decimal mark of {table_name}."),
        click.option(
            f"--{prefix}header-line", type=int, help=f"The line with the column names of {table_name}; 0 for none."
        ),
        click.option(f"--{prefix}id-column", metavar="NAME", help=f"The id column of {table_name}."),
    )


matrix_argument = click.argument("matrix", nargs=-1, required=True, type=click.Path(path_type=Path))
samples_option = click.option(
    "--samples", "-s", type=FILE_PATH, help="The sample table: ids and covariates, a row per sample."
)
assay_options = combine_options(
    samples_option,
    click.option(
        "--trials",
        metavar="SOURCE",
        help="Binomial totals: a number, a column of the sample table, an h5ad layer, or a file like the matrix.",
    ),
    click.option(
        "--offset",
        metavar="SOURCE",
        default="auto",
        help="'auto' for size factors, 'none', or log-scale values from a source as for --trials.",
    ),
)
reader_options = combine_options(
    click.option("--layer", metavar="NAME", help="An h5ad layer, a 10x feature type, or one of a table's quantities."),
    click.option(
        "--samples-in-rows", is_flag=True, help="The matrix has a row per sample; text columns are covariates."
    ),
    click.option("--samples-in-columns", is_flag=True, help="The matrix has a column per sample."),
    click.option("--annotation", metavar="NAME", multiple=True, help="A column that is not a measurement. Repeatable."),
    click.option("--missing", metavar="TOKEN", multiple=True, help="An additional missing-value token. Repeatable."),
    click.option("--encoding", metavar="NAME", help="The text encoding, if not UTF-8, UTF-16 or Windows-1252."),
    _build_table_options("", "the matrix"),
    _build_table_options("samples-", "the sample table"),
)


def read_inputs(matrix: Path | tuple[Path, ...] | None, options: dict[str, Any], kind: str = "auto") -> dict[str, Any]:
    """Return the keyword arguments `matrix`, `samples`, `trials` and `offset`, read from their files.

    The values of `assay_options` and `reader_options` are popped from `options`.
    """
    import pandas as pd

    from perseo_cv.io.readers.files import detect_file_type
    from perseo_cv.io.readers.per_sample import expand_paths

    samples, sources = options.pop("samples"), {name: options.pop(name) for name in ("trials", "offset")}
    matrix_options = {name: options.pop(name) for name in (*_TABLE_OPTION_NAMES, *_MATRIX_OPTION_NAMES, "encoding")}
    sample_options = {name: options.pop(f"samples_{name}") for name in _TABLE_OPTION_NAMES}
    has_sample_options = any(value is not None for value in sample_options.values())
    if has_sample_options and samples is None:
        raise click.UsageError("The options --samples-... describe a sample table. Specify it with --samples.")
    if samples is not None and (has_sample_options or matrix is None):
        with use_sample_table_flags():
            samples = pc.read_samples(samples, encoding=matrix_options["encoding"], **sample_options)
    dataset = None if matrix is None else pc.read(matrix, samples, kind=kind, **matrix_options)
    sample_table = samples if dataset is None else dataset.samples

    def resolve_source(text: str | None) -> pc.Dataset | str | float | None:
        if text is None or text == "auto" or (sample_table is not None and text in sample_table.columns):
            return text
        if text.casefold() == "none":
            return None
        if pd.notna(number := pd.to_numeric(text, errors="coerce")):
            return float(number)
        if Path(text).is_file():
            shared_options = {name: value for name, value in matrix_options.items() if name not in ("layer", "sheet")}
            return pc.read(text, samples, kind="real", **shared_options)
        if matrix is not None and detect_file_type(expand_paths(matrix)[0]) in ("hdf5", "zarr"):
            return pc.read(matrix, kind="real", layer=text)
        raise click.UsageError(
            f"{text!r} is neither a number, a file, nor a column of the sample table "
            f"({', '.join(() if sample_table is None else sample_table.columns) or 'which has none'})."
        )

    resolved_sources = {name: resolve_source(text) for name, text in sources.items()}
    return {"matrix": dataset, "samples": samples if dataset is None else None} | resolved_sources


def read_cohort_inputs(
    matrix: Path | tuple[Path, ...] | None, options: dict[str, Any], result: pc.Result
) -> dict[str, Any]:
    """Call `read_inputs` for new samples. They have no option --kind, so real values take that of `result`."""
    from perseo_cv.data.cycle_thresholds import CT_KIND, has_negated_cycle_thresholds

    training = result.study.dataset
    if has_negated_cycle_thresholds(training):
        return read_inputs(matrix, options, CT_KIND)
    return read_inputs(matrix, options, "real" if training.kind == "real" else "auto")
