"""Long tables give the matrix that they were melted from, or an error that identifies them as long tables."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.errors import InputError
from perseo_cv.io.readers.read import read

WIDE_TABLE = pd.DataFrame(np.arange(1, 13).reshape(4, 3) ** 2, [f"g{i}" for i in range(4)], ["007", "b", "c"])
LONG_TABLE = WIDE_TABLE.reset_index(names="gene").melt("gene", var_name="sample", value_name="count")


@pytest.fixture
def csv_writer(tmp_path):
    def write_csv(frame, index=False):
        frame.to_csv(tmp_path / "long.csv", index=index)
        return tmp_path / "long.csv"

    return write_csv


def assert_equals_wide_table(dataset):
    assert dataset.matrix.to_dict() == WIDE_TABLE.to_dict()


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("gene,sample,count", {}),
        ("Metabolite,variable,value", {}),
        ("thing,Subject,y", {}),
        ("Var1,Var2,value", {"id_column": "Var1"}),
        ("Var1,Var2,value", {"samples": pd.DataFrame(index=WIDE_TABLE.columns)}),
    ],
)
def test_long_table_is_pivoted_in_any_row_and_column_order(csv_writer, header, options):
    frame = LONG_TABLE.set_axis(header.split(","), axis=1)
    assert_equals_wide_table(read(csv_writer(frame, index=True), **options))
    assert_equals_wide_table(read(csv_writer(frame.iloc[:, ::-1].sample(frac=1, random_state=0)), **options))


def test_extra_columns_become_covariates_annotation_or_layers(csv_writer):
    frame = LONG_TABLE.assign(age=np.repeat([30, 40, 50], 4), size=[900, 800, 700, 600] * 3, tpm=np.arange(12) / 2)
    dataset = read(csv_writer(frame))
    assert_equals_wide_table(dataset)
    assert dataset.samples.to_dict("list") == {"age": [30, 40, 50]}
    assert dataset.annotation.to_dict("list") == {"size": [900, 800, 700, 600]}
    assert dataset.notes[-1].endswith(": tpm.")
    assert read(csv_writer(frame), layer="tpm").matrix.loc["g1", "b"] == 2.5


def test_concatenated_per_sample_files_are_pivoted(csv_writer):
    stacked = LONG_TABLE.set_axis(["Name", "sample", "NumReads"], axis=1).assign(TPM=1.5, EffectiveLength=90)
    assert_equals_wide_table(read(csv_writer(stacked)))
    assert_equals_wide_table(read(csv_writer(stacked[["sample", "Name", "EffectiveLength", "TPM", "NumReads"]])))


def test_absent_pairs_are_zero_or_missing_depending_on_kind(csv_writer):
    path = csv_writer(LONG_TABLE.iloc[:-1])
    assert read(path, kind="count").values[-1, -1] == 0
    assert np.isnan(read(path, kind="positive").values[-1, -1])
    assert np.isnan(read(csv_writer(LONG_TABLE.iloc[:-1].replace(1, 0))).values[-1, -1])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (
            LONG_TABLE.assign(sample=np.repeat([0, 6, 24], 4)).rename(columns={"sample": "hour"}),
            "long table.* sample ids",
        ),
        (LONG_TABLE.iloc[:-1], "long table .* no row for 1 pair of"),
        (pd.concat([LONG_TABLE, LONG_TABLE.iloc[:1]]), "long table, but .* g0 in 007 on line 14"),
        (LONG_TABLE.set_axis(["Var1", "Var2", "value"], axis=1), "long table.* id_column="),
        (LONG_TABLE.rename(columns={"count": "x1"}).assign(x2=range(12)), "long table.* x1, x2.* layer="),
    ],
)
def test_ambiguous_long_table_raises_an_error_that_names_the_cause(csv_writer, frame, message):
    with pytest.raises(InputError, match=message):
        read(csv_writer(frame))


def test_repeated_measures_table_is_not_detected_as_long(csv_writer):
    design = pd.DataFrame({"SampleID": list("abcdef"), "PatientID": list("ppqqrr"), "visit": ["pre", "post"] * 3})
    path = csv_writer(design.assign(m1=np.arange(6) + 1.5, m2=np.arange(6) * 90.5))
    for samples in (None, design):
        assert list(read(path, samples).features) == ["m1", "m2"]
