"""The commands that select families (`select`, `demo`, `reselect`) or prepare for it (`pseudobulk`, `families`)."""

from collections.abc import Container
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

import perseo_cv as pc
from perseo_cv.cli.inputs import assay_options, matrix_argument, read_inputs, reader_options, samples_option
from perseo_cv.cli.options import (
    DIRECTORY_PATH,
    FILE_PATH,
    execution_options,
    import_option,
    result_argument,
    split_comma_separated,
)
from perseo_cv.data import KIND_NAMES
from perseo_cv.errors import InputError, build_choice_error
from perseo_cv.fitting import PRIOR_CHOICES
from perseo_cv.selection import CRITERIA

_DESIGN_OPTION_NAMES = ("design", "sigma_design", "nu_design", "tau_design")
_DEMO_DESIGN = "~ sex"
_POOLING_HELP = "Use the candidates' mixture weights over all features as a prior for each choice."

_overwrite_option = click.option("--overwrite", is_flag=True, help="Replace a finished result in the directory.")


@click.command("select")
@matrix_argument
@click.option(
    "--out", "-o", type=DIRECTORY_PATH, required=True, help="The directory for best.tsv, scores.tsv and the result."
)
@_overwrite_option
@assay_options
@click.option(
    "--design",
    "-d",
    metavar="FORMULA",
    default="~ 1",
    help="The design of the location: a formula, or the file of a design matrix.",
)
@click.option("--sigma-design", metavar="FORMULA", default="~ 1", help="The design of the scale or dispersion.")
@click.option("--nu-design", metavar="FORMULA", default="~ 1", help="The design of the third parameter.")
@click.option("--tau-design", metavar="FORMULA", default="~ 1", help="The design of the fourth parameter.")
@click.option(
    "--kind",
    type=click.Choice(["auto", *KIND_NAMES, "ct"]),
    default="auto",
    help="The kind of the values. 'ct' negates the Ct values of qPCR.",
)
@click.option(
    "--families",
    metavar="NAMES",
    multiple=True,
    help="Candidates such as NBI,PIG,logTF, or 'all'.  [default: those of the kind]",
)
@click.option(
    "--criterion",
    type=click.Choice(CRITERIA),
    default="log_score",
    help="The selection criterion. 'auto' is BIC, with cross-validation for near ties.",
)
@click.option(
    "--cv",
    metavar="SCHEME",
    default="5",
    help="K folds; 5x3 (repeated); loo; logo (leave a group out); lpo:2; mc:50:0.2 (Monte Carlo); a column or a "
    "file of fold labels; or 'none'.",
)
@click.option(
    "--groups",
    metavar="COLUMN",
    help="A column, such as the donor, whose groups are never split; or 'none', to let the folds split them.  "
    "[default: those of the outermost random intercept]",
)
@click.option(
    "--detection",
    metavar="RULE",
    default="auto",
    help="How to treat missing values: 'auto' learns a detection curve, and 'none' omits them. A number, an "
    "annotation column, or a file with a row for each feature gives known detection limits.",
)
@click.option("--hidden", metavar="NUMBER", default="0", help="Hidden factors to learn: a number, or 'auto'.")
@click.option("--bounds", type=float, nargs=2, metavar="LOW HIGH", help="The known range, for minmax and shift.")
@click.option("--crps", is_flag=True, help="Also compute the held-out CRPS.")
@click.option(
    "--priors", type=click.Choice(PRIOR_CHOICES), default="learned", help="Learned across features, or fixed."
)
@click.option(
    "--shrinkage", default=1.0, help="Scales the precision of the priors; 0 is unpenalised maximum likelihood."
)
@click.option("--pooling/--no-pooling", default=True, help=_POOLING_HELP)
@click.option("--gaic-k", default=3.0, help="GAIC's penalty per parameter.")
@click.option(
    "--screen", type=float, metavar="FRACTION", help="Fit all candidates to only this fraction of the features."
)
@click.option(
    "--screen-setting",
    metavar="NAME=VALUE",
    multiple=True,
    help="An additional screening setting, such as effort=0.3 or model=FILE. Repeatable.",
)
@click.option("--rng", "--seed", default=0, help="The random seed for the folds, the priors and screening.")
@reader_options
@click.option("--chunk-size", type=int, help="Features per task. Results do not depend on it.")
@execution_options
def select_families(matrix: tuple[Path, ...], **options: Any) -> None:
    """Choose a family for every feature of a matrix.

    MATRIX is delimited text, a workbook, Parquet, h5ad or a 10x directory, as written by the upstream tool; or
    single-sample files, or their directory. If the run is interrupted, the same command resumes it.

    \b
    Example:
      perseo-cv select counts.tsv --samples samples.csv --design "~ condition" --out run
    """
    from perseo_cv.io.store.directory import prepare_output_directory

    if options["out"].exists():  # Fail before reading the matrix, which may be slow.
        prepare_output_directory(options["out"], options["overwrite"])
    options["screen"] = _parse_screen_options(options["screen"], options.pop("screen_setting"))
    inputs = read_inputs(matrix, options, options["kind"])
    for name in _DESIGN_OPTION_NAMES:
        if _is_file(options[name]):
            options[name] = pc.read_samples(options[name])
    family_names = split_comma_separated(options["families"])
    options["families"] = "all" if family_names == ["all"] else family_names if options["families"] else None
    options["cv"] = _parse_cv_option(options["cv"], inputs["matrix"].samples.columns)
    if options["groups"] == "none" and "none" not in inputs["matrix"].samples.columns:
        options["groups"] = False
    options["detection"] = _parse_detection_option(options["detection"], inputs["matrix"].annotation.columns)
    options["hidden"] = int(options["hidden"]) if options["hidden"].isdecimal() else options["hidden"]
    _run_selection(**inputs, **options)


@click.command("demo")
@click.option("--out", "-o", type=DIRECTORY_PATH, default="perseo-demo", help="The directory for the result.")
@_overwrite_option
@execution_options
def run_demo(out: Path, overwrite: bool, **options: Any) -> None:
    """Analyse the example data, and write a report.

    The example has RNA-seq counts of 2,000 genes in 85 cell lines, and the design is ~ sex.
    """
    dataset = pc.example("geuvadis")
    result = _run_selection(
        matrix=dataset, design=_DEMO_DESIGN, out=out, overwrite=overwrite or _has_demo_result(out, dataset), **options
    )
    report_path = result.report(out / "report.html", tests=result.test(["sex", "Male", "Female"]))
    click.echo(f"Wrote the report to {report_path}")


@click.command("reselect")
@result_argument
@click.option("--out", "-o", type=DIRECTORY_PATH, required=True, help="The directory for the new result.")
@_overwrite_option
@click.option("--criterion", type=click.Choice(CRITERIA), help="The selection criterion.")
@click.option("--pooling/--no-pooling", default=None, help=_POOLING_HELP)
@click.option("--gaic-k", type=float, help="GAIC's penalty per parameter.")
@import_option
def reselect_families(result: Path, out: Path, overwrite: bool, **rule_options: Any) -> None:
    """Choose again by another rule, without refitting.

    Options that are omitted keep their values from RESULT.
    """
    new_result = pc.load(result).reselect(**rule_options)
    new_result.save(out, overwrite=overwrite)
    click.echo(f"{new_result.summary()}\n\nWrote best.tsv, scores.tsv and the saved result to {out}")


@click.command("pseudobulk")
@matrix_argument
@samples_option
@click.option(
    "--by",
    metavar="COLUMNS",
    multiple=True,
    required=True,
    help="Sum the cells that have equal values in these columns.",
)
@click.option("--out", "-o", type=FILE_PATH, required=True, help="The table of sums: .tsv, .csv, .xlsx or .parquet.")
@click.option("--out-samples", type=FILE_PATH, required=True, help="The sample table of the sums.")
@click.option("--overwrite", is_flag=True, help="Replace the files if they exist.")
@click.option("--kind", type=click.Choice(["auto", "count"]), default="auto", help="count skips the check of the kind.")
@reader_options
def aggregate_cells(
    matrix: tuple[Path, ...],
    by: tuple[str, ...],
    out: Path,
    out_samples: Path,
    overwrite: bool,
    kind: str,
    **options: Any,
) -> None:
    """Sum the counts of cells, for `select` to analyse as samples.

    \b
    Example:
      perseo-cv pseudobulk cells.h5ad --by donor,cell_type --out sums.tsv --out-samples samples.tsv
    """
    from perseo_cv.io.store.output import validate_table_path

    if validate_table_path(out, overwrite).resolve() == validate_table_path(out_samples, overwrite).resolve():
        raise click.UsageError("--out and --out-samples name the same file.")
    cells = read_inputs(matrix, options | {"trials": None, "offset": None}, kind)["matrix"]
    sums = pc.pseudobulk(cells, by=split_comma_separated(by))
    pc.write_table(sums.matrix.rename_axis("feature"), out, overwrite=overwrite)
    pc.write_table(sums.samples.rename_axis("sample"), out_samples, overwrite=overwrite)
    click.echo("\n".join([*sums.notes, f"Wrote {out} and {out_samples}"]))


@click.command("families")
@import_option
def list_families() -> None:
    """List the families, and each kind's default candidates."""
    from perseo_cv.data.kinds import KINDS
    from perseo_cv.families import registry
    from perseo_cv.fitting.candidate import SUPPORT_BY_PREFIX

    rows = [("code", "support", "name", "parameters (links)")]
    for code, family in registry.get_families().items():
        parameters = ", ".join(f"{parameter.name} ({parameter.link.name})" for parameter in family.parameters)
        rows.append((code, family.support, family.title, parameters))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
    click.echo("\nA prefix transforms the values first, as in logTF:")
    for prefix, support in SUPPORT_BY_PREFIX.items():
        click.echo(f"  {prefix:<9} before a family with {support} support")
    click.echo("The suffixes +0, +1 and +01 add point masses for exact zeros and ones.\n\nDefault candidates:")
    for name, kind in KINDS.items():
        click.echo(f"  {name:<9} {', '.join(kind.default_candidates)}")


def _run_selection(out: Path, **arguments: Any) -> pc.Result:
    try:
        result = pc.select_families(out=out, **arguments)
    except (KeyboardInterrupt, OSError) as error:
        error.add_note(f"Finished chunks are kept in {out}: the same command resumes the run.")
        raise
    click.echo(f"{result.summary()}\n\nWrote best.tsv, scores.tsv and the saved result to {out}")
    return result


def _has_demo_result(directory: Path, dataset: pc.Dataset) -> bool:
    """Return whether `directory` contains an earlier demo, the only result that is replaced without --overwrite."""
    from perseo_cv.data.chunks import Assay
    from perseo_cv.io.store.directory import read_manifest
    from perseo_cv.selection.fingerprints import compute_input_fingerprint

    try:
        manifest = read_manifest(directory)
        saved_inputs = manifest["input"]["fingerprint"], manifest["designs"]["mu"]["formula"]
    except InputError, KeyError:
        return False
    return saved_inputs == (compute_input_fingerprint(Assay(dataset, None, None)), _DEMO_DESIGN)


def _is_file(text: str) -> bool:
    """Return whether an option's value names a file. A formula, or text too long for a file name, is not looked up."""
    return not text.lstrip().startswith("~") and len(text) < 255 and Path(text).is_file()


def _parse_cv_option(cv: str, covariate_names: Container[str]) -> Any:
    if cv in covariate_names:
        return cv
    if cv.casefold() == "none":
        return None
    if cv.isdecimal() or not _is_file(cv):
        return cv
    fold_labels = pc.read_samples(cv)
    if fold_labels.shape[1] != 1:
        raise click.UsageError(f"{cv} must have two columns, the sample ids and their fold labels.")
    return fold_labels.iloc[:, 0]


def _parse_detection_option(text: str, annotation_names: Container[str]) -> Any:
    if text == "auto" or text in annotation_names:
        return text
    if _is_file(text):
        return pc.read_samples(text)
    try:
        return None if text.casefold() == "none" else float(text)
    except ValueError:
        return text


def _parse_screen_options(fraction: float | None, assignments: tuple[str, ...]) -> pc.Screen | None:
    """Build a Screen from --screen and the NAME=VALUE `assignments`. Each value gets the type of its default."""
    if fraction is None:
        if assignments:
            raise click.UsageError("--screen-setting needs --screen, as in --screen 0.1.")
        return None
    defaults = {field.name: field.default for field in fields(pc.Screen) if field.name != "share"}
    settings: dict[str, Any] = {}
    for name, _, text in (assignment.partition("=") for assignment in assignments):
        if name not in defaults:
            raise build_choice_error("setting of screening", name, defaults)
        convert = pc.ScreeningModel.load if name == "model" else click.types.convert_type(None, defaults[name])
        settings[name] = convert(text)
    return pc.Screen(fraction, **settings)
