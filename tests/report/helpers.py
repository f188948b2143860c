"""Ids and helper functions shared by the tests of plots and reports."""

import base64
import gzip
import json
from unittest import mock

import numpy as np
from bs4 import BeautifulSoup
from matplotlib.figure import Figure

from perseo_cv.report.html import figures

# Text that HTML, Jinja, JavaScript or Matplotlib's mathtext would interpret unless it is escaped.
MARKUP_FEATURE_IDS = ["</script><b>x", r"$\frac{$", "<!--<script>", "{{ 7 * 7 }} &amp; é", "__proto__"]
MARKUP_SAMPLE_ID = r"<i>$\bad$"
MARKUP_LEVELS = ["<u>$a^", "b_$"]
SPREADSHEET_FORMULAS = ['=HYPERLINK("x")', "+1", "-2,3", "@SUM(A1)"]
LONG_TAXON_IDS = [
    f"k__Bacteria;p__Firmicutes;c__Clostridia;f__{name};g__unclassified;s__unclassified" for name in ("Ab", "Cd")
]


def stub_static_plots():
    """Return a context that replaces each static plot by its function's name. Plots take most of a report's time."""
    return mock.patch.object(
        figures, "_render_figure", lambda plot, *_, caption: figures.RenderedFigure("data:,", plot.__name__, caption)
    )


def create_axes():
    return Figure().add_subplot()


def parse_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def get_findings(page):
    return {term.text: term.find_next("dd").text for term in page.select(".findings dt")}


def decode_block(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def get_embedded_data(page):
    return json.loads(page.select_one("#data").string)


def get_feature_columns(page):
    """Return each column of the feature table as a list, keyed by its name in the download."""
    encoded_columns = decode_block(get_embedded_data(page)["main"])["columns"]
    return {
        column["key"]: column.get("values") or [[*column["texts"], None][code] for code in column["codes"]]
        for column in encoded_columns
    }


def get_summaries(page, name):
    """Return the field `name` of the embedded group summaries, as an array with features on the first axis."""
    blocks = map(decode_block, get_embedded_data(page)["summaries"]["blocks"])
    return np.array([feature_summary for block in blocks for feature_summary in block[name]], float)
