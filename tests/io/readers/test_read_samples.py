"""Sample tables, and how they are joined to a matrix."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.data.sample_table import select_variables
from perseo_cv.errors import InputError, InputWarning
from perseo_cv.io.readers.read import read, read_samples


@pytest.fixture
def file_writer(tmp_path):
    def write_file(text, name="samples.txt"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "id,drug,age,dose,code\nNA,None,31,1.5,01\n007,non responder,45,n/a,02\n",
        "Cohort;;;;\n\nid;drug;age;dose;code\nNA;None;31;1,5;01\n007; non responder ;45;;02\n;;;;\n",
        '"drug" "age" "dose" "code"\n"NA" "None" 31 1.5 "01"\n"007" "non responder" 45 NA "02"\n',
        "dose,drug,age,code,sample\n1.5,None,31,01,NA\n,non responder,45,02,007\n",
        ",sample,drug,age,dose,code\n1,NA,None,31,1.5,01\n2,007,non responder,45,-,02\n",
    ],
)
def test_read_samples_keeps_ids_as_strings_and_parses_numbers(file_writer, text):
    table = read_samples(file_writer(text))
    assert list(table.index) == ["NA", "007"]
    assert table.drop(columns="dose").to_dict("list") == {
        "drug": ["None", "non responder"],
        "age": [31, 45],
        "code": ["01", "02"],
    }
    assert table["age"].dtype == np.int64
    np.testing.assert_array_equal(table["dose"], [1.5, np.nan])


@pytest.mark.parametrize("text", ['"group"\n"a" "x"\n"b" "y"\n', "My samples\nsample,group\na,x\nb,y\n"])
def test_read_samples_accepts_a_single_covariate(file_writer, text):
    assert read_samples(file_writer(text)).to_dict() == {"group": {"a": "x", "b": "y"}}


def test_qiime_types_directive_sets_column_dtypes(file_writer):
    rows = "".join(f"{name}\t1\t2\t\n" for name in "abcdefgh")
    table = read_samples(
        file_writer("#SampleID\tcage\tday\tnote\n#q2:types\tcategorical\tnumeric\t\n# a remark\n" + rows)
    )
    assert list(table.index) == list("abcdefgh")
    assert (table.loc["a", "cage"], table.loc["a", "day"]) == ("1", 2)


def test_non_numeric_entry_in_a_numeric_column_warns(file_writer):
    with pytest.warns(InputWarning, match="'age' .* '4O'"):
        read_samples(file_writer("id,age\na,31\nb,4O\nc,52\n"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,g\na,x\na,y\n", "more than once .*: a"),
        ("id,g,g\na,x,y\n", "Columns occur more than once"),
        ("id,g,h\na,x,1\nb,y\nc,z,2\n", "Line 3"),
        ("id,g\n", "no samples"),
    ],
)
def test_malformed_sample_table_is_rejected(file_writer, text, message):
    with pytest.raises(InputError, match=message):
        read_samples(file_writer(text))


@pytest.mark.parametrize("matrix_text", ["gene,1,2,3\ng1,5,6,7\ng2,1,0,2\n", ",g1,g2\n1,5,1\n2,6,0\n3,7,2\n"])
@pytest.mark.parametrize(
    "samples",
    [
        "sample,group\n3,c\n1,a\n2,b\n",
        "group,tube\nc,3\na,1\nb,2\n",
        ",sample,group\n1,3,c\n2,1,a\n3,2,b\n",
        pd.DataFrame({"group": list("cab")}, index=["3", "1", "2"]),
        pd.DataFrame({"group": list("cab"), "tube": ["3", "1", "2"]}),
    ],
)
def test_sample_ids_determine_the_join_and_the_orientation(file_writer, matrix_text, samples):
    dataset = read(
        file_writer(matrix_text, "matrix.csv"), file_writer(samples) if isinstance(samples, str) else samples
    )
    assert dataset.samples["group"].to_dict() == {"1": "a", "2": "b", "3": "c"}
    np.testing.assert_array_equal(dataset.values, [[5, 6, 7], [1, 0, 2]])


def test_column_listed_in_the_sample_table_is_never_annotation(file_writer):
    samples_path = file_writer("id,group\nRT,a\nb,b\n")
    assert list(read(file_writer("gene,RT,b\ng1,1,2\n", "matrix.csv"), samples_path).sample_ids) == ["RT", "b"]
    with pytest.raises(InputError, match="'failed' on line 2"):
        read(file_writer("gene,RT,b\ng1,1,failed\n", "matrix.csv"), samples_path)


def test_unmatched_ids_error_shows_ids_from_both_tables(file_writer):
    with pytest.raises(InputError, match=r"'007'.*'7'"):
        read(file_writer("gene,007,008\ng1,1,2\n", "matrix.csv"), file_writer("id,g\n7,a\n8,b\n"))


def test_qiime_directives_short_rows_and_comments_are_parsed(file_writer):
    table = read_samples(
        file_writer(
            "# A\tcomment\twith\ttabs\n"
            "sample-id\tcage\tday\tnote\n"
            "#q2:types\tCategorical\tNumeric\n"
            "#q2:missing\t\tINSDC:missing\n"
            "a\t1\t2\n"
            "#b\t1\t5\tdropped\tby us\n"
            "c\t2\tnot collected\n"
            "d\t2\n"
        )
    )
    assert table["cage"].to_dict() == {"a": "1", "c": "2", "d": "2"}
    np.testing.assert_array_equal(table["day"], [2, np.nan, np.nan])


@pytest.mark.parametrize("as_frame", [False, True])
def test_per_lane_rows_are_merged_into_one_sample(file_writer, as_frame):
    path = file_writer("sample,group,age,lane\nb,y,40,1\nb,y,40,2\na,x,30,1\n")
    dataset = read(file_writer("gene,a,b\ng1,1,2\n", "matrix.csv"), pd.read_csv(path) if as_frame else path)
    assert select_variables(dataset.samples, ("group", "age")).to_dict("list") == {"group": ["x", "y"], "age": [30, 40]}
    assert "taken as one sample: b. They differ in lane" in dataset.notes[-1]
    with pytest.raises(InputError, match=r"disagree on lane: b \(1, 2\)"):
        select_variables(dataset.samples, ("group", "lane"))
    assert list(read_samples(path).index) == ["b", "a"]
