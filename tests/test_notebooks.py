"""The notebooks run from top to bottom, and their outputs still match the statements in their prose."""

import re
from pathlib import Path

import pytest

import perseo_cv as pc

pytestmark = pytest.mark.slow

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# Each is appended to its notebook as the last cell, and uses that notebook's variables.
PROSE_ASSERTIONS = {
    "1-first-analysis": """
win_fractions = result.best["family"].value_counts(normalize=True)
assert 0.5 < win_fractions["NBI"] < 1 and win_fractions.get("PO", 0) < 0.01
assert result.best["decisive"].mean() < 0.1
assert all(abs(bar.get_height() - 0.05) < 0.004 for bar in pc.plots.calibration(result).patches)
assert (tests["padj"] < 0.05).mean() < 0.05 and tests.nsmallest(5, "pvalue")["log2FoldChange"].min() > 7.7
""",
    "2-cross-validation-or-aic": """
means = gains.groupby("training samples").mean()
gains_at_12, gains_at_40 = means.loc[12], means.loc[40]
assert max(gains_at_12["AIC"], gains_at_12["BIC"], gains_at_12["log-score"]) < -10
assert abs(gains_at_12["pooled log-score"]) < 10 and list(gains.columns[gains.min() > 0]) == ["mixture"]
assert gains_at_40.drop("mixture").abs().max() < 5 and (means.idxmax(axis=1) == "mixture").all()
assert shares["with the Jacobian"].nunique() == 1
assert shares["without it"]["as given"] == 1 and shares["without it"]["divided by 100"] == 0
""",
    "3-repeated-samples": """
leaky_optimism, grouped_optimism = scores["optimism"]
assert leaky_optimism > abs(grouped_optimism)
assert np.ptp(scores["new mice"]) < np.ptp(scores["cross-validated"]) / 2
""",
    "4-hidden-structure-and-outliers": """
assert "strong structure" in plain.summary() and "follow it" not in plain.summary()
variance_fractions = result.variance().median()
assert variance_fractions["hidden"] > 0.5 and variance_fractions["sex"] < 0.01
assert calls["feature"][0] == gene and without.loc[gene, "padj"] > 0.05
""",
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_outputs_match_prose(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(pc.__file__).parents[1]))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(PROSE_ASSERTIONS[path.stem]))
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("name", PROSE_ASSERTIONS)
def test_committed_notebook_ran_in_order_without_stderr_or_absolute_paths(name):
    notebook = nbformat.read(next(path for path in NOTEBOOKS if path.stem == name), as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        text = output.get("text") or output["data"]["text/plain"]
        assert output.get("name") != "stderr" and not re.search(r"(?<![\w/])/\w+/|[A-Z]:\\", text)
