"""The commands that apply the fitted distributions of a saved result to its training samples or to new ones.

They are `validate`, `predict`, `residuals`, `outliers`, `pointwise`, `normalise`, `parameters` and `simulate`.
"""

from pathlib import Path
from typing import Any

import click

import perseo_cv as pc
from perseo_cv.cli.inputs import assay_options, matrix_argument, read_cohort_inputs, read_inputs, reader_options
from perseo_cv.cli.options import TableExport, execution_options, result_argument, table_output_options
from perseo_cv.prediction import SCALES

_matrix_option = click.option("--matrix", type=click.Path(path_type=Path), help="The values of new samples.")
_feature_option = click.option(
    "--feature",
    "features",
    metavar="ID",
    multiple=True,
    callback=lambda _, __, feature_ids: feature_ids or None,
    help="Only this feature. Repeatable.",
)


@click.command("validate")
@result_argument
@matrix_argument
@table_output_options
@assay_options
@click.option("--crps/--no-crps", default=True, help="Also compute the winners' CRPS.")
@reader_options
@execution_options
def validate_cohort(matrix: tuple[Path, ...], crps: bool, **options: Any) -> None:
    """Score a new cohort with the saved fits.

    RESULT is a directory that `select` wrote, and MATRIX contains samples that were not used to fit it.

    \b
    Example:
      perseo-cv validate run new_counts.tsv --samples new_samples.csv --out validation.tsv
    """
    export = TableExport(options)
    export.write_table(export.result.validate(**read_cohort_inputs(matrix, options, export.result), crps=crps))


@click.command("predict")
@result_argument
@table_output_options
@_matrix_option
@assay_options
@_feature_option
@click.option(
    "--quantile",
    "quantiles",
    type=float,
    multiple=True,
    default=[0.025, 0.975],
    help="The probability of a quantile. Repeatable.",
)
@click.option("--mixture", is_flag=True, help="Use the weighted mixture of all candidates, instead of the winner.")
@reader_options
@execution_options
def predict_samples(matrix: Path | None, **options: Any) -> None:
    """Predict each feature's median, quantiles and mean.

    The samples are those of --samples or --matrix, or else the training samples of RESULT.
    """
    export = TableExport(options)
    inputs = read_cohort_inputs(matrix, options, export.result)
    export.write_table(export.result.predict(**inputs, **options))


@click.command("residuals")
@result_argument
@table_output_options
@click.option(
    "--by", type=click.Choice(["feature", "sample"]), help="Summarise the residuals; by sample, this finds outliers."
)
@_matrix_option
@assay_options
@reader_options
@execution_options
def write_residuals(matrix: Path | None, by: str | None, **options: Any) -> None:
    """Compute z-scores: the winners' quantile residuals.

    The samples are those of --matrix, or else the training samples of RESULT, each as it was held out.
    """
    export = TableExport(options)
    table = export.result.residuals(**read_cohort_inputs(matrix, options, export.result))
    summary_functions = {"feature": pc.residuals_by_feature, "sample": pc.residuals_by_sample}
    export.write_table(table if by is None else summary_functions[by](table))


@click.command("outliers")
@result_argument
@table_output_options
@click.option("--padj", default=0.05, help="The largest adjusted p-value to list.")
@_matrix_option
@assay_options
@reader_options
@execution_options
def list_outliers(matrix: Path | None, padj: float, **options: Any) -> None:
    """List the values that are aberrant in one sample.

    The samples are those of --matrix, or else the training samples of RESULT.
    """
    export = TableExport(options)
    export.write_table(
        export.result.outliers(**read_cohort_inputs(matrix, options, export.result), padj=padj).set_index("feature")
    )


@click.command("pointwise")
@result_argument
@click.argument("feature")
@table_output_options
@execution_options
def write_pointwise_scores(feature: str, **options: Any) -> None:
    """Compute one feature's held-out log-score in each sample."""
    export = TableExport(options)
    export.write_table(export.result.pointwise(feature))


@click.command("normalise")
@result_argument
@table_output_options
@click.option("--remove", metavar="TERM", multiple=True, help="A variable or term whose effect to remove. Repeatable.")
@click.option(
    "--scale",
    type=click.Choice(SCALES),
    default=SCALES[0],
    help="The output scale. On the original scale, counts remain counts.",
)
@_matrix_option
@assay_options
@_feature_option
@reader_options
@execution_options
def normalise_matrix(matrix: Path | None, **options: Any) -> None:
    """Remove size factors and batch effects from the matrix.

    The samples are those of --matrix, or else the training samples of RESULT.

    \b
    Example:
      perseo-cv normalise run --remove batch --out normalised.tsv
    """
    export = TableExport(options)
    inputs = read_cohort_inputs(matrix, options, export.result)
    export.write_table(export.result.normalise(**inputs, **options))


@click.command("parameters")
@result_argument
@table_output_options
@_matrix_option
@assay_options
@_feature_option
@reader_options
@execution_options
def write_parameters(matrix: Path | None, **options: Any) -> None:
    """Compute the winners' fitted parameters in each sample.

    The samples are those of --samples or --matrix, or else the training samples of RESULT.
    """
    export = TableExport(options)
    inputs = read_cohort_inputs(matrix, options, export.result)
    export.write_table(export.result.parameters(**inputs, **options))


@click.command("simulate")
@result_argument
@table_output_options
@click.option("--rng", "--seed", default=0, help="The random seed.")
@click.option("--size-factors", metavar="COLUMN", help="The column of the sample table with the size factors.")
@assay_options
@_feature_option
@reader_options
@execution_options
def simulate_matrix(**options: Any) -> None:
    """Draw a new matrix from the fitted distributions.

    The samples are those of --samples, or else the training samples of RESULT.

    \b
    Example:
      perseo-cv simulate run --samples planned.csv --seed 1 --out simulated.tsv
    """
    export = TableExport(options)
    inputs = read_inputs(None, options)
    del inputs["matrix"]
    export.write_table(export.result.simulate(**inputs, **options))
