"""pyarrow parses a wide table after its head (the first `HEAD_ROWS` rows), with the same results as in the head."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.errors import InputError
from perseo_cv.io.readers import files
from perseo_cv.io.readers.read import read
from perseo_cv.io.readers.sources import read_table
from perseo_cv.io.readers.table import TableOptions

COUNTS = np.random.default_rng(0).integers(1, 900, (400, 40))
LATE_FEATURE_INDEX = 350  # On line 352, after the head.


@pytest.fixture
def matrix_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 5000)

    def write_matrix(replacements=(), cells=COUNTS, sep="\t", encoding="utf-8", line_terminator="\n"):
        """Write `cells`, applying the (old, new) `replacements` to the line of `LATE_FEATURE_INDEX`."""
        rows = [["gene", "note", *(f"s{i}" for i in range(40))]]
        rows += [[f"{i:04}", "text", *map(str, row)] for i, row in enumerate(cells)]
        lines = [sep.join(row) for row in rows]
        for old, new in replacements:
            lines[LATE_FEATURE_INDEX + 1] = lines[LATE_FEATURE_INDEX + 1].replace(old, new, 1)
        (tmp_path / "matrix").write_bytes((line_terminator.join(lines) + line_terminator).encode(encoding))
        return tmp_path / "matrix"

    return write_matrix


def replace_late_cell(cell, cells=COUNTS):
    cells = cells.astype(object)
    cells[LATE_FEATURE_INDEX, 7] = cell
    return cells


@pytest.mark.parametrize(
    "dialect",
    [
        {},
        {"sep": " "},
        {"line_terminator": "\r\n"},
        {"line_terminator": "\r"},
        {"encoding": "utf-16"},
        {"replacements": [("text", "µ")], "encoding": "cp1252"},
        {"replacements": [("0350", "\n0350")]},
        {"replacements": [("0350", "\t" * 41 + "\n0350")]},
        {"replacements": [("0350", "# a comment" + "\t" * 41 + "\n0350")]},
        {"replacements": [("0350", ' "0350"')]},
        {"replacements": [("text", '"' + "a\n" * 3000 + '"')]},
    ],
    ids=range(11),
)
def test_file_dialect_does_not_change_the_values(matrix_writer, dialect):
    dataset = read(matrix_writer(**dialect))
    np.testing.assert_array_equal(dataset.values, COUNTS)
    assert list(dataset.features) == [f"{i:04}" for i in range(400)]


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        ("2.5", {}, 2.5),
        ("2,5", {}, 2.5),
        ("1.200", {"decimal": ","}, 1200),
        ("NA", {}, np.nan),
        (" n/A ", {}, np.nan),
        ("-999", {"missing": ["-999.0"]}, np.nan),
    ],
)
def test_unusual_cell_after_the_head_is_parsed(matrix_writer, cell, options, expected):
    dataset = read(matrix_writer(cells=replace_late_cell(cell)), **options)
    np.testing.assert_array_equal(dataset.values, replace_late_cell(expected).astype(float))


@pytest.mark.parametrize("decimal_mark", ".,")
def test_floats_are_parsed_exactly_by_pyarrow(matrix_writer, decimal_mark):
    values = COUNTS / 7
    path = matrix_writer(cells=np.char.replace(values.astype(str), ".", decimal_mark))
    np.testing.assert_array_equal(read(path).values, values)
    assert read_table(path, TableOptions()).blocks[-1].is_parsed.sum() == 40


def test_errors_after_the_head_report_the_line_number(matrix_writer):
    with pytest.raises(InputError, match=r"'high' on line 352 \(0350\), column 's7'"):
        read(matrix_writer(cells=replace_late_cell("high")))
    with pytest.raises(InputError, match=r"'0x1F' on line 352"):
        read(matrix_writer(cells=replace_late_cell("0x1F")))
    with pytest.raises(InputError, match=r"Line 352 .* 41 fields"):
        read(matrix_writer([("text\t", "")]))
    with pytest.raises(InputError, match=r"'1\.200' may have a decimal mark"):
        read(matrix_writer(cells=replace_late_cell("1.200")))


def test_covariates_are_split_from_columns_parsed_by_pyarrow(tmp_path):
    frame = pd.DataFrame(COUNTS / 8).add_prefix("m").add_prefix("p", axis=0).assign(age=COUNTS[:, 0] / 4, arm="x")
    frame.to_csv(tmp_path / "matrix", sep=";", decimal=",", index_label="SampleID")
    dataset = read(tmp_path / "matrix")
    np.testing.assert_array_equal(dataset.values, COUNTS.T / 8)
    np.testing.assert_array_equal(dataset.samples["age"], frame["age"])
