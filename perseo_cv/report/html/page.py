"""Rendering of a result as HTML: the full report, and the overview that Jupyter displays."""

import base64
import datetime
import os
from importlib import resources
from pathlib import Path
from typing import Any

from perseo_cv.errors import InputError, format_count
from perseo_cv.numerics.atomic_write import write_atomically
from perseo_cv.report.colours import colour
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.formatting import format_percent
from perseo_cv.report.html.embedded import build_embedded_data
from perseo_cv.report.html.figures import render_figures
from perseo_cv.report.html.findings import build_findings, list_test_caveats
from perseo_cv.report.html.methods import build_methods_paragraph, describe_candidate
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.fingerprints import compute_input_fingerprint
from perseo_cv.selection.summary import collect_caveats, collect_notes, describe_rule, tabulate_winners
from perseo_cv.version import __version__


def write_report(contents: ReportContents, output_path: Path) -> None:
    """Write the report atomically to `output_path`, which must have passed `validate_report_path`."""
    study, figures = contents.analysis.study, render_figures(contents)
    figure_bytes = sum(
        len(figure.data_url) for section in figures.values() for group in section.values() for figure in group
    )
    page = _render_template(
        "report.html",
        contents.analysis,
        contents=contents,
        study=study,
        source=study.dataset.source,
        fingerprint=compute_input_fingerprint(study),
        date=datetime.date.today().isoformat(),
        findings=build_findings(contents),
        test_caveats=list(list_test_caveats(contents)),
        figures=figures,
        data=build_embedded_data(contents, figure_bytes),
        scripts=_build_import_map(),
        methods=build_methods_paragraph(contents),
        version=__version__,
    )
    with write_atomically(output_path) as file:
        file.write(page.encode())


def validate_report_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with ~ expanded, if it is valid for a report. Requiring .html prevents overwriting a data file."""
    output_path = Path(path).expanduser()
    if output_path.suffix.lower() not in (".html", ".htm") or output_path.is_dir():
        raise InputError(
            f"The report path must be a file whose name ends in .html, got {output_path}. Choose another path."
        )
    if not output_path.parent.is_dir():
        raise InputError(f"The directory {output_path.parent} does not exist. Create it, or choose another path.")
    return output_path


def render_overview(analysis: Analysis) -> str:
    """Render the summary as HTML, without fitting anything."""
    return _render_template("overview.html", analysis)


def _build_import_map() -> dict[str, str]:
    """Map each JavaScript module's file name to a data URL of its source, so that the modules can import each other."""
    files = resources.files("perseo_cv.report.html").joinpath("scripts").iterdir()
    sources = {file.name: base64.b64encode(file.read_bytes()).decode() for file in files if file.name.endswith(".js")}
    return {name: f"data:text/javascript;charset=utf-8;base64,{sources[name]}" for name in sorted(sources)}


def _render_template(template_name: str, analysis: Analysis, **context: Any) -> str:
    """Render a Jinja template with `context` and the variables that the report and the overview share."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("perseo_cv.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    n_features, n_samples = analysis.study.dataset.values.shape
    return environment.get_template(template_name).render(
        dimensions=f"{format_count(n_features, 'feature')}, {format_count(n_samples, 'sample')}",
        rule=describe_rule(analysis),
        winners=list(tabulate_winners(analysis).itertuples()),
        candidate_descriptions={
            candidate.name: describe_candidate(candidate) for candidate in analysis.plan.candidates
        },
        colour=colour,
        format_count=format_count,
        format_percent=format_percent,
        notes=collect_notes(analysis),
        caveats=collect_caveats(analysis),
        **context,
    )
