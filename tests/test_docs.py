"""The manual's Python examples run, page by page, its links resolve, and it names the whole public API."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import perseo_cv as pc

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(extract_examples(page)), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("qualifier", "names"),
    [
        ("pc", pc.__all__),
        # The methods that `Result` inherits from `Analysis` are internal.
        ("result", [name for name, member in vars(pc.Result).items() if inspect.isfunction(member)]),
        ("plots", pc.plots.__all__),
    ],
    ids=["package", "result_methods", "plots"],
)
def test_every_public_name_is_in_the_manual(qualifier, names):
    """A name counts only as code: after `qualifier` and a dot, or in backticks, alone or with its arguments."""
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    documented_names = {*re.findall(rf"\b{qualifier}\.(\w+)", manual), *re.findall(r"`(\w+)[`(]", manual)}
    assert [name for name in names if name not in documented_names and not name.startswith("_")] == []
