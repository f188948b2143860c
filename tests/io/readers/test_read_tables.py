"""Each file dialect gives the same dataset as the clean CSV, and each malformed file an error that names the cause."""

import bz2
import gzip
import sys
import unicodedata
from compression import zstd

import numpy as np
import openpyxl
import pandas as pd
import pytest

from perseo_cv.errors import InputError, InputWarning
from perseo_cv.io.readers import files, table_builder
from perseo_cv.io.readers.read import read

CLEAN_CSV = "gene,s1,s2,sé 3\nNA,1200,2.5,3\n007,4,NA,6\nµ-1,7,8.25,0\n"
EXPECTED = pd.DataFrame(
    [[1200, 2.5, 3], [4, np.nan, 6], [7, 8.25, 0]], index=["NA", "007", "µ-1"], columns=["s1", "s2", "sé 3"]
)
CLEAN_TSV = CLEAN_CSV.replace(",", "\t")
EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")

EQUIVALENT_CONTENTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_TSV,
    "pipes": CLEAN_CSV.replace(",", "|"),
    "decimal commas": EUROPEAN_CSV,
    "decimal commas and tabs": EUROPEAN_CSV.replace(";", "\t"),
    "zstd": zstd.compress(CLEAN_CSV.encode()),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    **{
        f"bzip2 -{compression_level}": bz2.compress(CLEAN_CSV.encode(), compression_level)
        for compression_level in (1, 8, 9)
    },
    "output of Unix join": 'gene\ts1 s2 "sé 3"\nNA 1200 2.5 3\n007 4 NA 6\nµ-1 7 8.25 0\n',
    "BOM": CLEAN_CSV.encode("utf-8-sig"),
    "UTF-16": CLEAN_TSV.encode("utf-16"),
    "Windows": CLEAN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "CR line endings": CLEAN_CSV.replace("\n", "\r"),
    "Unicode NFD": unicodedata.normalize("NFD", CLEAN_CSV),
    "no-break space": CLEAN_CSV.replace(" ", "\u00a0"),
    "title": "Counts of May,,,\n,,,\n" + CLEAN_CSV,
    "title with commas": "Counts, liver, May, final\n\n" + CLEAN_CSV,
    "comment": "# made by hand\n" + CLEAN_CSV,
    "groups above": ",control,,treated\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n"),
    "empty columns after": CLEAN_CSV.replace("\n", ",,\n"),
    "empty column before": "".join(f",{line}\n" for line in CLEAN_CSV.splitlines()),
    "separator after the data only": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces around separators": CLEAN_CSV.replace(",", " , "),
    "short header": CLEAN_CSV.removeprefix("gene,"),
    "write.table": '"s1" "s2" "sé 3"\n"NA" 1200 2.5 3\n"007" 4 NA 6\n"µ-1" 7 8.25 0\n',
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN_CSV.splitlines())),
    "total": CLEAN_CSV + "Total,1211,10.75,9\n",
    "thousands commas": CLEAN_CSV.replace("1200", '"1,200"'),
    "thousands points": EUROPEAN_CSV.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN_CSV.replace("1200", "1\u202f200"),
    **{
        f"missing as {marker!r}": CLEAN_CSV.replace(",NA,", f",{marker},")
        for marker in ("", "n/a", "#N/A", "NaN", "-", "null")
    },
}

ERROR_BY_CONTENT = {
    "": "is empty",
    "gene,a,b\n": "no rows of data",
    "gene\ng1\ng2\n": "single column",
    CLEAN_CSV.replace("8.25", "high"): r"'high' on line 4 \(µ-1\), column 's2'",
    CLEAN_CSV.replace("8.25", "8_25"): "'8_25' on line 4",
    CLEAN_CSV.replace("8.25", "Inf"): "infinite",
    "gene,a,b\ng1,1,Filtered\ng2,2,Filtered\ng3,3,4\n": "'Filtered' on line 2",
    CLEAN_CSV.removesuffix(",0\n"): "Line 4 .* 3 fields where the header has 4",
    CLEAN_CSV.replace(",6", ",6,7"): "Line 3 .* 5 fields",
    CLEAN_CSV.replace("s2", "s1"): "more than once: s1",
    CLEAN_CSV.replace("s2", ""): "Column 3 .* no name",
    CLEAN_CSV.replace("007", ""): "no id on line 3",
    'gene,a,b\n"g1,1,2\n"g2,3,4\ng3,5,6\n': "Line 2 .* opens a quote",
    "g1,1,2\ng2,3,4\n": "looks like data",
    "Acetic acid,1,2\nurea,3,4\n": "looks like data",
    "a,b\n1,2\nNA,4\n5,6\n": "may be ids or measurements",
    "Status,m1,m2\ncase,1,2\ncase,3,4\n": "labels and not ids",
    "a,b\n1,2\n3,4\n": "may be ids or measurements",
    "gene\ta\tb\ng1\t1,234\t5\n": "'1,234' may have a decimal mark",
    "gene\ta\tb\ng1\t1.200\t5\n": "'1.200' may have a decimal mark",
    "gene\ta\tb\ng1\t1.5\t2.5\ng2\t1,5\t2\n": "'1,5' on line 3",
    gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12]: "corrupt or truncated",
    b"\x00\x01\x02\x03": "not text",
}


@pytest.fixture
def file_writer(tmp_path):
    def write_file(content):
        path = tmp_path / "matrix.dat"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


def assert_expected_dataset(dataset):
    np.testing.assert_array_equal(dataset.values, EXPECTED.to_numpy())
    assert list(dataset.features) == list(EXPECTED.index)
    assert list(dataset.sample_ids) == list(EXPECTED.columns)


@pytest.mark.parametrize("name", EQUIVALENT_CONTENTS)
def test_file_dialect_does_not_change_the_dataset(file_writer, name):
    assert_expected_dataset(read(file_writer(EQUIVALENT_CONTENTS[name])))


@pytest.mark.parametrize(("content", "message"), ERROR_BY_CONTENT.items(), ids=range(len(ERROR_BY_CONTENT)))
def test_malformed_file_raises_an_error_that_names_the_cause(file_writer, content, message):
    with pytest.raises(InputError, match=message):
        read(file_writer(content))


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("gene\ta\tb\ng1\t1,234\t5\n", {"decimal": ","}, [[1.234, 5]]),
        ("gene\ta\tb\ng1\t1,234\t5\n", {"decimal": "."}, [[1234, 5]]),
        ("gene\ta\tb\ng1\t740.999\t5\n", {}, [[740.999, 5]]),
        ("g1,1,2\ng2,3,4\n", {"header_line": 0}, [[1, 2], [3, 4]]),
        ("g1,1,2\ng2,3,4\n", {"header_line": 1}, [[3, 4]]),
        ("gene,01,02\ng2,3,4\n", {}, [[3, 4]]),
        ("a,b\n1,2\n3,4\n", {"id_column": "a"}, [[2], [4]]),
        ("gene,a,b\ng1,1,<LOD\ng2,2,<LOD\n", {"missing": ["<LOD"]}, [[1, np.nan], [2, np.nan]]),
        ("gene,score,b\ng1,1,2\n", {"annotation": ["score"]}, [[2]]),
        ("gene:a:b\ng1:1:2\n", {"separator": ":"}, [[1, 2]]),
    ],
)
def test_read_options_resolve_ambiguous_files(file_writer, content, options, expected):
    np.testing.assert_array_equal(read(file_writer(content), **options).values, expected)


def test_utf8_is_not_misdetected_as_another_encoding(file_writer):
    assert list(read(file_writer("gene,a\nIL-1β,5\n")).features) == ["IL-1β"]


def test_encoding_option_is_used_for_decoding(file_writer):
    assert list(read(file_writer("gene,a\nЖЯ,5\n".encode("cp1251")), encoding="cp1251").features) == ["ЖЯ"]


def test_floats_round_trip_across_blocks(file_writer, monkeypatch):
    monkeypatch.setattr(table_builder, "BLOCK_CELLS", 50)
    monkeypatch.setattr(files, "CHUNK_BYTES", 2000)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 7)) * 10.0 ** rng.integers(-300, 300, (300, 7))).add_prefix("s")
    for dialect in ({}, {"sep": ";", "decimal": ","}):
        np.testing.assert_array_equal(read(file_writer(frame.to_csv(**dialect))).values, frame.to_numpy())
    text = frame.to_csv().replace(repr(float(frame.iloc[250, 3])), "invalid")
    with pytest.raises(InputError, match=r"'invalid' on line 252 \(250\), column 's3'"):
        read(file_writer(text))


def test_annotation_and_duplicate_ids_are_noted(file_writer):
    dataset = read(file_writer("Run 4\ngene,symbol,Length,a,b\ng1,TP53,900,1,2\ng1,MYC,800,3,4\n"))
    assert dataset.matrix.to_dict("index") == {"g1": {"a": 1, "b": 2}, "g1#2": {"a": 3, "b": 4}}
    assert dataset.annotation.to_dict("list") == {"symbol": ["TP53", "MYC"], "Length": [900, 800]}
    assert all(fragment in " ".join(dataset.notes) for fragment in ("Run 4", "symbol, Length", "Repeated"))


@pytest.mark.parametrize("id_header", ["SampleID", "animal"])
def test_samples_in_rows_are_split_into_features_and_covariates(file_writer, id_header):
    path = file_writer(f"Idx,{id_header},Class,age,M1,M2\n1,a,QC,30,1.5,2\n2,b,GC,40,3,\n")
    dataset = read(path, samples_in_rows=id_header == "animal")
    np.testing.assert_array_equal(dataset.values, [[1.5, 3], [2, np.nan]])
    assert dataset.samples.loc["b"].to_dict() == {"Idx": 2, "Class": "GC", "age": 40}


def test_parquet_is_read_with_an_index_an_id_column_or_transposed(tmp_path):
    EXPECTED.to_parquet(tmp_path / "indexed")
    EXPECTED.reset_index(names="gene").to_parquet(tmp_path / "flat")
    EXPECTED.T.to_parquet(tmp_path / "transposed")
    assert_expected_dataset(read(tmp_path / "indexed"))
    assert_expected_dataset(read(tmp_path / "flat"))
    assert_expected_dataset(read(tmp_path / "transposed", samples_in_rows=True))


def test_workbook_sheet_is_selected_or_the_error_names_the_cause(tmp_path, monkeypatch):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("counts")
    for row in (["Counts"], [], ["gene", *EXPECTED], ["NA", 1200, 2.5, 3], ["007", 4, None, 6], ["µ-1", 7, 8.25, 0]):
        sheet.append(row)
    workbook.save(path)
    assert_expected_dataset(read(path))

    workbook.copy_worksheet(sheet)
    workbook.save(path)
    assert_expected_dataset(read(path, sheet="counts"))
    with pytest.raises(InputError, match="several sheets"):
        read(path)
    with pytest.raises(InputError, match="Did you mean 'counts'"):
        read(path, sheet="count")

    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"perseo-cv\[excel\]"):
        read(path)


def test_workbook_error_cells_are_missing_with_a_warning(tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for row in (["gene", *EXPECTED], ["NA", 1200, 2.5, 3], ["007", 4, "#DIV/0!", 6], ["µ-1", 7, 8.25, 0]):
        workbook.active.append(row)
    workbook.save(path)
    with pytest.warns(InputWarning, match="#DIV/0! in row 3"):
        dataset = read(path)
    assert_expected_dataset(dataset)
    assert "#DIV/0!" in dataset.notes[0]


def test_numeric_covariate_is_a_feature_unless_recognised_or_declared(file_writer):
    path = file_writer("SampleID,arm,Age (years),score,m1,m2\na,x,31,1.5,7,8\nb,y,45,2.5,9,10\n")
    assert read(path).notes[-1] == "Columns read as features: score, m1, m2."
    for options in ({"annotation": ["score"]}, {"samples": pd.DataFrame({"score": [1.5, 2.5]}, ["a", "b"])}):
        dataset = read(path, **options)
        assert list(dataset.features) == ["m1", "m2"]
        assert list(dataset.samples) == ["arm", "Age (years)", "score"]


def test_summary_statistic_columns_are_not_samples(file_writer):
    assert list(read(file_writer("gene,a,b,Mean,log2FC,padj\ng,2,4,3,1,0.5\n")).sample_ids) == ["a", "b"]


def test_sample_id_header_read_as_features_adds_a_note(file_writer):
    assert "samples_in_rows=True" in read(file_writer("SampleID,m1,m2\na,7,8\nb,9,10\n")).notes[0]


def test_nonexistent_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read(tmp_path / "absent.csv")


def test_compression_ratio_and_text_size_limits_are_enforced(file_writer, monkeypatch):
    monkeypatch.setattr(files, "RATIO_EXEMPT_BYTES", 1000)
    with pytest.raises(InputError, match="times the compressed size"):
        read(file_writer(gzip.compress(b"0" * 1_000_000)))
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="the limits are"):
        read(file_writer(CLEAN_CSV))


def test_parquet_preserves_dtypes_and_a_named_range_index(tmp_path):
    stage = pd.Categorical(["late", "early", "late"], ["late", "early"], ordered=True)
    samples = pd.DataFrame(
        {"stage": stage, "code": ["1", "2", "3"], "ill": [True, False, True]},
        pd.RangeIndex(1, 4, name="sample"),
    )
    samples.to_parquet(tmp_path / "samples")
    pd.DataFrame([[5, 6, 7], [1, 0, 2]], pd.RangeIndex(2, name="gene"), list("123")).to_parquet(tmp_path / "matrix")
    dataset = read(tmp_path / "matrix", tmp_path / "samples")
    assert dataset.matrix.to_dict("split") == {
        "index": ["0", "1"],
        "columns": list("123"),
        "data": [[5, 6, 7], [1, 0, 2]],
    }
    expected = pd.read_parquet(tmp_path / "samples").reset_index(drop=True)
    pd.testing.assert_frame_equal(dataset.samples.reset_index(drop=True), expected)

    samples.assign(m1=[1.5, 2, 3], m2=[4, 5, 6]).drop(columns="code").to_parquet(tmp_path / "rows")
    dataset = read(tmp_path / "rows")
    assert list(dataset.features) == ["m1", "m2"]
    assert list(dataset.samples["stage"].cat.categories) == ["late", "early"]


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_decimal_mark_does_not_apply_to_numeric_workbook_cells(tmp_path, options):
    workbook = openpyxl.Workbook()
    for row in (["gene", "a", "b"], ["g1", 1.234, "2,5"], ["g2", "3,5", 4]):
        workbook.active.append(row)
    workbook.save(tmp_path / "book.xlsx")
    np.testing.assert_array_equal(read(tmp_path / "book.xlsx", **options).values, [[1.234, 2.5], [3.5, 4]])
