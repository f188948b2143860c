"""The commands that analyse the effects in a saved result and report them: `test`, `variance`, `hidden`, `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from perseo_cv.cli.options import (
    FILE_PATH,
    TableExport,
    execution_options,
    load_saved_result,
    result_argument,
    table_output_options,
)
from perseo_cv.errors import InputError, format_count, inflect
from perseo_cv.families import PARAMETER_NAMES

if TYPE_CHECKING:
    import pandas as pd

_SUMMARY_ALPHA = 0.05  # The summary of `test` counts the adjusted p-values below this.


@click.command("test")
@result_argument
@click.argument("contrast", nargs=-1)
@table_output_options
@click.option("--weights", metavar="NUMBERS", help="A numeric contrast: a weight for each coefficient, as in 0,1,-1.")
@click.option("--term", metavar="TERM", help="Test all coefficients of a term jointly, instead of a contrast.")
@click.option(
    "--parameter",
    type=click.Choice(PARAMETER_NAMES),
    default="mu",
    help="sigma tests the scale or dispersion, and nu presence.",
)
@click.option("--adjust", metavar="METHOD", default="fdr_bh", help="A method of statsmodels' multipletests, or 'none'.")
@click.option("--rest", is_flag=True, help="Test COLUMN TESTED against the average of the other levels.")
@click.option("--threshold", default=0.0, help="Test whether the effect exceeds this size, such as a log2 fold change.")
@click.option("--level", default=0.95, help="The confidence level of the intervals.")
@click.option(
    "--independent", is_flag=True, help="Treat the samples as independent, even if a column looks like a donor id."
)
@execution_options
def run_tests(contrast: tuple[str, ...], weights: str | None, rest: bool, adjust: str, **options: Any) -> None:
    """Test each feature for a difference, under its chosen family.

    RESULT is a directory that `select` wrote. CONTRAST is COLUMN TESTED REFERENCE, or a factor's name for all pairs of
    its levels, or a coefficient's name. It is optional for a design with one variable.

    \b
    Example:
      perseo-cv test run condition treated control --out differences.tsv
    """
    export, adjust_method = TableExport(options), None if adjust.casefold() == "none" else adjust
    table = export.result.test(_parse_contrast(contrast, weights, rest), adjust=adjust_method, **options)
    table.attrs["summary"] = "\n".join(
        _summarise_contrast(label, rows) for label, rows in table.groupby("contrast", sort=False)
    )
    export.write_table(table)


@click.command("variance")
@result_argument
@table_output_options
@execution_options
def partition_variance(**options: Any) -> None:
    """Compute each term's fraction of each feature's variance."""
    export = TableExport(options)
    export.write_table(export.result.variance())


@click.command("hidden")
@result_argument
@table_output_options
@execution_options
def write_hidden_factors(**options: Any) -> None:
    """Write each sample's hidden factors."""
    export = TableExport(options)
    export.write_table(export.result.hidden)


@click.command("report")
@result_argument
@click.option(
    "--out", "-o", type=FILE_PATH, help="The .html file, which replaces an earlier one.  [default: in RESULT]"
)
@click.option(
    "--contrast",
    nargs=3,
    multiple=True,
    metavar="COLUMN TESTED REFERENCE",
    help="A contrast to test and show. Repeatable.",
)
@click.option("--tests", type=FILE_PATH, multiple=True, help="Show a .parquet file that `test` wrote. Repeatable.")
@click.option("--validation", type=FILE_PATH, help="Show a .parquet file that `validate` wrote.")
@click.option("--values/--no-values", default=True, help="Include per-sample values, or omit them for sharing.")
@execution_options
def write_report(
    out: Path | None,
    contrast: tuple[tuple[str, ...], ...],
    tests: tuple[Path, ...],
    validation: Path | None,
    values: bool,
    **options: Any,
) -> None:
    """Write one HTML file of findings, plots and a table.

    RESULT is a directory that `select` wrote. The report works offline.
    """
    from perseo_cv.io.store.directory import REPORT_FILE

    path = out or options["result"] / REPORT_FILE
    result = load_saved_result(options)
    test_tables = [*map(_read_saved_table, tests), *(result.test(list(triple)) for triple in contrast)]
    validation_table = _read_saved_table(validation) if validation else None
    report_path = result.report(path, tests=test_tables or None, validation=validation_table, values=values)
    click.echo(f"Wrote {report_path}")


def _parse_contrast(
    arguments: tuple[str, ...], weights: str | None, against_other_levels: bool
) -> str | list[Any] | None:
    """Convert CONTRAST, --weights and --rest to the `contrast` argument of `Result.test`."""
    if against_other_levels and (len(arguments) != 2 or weights is not None):
        raise click.UsageError("With --rest, CONTRAST is COLUMN TESTED.")
    if against_other_levels:
        return [*arguments, None]
    if weights is None:
        return arguments[0] if len(arguments) == 1 else list(arguments) or None
    if arguments:
        raise click.UsageError("Pass either CONTRAST or --weights.")
    return [click.FLOAT(weight) for weight in weights.split(",")]


def _summarise_contrast(label: object, table: pd.DataFrame) -> str:
    n_significant = (table["padj"] < _SUMMARY_ALPHA).sum()
    return (
        f"{label}: {n_significant:,} of {format_count(table['pvalue'].count(), 'tested feature')} "
        f"{inflect(n_significant, 'has', 'have')} padj < {_SUMMARY_ALPHA}."
    )


def _read_saved_table(path: Path) -> pd.DataFrame:
    """Read the output of `test` or `validate`. Only Parquet preserves its ids verbatim, and its metadata."""
    import pandas as pd

    from perseo_cv.io.readers.files import detect_file_type, require_existing_path, translate_read_errors

    if detect_file_type(require_existing_path(path)) != "parquet":
        raise InputError(f"{path} is not Parquet. Write the table again, to a name that ends in .parquet.")
    with translate_read_errors(path, ValueError):
        return pd.read_parquet(path)
