"""The data embedded in the page for its scripts. scripts/data.js decodes it."""

from typing import Any

from perseo_cv.report.colours import colour
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.html.embedded import details, feature_table, samples
from perseo_cv.report.html.embedded.encoding import compress_json
from perseo_cv.report.input_checks import DEFAULT_ALPHA, get_effect_label
from perseo_cv.report.measures import QUANTILE_PROBABILITIES
from perseo_cv.status import Status

TARGET_PAGE_BYTES = 13_500_000  # Per-sample values are added until the page has about this size.
MIN_VALUE_BYTES = 500_000  # Their minimum budget, even if the page is already larger.


def build_embedded_data(contents: ReportContents, figure_bytes: int) -> dict[str, Any]:
    """Return the compressed data for a page whose static figures take `figure_bytes`.

    `main` is decompressed when the page loads. A block of `summaries` or `values` is decompressed when one of its
    features is opened.
    """
    main, summaries = compress_json(_build_main_data(contents)), details.build_summary_blocks(contents)
    remaining_bytes = TARGET_PAGE_BYTES - figure_bytes - len(main) - sum(map(len, summaries["blocks"]))
    byte_budget = max(remaining_bytes, MIN_VALUE_BYTES)
    values = details.build_value_blocks(contents, byte_budget) if contents.include_values else None
    return {"main": main, "summaries": summaries, "values": values}


def _build_main_data(contents: ReportContents) -> dict[str, Any]:
    analysis = contents.analysis
    return {
        "columns": feature_table.build_columns(contents),
        "labels": feature_table.build_feature_labels(analysis),
        "contrasts": [
            {
                "name": contrast.name,
                "effectName": get_effect_label(contrast.table) if contrast.has_effect else None,
                "pName": contrast.padj_label,
                "heatMap": samples.build_heat_map(contents, contrast),
            }
            for contrast in contents.displayed_contrasts
        ],
        "significant": DEFAULT_ALPHA,
        "samples": samples.build_sample_table(contents) if contents.include_values else None,
        "groupings": [
            {
                "name": grouping.name,
                "labels": grouping.labels,
                "codes": grouping.codes.tolist() if contents.include_values else None,
            }
            for grouping in contents.groupings
        ],
        "probabilities": QUANTILE_PROBABILITIES,
        "valueAxis": details.describe_value_axis(analysis),
        "candidates": [{"name": name, "colour": colour(name)} for name in analysis.candidates],
        "statuses": [status.text for status in Status],
        "gaicK": float(analysis.rule.gaic_k) if analysis.rule.criterion == "gaic" else None,
    }
