"""End-to-end tests on tables whose literal reading gives wrong tests. The data in files/ are synthetic."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import perseo_cv as pc
from perseo_cv.cli import main
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError, InputWarning
from perseo_cv.study.cohorts import build_cohort
from perseo_cv.study.study import prepare_study

FILES_DIRECTORY = Path(__file__).parent / "files"
CT_QUESTION = r"may be Ct values.*kind='ct'.*kind='real'"


def read_example(name, **options):
    directory = FILES_DIRECTORY / name
    return pc.read(directory / "matrix.csv", samples=next(directory.glob("samples.*")), **options)


def list_significant_features(table):
    return list(table.index[table["padj"] < 0.05])


@pytest.fixture
def cycles():
    return read_example("qpcr_ct", kind="real").matrix


def test_ordered_comparison_finds_the_features_that_double_above_the_lowest_stage(select_families):
    table = select_families(read_example("ordered_comparison"), design='~ I(stage > "low")', families="NBI").test()
    assert list_significant_features(table) == [*(f"g{i}" for i in range(15)), "g146"]  # With one false discovery.
    assert table["log2FoldChange"][:15].median() == pytest.approx(1, abs=0.1)


def test_coded_ages_are_rejected_and_as_missing_values_give_the_true_calls(select_families):
    dataset = read_example("missing_code_in_age")
    with pytest.raises(InputError, match=r"'age' has -999 in s03, -999 in s08, far from its other values \(20 to 75\)"):
        select_families(dataset, design="~ age")
    with pytest.warns(InputWarning, match="age for s03, s08"):
        result = select_families(dataset, dataset.samples.replace(-999, np.nan), "~ age", families="NBI")
    assert list_significant_features(result.test("age")) == [f"g{i}" for i in range(15)]


def test_ct_values_give_fold_changes_of_abundance(select_families, cycles, tmp_path):
    with pytest.raises(InputError, match=CT_QUESTION):
        read_example("qpcr_ct")
    dataset = read_example("qpcr_ct", kind="ct")
    select_families(dataset, design="~ group", families="NO", kind="ct").save(tmp_path)
    result = pc.load(tmp_path, progress=False)
    np.testing.assert_allclose(result.test(["group", "b", "a"])["log2FoldChange"][:3], 2, atol=0.3)
    new_cycles, new_samples = cycles.add_prefix("new"), dataset.samples.rename("new{}".format)
    scores = result.validate(new_cycles, new_samples)
    assert (scores["n"] == 12).all()
    pd.testing.assert_frame_equal(scores, result.validate(-new_cycles, new_samples))


@pytest.mark.parametrize("header", ["CT", "Cq", "Ct Mean", "C(t)", "Cp"])
def test_long_table_of_cycles_raises_under_any_usual_header(cycles, tmp_path, header):
    cycles.rename_axis(index="target", columns="sample").stack().rename(header).to_csv(tmp_path / "plate.csv")
    with pytest.raises(InputError, match=CT_QUESTION):
        pc.read(tmp_path / "plate.csv")


@pytest.mark.parametrize(("file_name", "suffix"), [("Cq_values.csv", ""), ("plate.csv", " Ct")])
def test_wide_table_of_cycles_raises_if_its_file_or_samples_are_named_so(cycles, tmp_path, file_name, suffix):
    cycles.add_suffix(suffix).to_csv(tmp_path / file_name)
    with pytest.raises(InputError, match=CT_QUESTION):
        pc.read(tmp_path / file_name)


def test_ct_as_the_name_of_other_data_raises_no_error(cycles, count_matrix, tmp_path):
    count_matrix.to_csv(tmp_path / "ct.csv")
    assert pc.read(tmp_path / "ct.csv").kind == "count"
    assert as_dataset(cycles.rename(columns={"s01": "CT_1", "s02": "CT_2"})).kind == "real"


def test_ct_of_zero_is_missing_but_a_zero_difference_is_not():
    np.testing.assert_array_equal(as_dataset(np.array([[20.5, 0, 22]]), kind="ct").values, [[-20.5, np.nan, -22]])
    np.testing.assert_array_equal(as_dataset(np.array([[1.5, 0, -2]]), kind="ct").values, [[-1.5, 0, 2]])


@pytest.mark.parametrize(
    ("values", "message"),
    [([20.5, 999], "above 50 cycles"), ([-20.5, -21], "already negated"), ([20.5, "<5"], "cells such as <5")],
)
def test_values_that_cannot_be_cycles_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        as_dataset(pd.DataFrame([values, [values[0]] * 2], ["g0", "g1"], ["s0", "s1"]), kind="ct")


@pytest.mark.parametrize("reference", [0, 25.125], ids=["Ct", "delta Ct"])
def test_new_cycles_are_negated_exactly_once(cycles, reference):
    values = cycles - reference
    study = prepare_study(values, kind="ct")
    for new_values in (values, -values, as_dataset(values), as_dataset(values, kind="ct")):
        np.testing.assert_array_equal(build_cohort(study, new_values).dataset.values, -values)


def test_centred_new_cycles_must_declare_their_kind(cycles):
    values = cycles.sub(cycles.mean(axis=1), axis=0)
    study = prepare_study(values, kind="ct")
    with pytest.raises(InputError, match="signs do not show"):
        build_cohort(study, values)
    np.testing.assert_array_equal(build_cohort(study, as_dataset(values, kind="ct")).dataset.values, -values)


def test_negated_new_cycles_are_rejected_if_training_was_not_negated(cycles):
    with pytest.raises(InputError, match="training values have the opposite sign"):
        build_cohort(prepare_study(cycles, kind="real"), as_dataset(cycles, kind="ct"))


def test_detection_limit_of_cycles_must_be_negated(select_families, cycles):
    with pytest.raises(InputError, match="detection=-35"):
        select_families(cycles, kind="ct", detection=35, families="NO")
    assert (select_families(cycles, kind="ct", detection=-35, families="NO").study.detection_limits == -35).all()


@pytest.mark.parametrize("name", ["CT1", "ctrl", "CT26", "CT-26_tumours", "cp_counts", "ko_vs_ct", "CT_log2"])
def test_logged_values_are_accepted_in_a_file_named_after_a_group(cycles, tmp_path, name):
    cycles.to_csv(tmp_path / f"{name}.csv")
    assert pc.read(tmp_path / f"{name}.csv").kind == "real"


def test_logged_values_are_accepted_with_circadian_times_or_the_gene_cp_or_many_features(cycles, tmp_path):
    assert as_dataset(cycles.set_axis([f"CT_{hour}" for hour in range(0, 48, 4)], axis=1)).kind == "real"
    assert as_dataset(cycles.rename({"g0": "CP", "g1": "CP"})).kind == "real"
    pd.concat([cycles] * 101, ignore_index=True).rename("g{}".format).to_csv(tmp_path / "ct.csv")
    assert pc.read(tmp_path / "ct.csv").kind == "real"


def test_command_line_negates_cycles_once(cycles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cycles.to_csv("ct.csv")
    cycles.add_prefix("new").to_csv("new_ct.csv")
    for command in ("select ct.csv --kind ct --families NO -j 1 --out run", "validate run new_ct.csv -j 1 --out v.csv"):
        outcome = CliRunner().invoke(main, command.split())
        assert outcome.exit_code == 0, outcome.output
    result = pc.load("run", progress=False)
    np.testing.assert_array_equal(result.study.dataset.values, -cycles)
    expected = result.validate(-cycles.add_prefix("new")).select_dtypes(float)
    np.testing.assert_allclose(pd.read_csv("v.csv")[expected.columns], expected, rtol=1e-5)


def test_sample_that_differs_mildly_is_not_an_outlier_column(rng):
    profile = rng.normal(0, 2, (500, 1))
    logs = pd.DataFrame(25 + profile + rng.normal(0, 0.4, (500, 8))).rename("g{}".format).add_prefix("s")
    logs["s0"] = 25 + 0.75 * profile[:, 0] + rng.normal(0, 1.4, 500)
    logs.iloc[0, 1:] = np.nan
    assert as_dataset(logs).values.shape == (500, 8)
    intensities = np.exp(logs - 22 + rng.normal(0, 2, logs.shape)).assign(s1=lambda frame: np.ceil(frame["s1"]))
    assert as_dataset(intensities, kind="positive").values.shape == (500, 8)
