import csv

import anndata
import numpy as np
import openpyxl
import pandas as pd
import pytest

import perseo_cv as pc
from tests.helpers import simulate_counts

SPREADSHEET_FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =A1", "\t=A1", '=HYPERLINK("x","y")']
PLAIN_STRINGS = ["007", "NA", "a-b", "a\t=1", "a\n=1", "a,=1", '"=1"', "é"]
TABLE = pd.DataFrame(
    {"=margin": -1.5, "n": -2, "text": SPREADSHEET_FORMULAS + PLAIN_STRINGS},
    pd.Index(SPREADSHEET_FORMULAS + PLAIN_STRINGS, name="feature"),
)
SELECTION_DEFAULTS = {"families": ["NBI", "PO"]}


def read_delimited_rows(path, separator="\t"):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize(("extension", "separator"), [("tsv", "\t"), ("csv", ",")])
def test_write_table_escapes_formulas_but_not_numbers_in_delimited_files(extension, separator, tmp_path):
    pc.write_table(TABLE, tmp_path / f"out.{extension}")
    header, *rows = read_delimited_rows(tmp_path / f"out.{extension}", separator)
    assert header == ["feature", "'=margin", "n", "text"]
    assert rows == [
        [text, "-1.5", "-2", text] for text in ["'" + formula for formula in SPREADSHEET_FORMULAS] + PLAIN_STRINGS
    ]


def test_write_table_stores_formulas_as_exact_strings_in_xlsx(tmp_path):
    pc.write_table(TABLE.assign(crps=[np.inf, np.nan, 1.0] * 5, decisive=True), tmp_path / "out.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert {cell.data_type for cell in header} == {"s"}
    assert [row[0].value for row in rows] == SPREADSHEET_FORMULAS + PLAIN_STRINGS
    assert {tuple(cell.data_type for cell in row[:4]) for row in rows} == {("s", "n", "n", "s")}
    assert [[cell.value for cell in row[4:]] for row in rows[:3]] == [["inf", True], [None, True], [1, True]]
    with pytest.raises(pc.InputError, match="control characters"):
        pc.write_table(TABLE.assign(text="a\x01"), tmp_path / "other.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["out.xlsx"]


def test_saved_result_escapes_formulas_in_tsv_and_keeps_exact_ids_in_parquet(select_families, tmp_path):
    result = select_families(simulate_counts(15)[0].set_axis(SPREADSHEET_FORMULAS + PLAIN_STRINGS), out=tmp_path)
    for name in ("best.tsv", "scores.tsv"):
        assert {row[0] for row in read_delimited_rows(tmp_path / name)[1:]} == {
            "'" + text for text in SPREADSHEET_FORMULAS
        } | set(PLAIN_STRINGS)
    assert (
        list(pc.load(tmp_path).best.index)
        == list(pd.read_parquet(tmp_path / "best.parquet").feature)
        == SPREADSHEET_FORMULAS + PLAIN_STRINGS
    )
    best = pd.read_csv(tmp_path / "best.tsv", sep="\t")
    assert list(best["margin"]) == list(result.best["margin"])
    assert best["decisive"].dtype == bool


def test_write_table_requires_overwrite_and_a_known_extension(tmp_path):
    path = tmp_path / "out.parquet"
    path.write_text("user content")
    with pytest.raises(pc.InputError, match="exists"):
        pc.write_table(TABLE, path)
    pc.write_table(TABLE, path, overwrite=True)
    pd.testing.assert_frame_equal(pd.read_parquet(path), TABLE)
    with pytest.raises(pc.InputError, match=r"Did you mean '\.xlsx'"):
        pc.write_table(TABLE, tmp_path / "out.xls")


def test_annotate_joins_results_to_anndata_by_feature_id(select_families, tmp_path):
    matrix = simulate_counts(12)[0]
    matrix.loc["g4"] = 0
    result = select_families(anndata.AnnData(matrix.T))
    other_adata = anndata.AnnData(np.zeros((2, 3)), var=pd.DataFrame({"family": list("xyz")}, ["g7", "unknown", "g4"]))
    result.annotate(other_adata)
    other_adata.write_h5ad(tmp_path / "out.h5ad")
    var = anndata.read_h5ad(tmp_path / "out.h5ad").var
    assert list(var["family"]) == list("xyz")
    assert list(var.loc["g7"].iloc[1:]) == list(result.best.loc["g7"])
    assert var.loc["unknown"].iloc[1:].isna().all()
    assert var.loc["g4", "perseo_status"] == "skipped: all values are zero"
    result.annotate(other_adata, result.reselect("bic").best[["margin"]], prefix="bic_")
    assert other_adata.var.loc["g7", "bic_margin"] == result.reselect("bic").best.loc["g7", "margin"]
    with pytest.raises(pc.InputError, match="none of the table's features"):
        result.annotate(other_adata[:, ["unknown"]])


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_annotate_accepts_duplicate_ids_only_in_the_original_order(select_families):
    adata = anndata.AnnData(simulate_counts(12)[0].rename(index={"g1": "g0"}).T)
    result = select_families(adata)
    result.annotate(adata)
    assert list(adata.var["perseo_margin"]) == list(result.best["margin"])
    for other_adata in (adata[:, ::-1], adata[:, 1:]):
        with pytest.raises(pc.InputError, match=r"repeated.*g0"):
            result.annotate(other_adata.copy())
