"""Cells such as <LOD and <0.05 give the same values and limits in every layout, from files and DataFrames."""

import io

import numpy as np
import pandas as pd
import pytest

from perseo_cv.data.names import DETECTION_LIMIT
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers import files
from perseo_cv.io.readers.read import read

NAN, INF = np.nan, np.inf
CELLS = pd.DataFrame(
    [
        ["<LOD", "<LOQ", "<LOD", "<LOD"],
        ["<0.05", "<LOD", "<0.25", 120.5],
        [310.5, 400.25, NAN, 520.5],
        ["ND", 220.5, "n.d.", "BLQ"],
        ["<0.5", "<0.5", "<0.1", "<0.5"],
    ],
    index=pd.Index(["Ala", "Gly", "Ser", "Val", "Pro"], name="metabolite"),
    columns=["a", "b", "c", "d"],
)
EXPECTED_LIMITS = [INF, 0.25, NAN, INF, 0.5]
SAMPLES = pd.DataFrame({"site": list("xxyy")}, index=CELLS.columns)
COVARIATES = {"diet": ["ND", "ND", "ND", "HFD"], "age": ["<18", "40", "<18", "52"]}
SAMPLES_IN_ROWS = CELLS.T.assign(**COVARIATES).rename_axis(index="Sample ID", columns=None)
LONG_TABLE = CELLS.reset_index().melt("metabolite", var_name="sample", value_name="concentration")


@pytest.fixture
def file_writer(tmp_path):
    def write_file(text, name="matrix.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write_file


def assert_expected_dataset(dataset):
    np.testing.assert_array_equal(dataset.values, CELLS.apply(pd.to_numeric, errors="coerce"))
    np.testing.assert_array_equal(dataset.annotation[DETECTION_LIMIT], EXPECTED_LIMITS)
    assert list(dataset.features) == list(CELLS.index)
    assert [note.split(" were")[0] for note in dataset.notes if "as undetected" in note] == ["14 cells of 4 features"]


def convert_to_decimal_comma(cell):
    return cell.replace("0.", "0,") if isinstance(cell, str) else cell


WRITERS = {
    "csv": lambda table, path: table.to_csv(path),
    "csv2": lambda table, path: path.write_text(table.to_csv(sep=";").replace(".", ",").replace("n,d,", "n.d.")),
    "xlsx": lambda table, path: table.to_excel(path),
    "commas.xlsx": lambda table, path: table.map(convert_to_decimal_comma).to_excel(path),
    "parquet": lambda table, path: table.astype("string").to_parquet(path),
}


@pytest.mark.parametrize("file_format", WRITERS)
@pytest.mark.parametrize(
    "table", [CELLS, SAMPLES_IN_ROWS, LONG_TABLE.set_index("metabolite")], ids=["wide", "in rows", "long"]
)
def test_undetected_cells_are_parsed_in_every_layout_and_file_format(tmp_path, table, file_format):
    WRITERS[file_format](table, tmp_path / f"matrix.{file_format}")
    dataset = read(tmp_path / f"matrix.{file_format}")
    assert_expected_dataset(dataset)
    assert dataset.samples.to_dict("list") == (COVARIATES if table is SAMPLES_IN_ROWS else {})


@pytest.mark.parametrize("has_header", [True, False])
def test_undetected_cells_are_parsed_in_per_sample_files(file_writer, has_header):
    texts = {
        name: CELLS[name].iloc[:: -1 if name == "c" else 1].to_csv(header=has_header, na_rep="NA")
        for name in CELLS.columns
    }
    assert_expected_dataset(read([file_writer(text, f"{name}.csv") for name, text in texts.items()]))


FRAMES = {
    "wide": CELLS,
    "ids in a column": CELLS.reset_index(),
    "commas": CELLS.map(convert_to_decimal_comma),
    "strings": CELLS.astype("string"),
    "written <NA>": CELLS.fillna("<NA>"),
    "categories": CELLS.astype("category"),
    "transposed": CELLS.T,
    "transposed with annotation": CELLS.assign(pathway="amino acids").T,
    "in rows": SAMPLES_IN_ROWS,
    "in rows, from a file": pd.read_csv(io.StringIO(SAMPLES_IN_ROWS.to_csv()), index_col=0),
}


@pytest.mark.parametrize("name", FRAMES)
def test_undetected_cells_are_parsed_in_data_frames_without_mutation(name):
    frame = FRAMES[name].copy()
    dataset = as_dataset(frame, SAMPLES)
    assert_expected_dataset(dataset)
    assert_expected_dataset(as_dataset(dataset))
    assert dataset.samples.drop(columns="site").to_dict("list") == (COVARIATES if name.startswith("in rows") else {})
    pd.testing.assert_frame_equal(frame, FRAMES[name])


UNDETECTED_LABELS = "<LOD|< lod|<LLOQ|<LOQ|<DL|<MDL|BLOD|blq|BDL|ND|N.D.|Not Detected|undetected|below LOD"
LIMIT_BY_SPELLING = dict.fromkeys(UNDETECTED_LABELS.split("|"), INF) | {
    "< 0.05": 0.05,
    "<=5e-2": 0.05,
    "≤0.05": 0.05,
    "<-1.2": -1.2,
}


@pytest.mark.parametrize(("cell", "expected_limit"), LIMIT_BY_SPELLING.items())
def test_each_undetected_spelling_gives_its_detection_limit(file_writer, cell, expected_limit):
    path = file_writer(f"id,a,b\nm1,200,{cell}\nm2,300,400\n")
    for dataset in (read(path), as_dataset(pd.read_csv(path, index_col=0))):
        np.testing.assert_array_equal(dataset.annotation[DETECTION_LIMIT], [expected_limit, NAN])
        assert dataset.kind == as_dataset(dataset).kind == ("real" if expected_limit < 0 else "positive")


@pytest.mark.parametrize(("cell", "missing"), [("<NA>", []), ("<LOD", ["<lod"]), ("<5", ["<5"])])
def test_missing_value_markers_give_no_detection_limit(file_writer, cell, missing):
    dataset = read(file_writer(f"id,a,b\nm1,200,{cell}\nm2,300,400\n"), missing=missing)
    assert np.isnan(dataset.values[0, 1])
    assert (list(dataset.annotation), dataset.kind) == ([], "count")


@pytest.mark.parametrize("cell", [">ULOQ", ">100", "<low", "<"])
@pytest.mark.parametrize("other_cell", ["<LOD", "2.5"])
def test_unrecognised_censoring_markers_are_rejected(file_writer, cell, other_cell):
    path = file_writer(f"id,a,b\nm1,1.5,{cell}\nm2,3.5,{other_cell}\nm3,4.5,<LOD\n")
    with pytest.raises(InputError, match=f"'{cell}' on line 2"):
        read(path)
    with pytest.raises(InputError, match=f"'{cell}' at m1"):
        as_dataset(pd.read_csv(path, index_col=0))


def test_detection_limits_follow_the_decimal_mark(file_writer):
    assert read(file_writer("id\ta\tb\nm1\t1,234\t<0,05\n")).values[0, 0] == 1.234
    path = file_writer("id\ta\tb\nm1\t2000\t<1,250\n")
    with pytest.raises(InputError, match="decimal="):
        read(path)
    assert [read(path, decimal=decimal_mark).annotation[DETECTION_LIMIT].item() for decimal_mark in ".,"] == [
        1250,
        1.25,
    ]
    with pytest.raises(InputError, match="'<1,250' at m1"):
        as_dataset(pd.read_csv(path, sep="\t", index_col=0))


def test_undetected_cells_make_integers_positive_unless_kind_is_count(file_writer):
    path = file_writer("Name\tEffectiveLength\tTPM\tNumReads\nt1\t9\t1\t200\nt2\t9\t1\t<5\nt3\t9\t1\t400\n")
    assert read(path).kind == "positive"
    assert as_dataset(read(path, kind="count")).kind == "count"


def test_absent_pairs_in_a_long_table_with_undetected_cells_are_missing(file_writer):
    dataset = read(file_writer("gene,sample,value\ng1,a,200\ng1,b,<5\ng2,a,300\ng2,b,400\ng3,a,500\n"))
    np.testing.assert_array_equal(dataset.values, [[200, NAN], [300, 400], [500, NAN]])
    np.testing.assert_array_equal(dataset.annotation[DETECTION_LIMIT], [5, NAN, NAN])


@pytest.mark.parametrize("cell", ["<2", "100"])
def test_user_detection_limit_column_is_renamed(file_writer, cell):
    path = file_writer(f"id,detection_limit,a,b\nm1,7,200,{cell}\nm2,8,300,400\n")
    for dataset in (read(path), as_dataset(pd.read_csv(path, index_col=0))):
        assert list(dataset.annotation["own_detection_limit"]) == [7, 8]
        assert list(dataset.annotation.get(DETECTION_LIMIT, pd.Series()).dropna()) == ([2] if cell == "<2" else [])
        assert any("renamed" in note for note in dataset.notes)


def test_label_row_may_have_the_level_nd(file_writer):
    dataset = read(file_writer("id,a,b,c\nDiet,ND,ND,HFD\nm1,<1,<1,<2\nm2,300,400,500\n"))
    assert list(dataset.samples["Diet"]) == ["ND", "ND", "HFD"]
    np.testing.assert_array_equal(dataset.annotation[DETECTION_LIMIT], [2, NAN])


@pytest.mark.parametrize(
    ("name", "cells"),
    [("chow", ["ND"] * 6), ("age_at_onset", ["<18", *"45678"]), ("stage", ["ND", *"12312"])],
)
def test_ambiguous_column_is_rejected_unless_declared_as_a_covariate(file_writer, name, cells):
    table = pd.DataFrame(
        {name: cells, "Ala": np.arange(6) + 200.5, "Gly": 300.5}, pd.Index(list("abcdef"), name="Patient")
    )
    path = file_writer(table.to_csv())
    with pytest.raises(InputError, match=f"{name}.*annotation="):
        read(path, samples_in_rows=True)
    with pytest.raises(InputError, match=f"{name}.*samples="):
        as_dataset(table, table[[]])
    for dataset in (read(path, samples_in_rows=True, annotation=[name]), as_dataset(table, table[[name]])):
        assert (list(dataset.samples[name]), list(dataset.annotation)) == (cells, [])


@pytest.mark.parametrize("text", ["id,m1,m2,m3\na,200.5,ND,1.5\nb,300.5,ND,2.5\n", "id,m1,m2\na,200.5,ND\nb,ND,ND\n"])
def test_feature_may_be_undetected_in_every_sample(file_writer, text):
    assert read(file_writer(text), samples_in_rows=True).annotation.loc["m2", DETECTION_LIMIT] == INF


def test_undetected_cells_after_the_head_of_a_large_file_are_parsed(file_writer, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 10_000)
    table = pd.DataFrame(np.arange(600.0)[:, None] + np.arange(40) + 100.5, dtype=object)
    table.iloc[450, 30], table.iloc[599, 0] = "<0.5", "<LOD"
    dataset = read(file_writer(table.add_prefix("s").add_prefix("m", axis=0).to_csv()))
    assert dataset.annotation[DETECTION_LIMIT].dropna().to_dict() == {"m450": 0.5, "m599": INF}
    assert np.argwhere(np.isnan(dataset.values)).tolist() == [[450, 30], [599, 0]]
