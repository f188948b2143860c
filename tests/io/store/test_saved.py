import errno
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import perseo_cv as pc
from perseo_cv.families import registry
from perseo_cv.families.links import IDENTITY
from perseo_cv.io.store import manifest
from tests.helpers import assert_deep_equal, assert_results_equal, simulate_counts

COUNT_MATRIX, SAMPLE_TABLE = simulate_counts(30)
NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE = simulate_counts(30, 6, prefix="new", seed=1)
SELECTION_DEFAULTS = {
    "matrix": COUNT_MATRIX,
    "samples": SAMPLE_TABLE,
    "design": "~ group + age",
    "families": ["NBI", "PO"],
}
SAVED_V1_DIRECTORY = Path(__file__).parents[1] / "saved_v1"


def save_and_load(result, directory):
    result.save(directory)
    return pc.load(directory, progress=False)


def update_manifest(directory, mutate):
    manifest_data = json.loads((directory / "manifest.json").read_text())
    mutate(manifest_data)
    (directory / "manifest.json").write_text(json.dumps(manifest_data))


def read_directory_bytes(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def result(select_families):
    return select_families()


@pytest.fixture
def result_directory(result, tmp_path):
    result.save(tmp_path / "run")
    return tmp_path / "run"


OPTIONS_BY_SCENARIO = {
    "defaults": {"families": None, "crps": True},
    "splines": {"design": "~ C(group, Sum) * scale(age) + cr(log(age), df=3)", "sigma_design": "~ poly(age, 2)"},
    "shared design": {"design": "~ bs(age, df=4) + I(age > 50)", "sigma_design": "~ bs(age, df=4) + I(age > 50)"},
    "design matrix": {"design": pd.DataFrame({"one": 1.0, "age": SAMPLE_TABLE["age"]})},
    "groups": {"samples": SAMPLE_TABLE.assign(donor=np.arange(24) // 2), "groups": "donor", "cv": "3x2", "rng": None},
    "no folds": {"cv": None, "criterion": "gaic", "gaic_k": 4, "shrinkage": 0},
    "auto": {"criterion": "auto", "pooling": False},
    "sparse": {"matrix": sparse.csr_array(COUNT_MATRIX.to_numpy(np.float32) // 50)},
    "totals with missing values": {"matrix": (COUNT_MATRIX // 30).mask(COUNT_MATRIX % 7 == 0)},
    "dropped sample": {"samples": SAMPLE_TABLE.assign(age=SAMPLE_TABLE["age"].mask(SAMPLE_TABLE.index == "s3"))},
    "trials": {"trials": COUNT_MATRIX + 9, "families": ["BI"]},
    "offset": {"samples": SAMPLE_TABLE.assign(size=np.linspace(0, 1, 24)), "offset": "size"},
    "bounds": {"matrix": COUNT_MATRIX + 0.5, "families": ["shiftGA", "LOGNO"], "bounds": (0, np.inf)},
    "point masses": {"matrix": COUNT_MATRIX // 20 * 0.37, "kind": "positive", "families": ["ZAGA", "LOGNO+0"]},
    "samples in rows": {"matrix": COUNT_MATRIX.T.astype(np.int16)},
    "constant features": {"matrix": COUNT_MATRIX * 0 + 1, "design": "~ 1"},
    "screened": {"matrix": simulate_counts(200)[0], "families": ["NBI", "PO", "LOGNO"], "screen": 0.2},
}


@pytest.mark.filterwarnings("ignore::perseo_cv.InputWarning")
@pytest.mark.parametrize("scenario", OPTIONS_BY_SCENARIO)
def test_save_and_load_round_trip_is_exact(select_families, scenario, tmp_path):
    result = select_families(**OPTIONS_BY_SCENARIO[scenario])
    loaded = save_and_load(result, tmp_path / "first")
    assert_results_equal(result, loaded)
    loaded.save(tmp_path / "second")
    assert read_directory_bytes(tmp_path / "first") == read_directory_bytes(tmp_path / "second")


def test_loaded_result_methods_match_those_of_the_original(select_families, tmp_path):
    result = select_families(design="~ group + bs(age, df=3)", families=["NBI", "logLO"])
    loaded = save_and_load(result, tmp_path)
    for call_method in (
        lambda instance: instance.reselect("bic").best,
        lambda instance: instance.reselect(pooling=False).scores,
        lambda instance: instance.pointwise("g3"),
        lambda instance: instance.validate(NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE),
        lambda instance: instance.predict(NEW_SAMPLE_TABLE, mixture=True),
        lambda instance: instance.residuals(),
        lambda instance: instance.test(["group", "b", "a"]),
    ):
        assert_deep_equal(call_method(result), call_method(loaded), "output")


def test_round_trip_preserves_sample_table_and_annotation_dtypes(select_families, tmp_path):
    samples = SAMPLE_TABLE.assign(
        group=pd.Categorical(SAMPLE_TABLE["group"], ["unused", "b", "a"], ordered=True),
        batch=pd.Categorical(np.arange(24) // 8, [2, 0, 1]),
        dose=pd.array([1, None, 2**60 + 1] * 8, "Int64"),
        smoker=pd.array([True, None, False] * 8, "boolean"),
        code=pd.array(["007", None, "NA"] * 8, "string"),
        note=["x", np.nan, ""] * 8,
        small=np.arange(24, dtype=np.float32),
        day=pd.date_range("2020-01-01", periods=24, tz="UTC"),
        empty=np.nan,
    )
    matrix = COUNT_MATRIX.assign(gene_name=["é=\t", np.nan, "b"] * 10, Length=np.arange(30)).rename(index={"g1": "g0"})
    result = select_families(matrix, samples, "~ group + batch")
    assert_results_equal(result, save_and_load(result, tmp_path))


def test_round_trip_preserves_levels_of_columns_unsupported_by_parquet(select_families, tmp_path):
    def add_unsupported_columns(table):
        return table.assign(
            mixed=np.resize(np.array([1, "x", 2.0], object), len(table)), band=pd.cut(table["age"], [0, 45, 99])
        )

    samples = pd.concat(
        [add_unsupported_columns(SAMPLE_TABLE), SAMPLE_TABLE[["age"]].assign(age=[[1, 2]] * 24)], axis=1
    )
    result = select_families(samples=samples, design="~ mixed + band")
    loaded = save_and_load(result, tmp_path)
    assert list(loaded.study.dataset.samples) == ["group", "age", "mixed", "band", "age"]
    assert_deep_equal(
        result.predict(add_unsupported_columns(NEW_SAMPLE_TABLE)),
        loaded.predict(add_unsupported_columns(NEW_SAMPLE_TABLE)),
        "predictions",
    )


def test_mutating_result_tables_does_not_affect_the_saved_result(select_families, result, tmp_path):
    edited = select_families()
    edited.best["margin"] = 0.0
    del edited.scores["df"]
    assert_results_equal(result, save_and_load(edited, tmp_path))


def test_save_writes_tables_and_a_manifest_with_an_input_fingerprint(select_families, result_directory):
    assert {path.suffix for path in result_directory.iterdir()} == {".parquet", ".tsv", ".json"}
    manifest_data = json.loads((result_directory / "manifest.json").read_text())
    assert (manifest_data["format_version"], manifest_data["package_version"], manifest_data["seed"]) == (
        2,
        pc.__version__,
        0,
    )
    assert manifest_data["settings"]["criterion"] == "log_score"
    for path in result_directory.glob("*.parquet"):
        pd.read_parquet(path)
    select_families(COUNT_MATRIX.mask(COUNT_MATRIX.eq(COUNT_MATRIX.iloc[0, 0]), 1)).save(
        result_directory, overwrite=True
    )
    assert (
        json.loads((result_directory / "manifest.json").read_text())["input"]["fingerprint"]
        != manifest_data["input"]["fingerprint"]
    )


def test_save_replaces_a_finished_result_only_with_overwrite(select_families, result, result_directory):
    (result_directory / "notes.txt").write_text("user content")
    original_bytes, new_result = read_directory_bytes(result_directory), select_families(offset=None)
    with pytest.raises(pc.InputError, match=r"finished result.*overwrite=True"):
        new_result.save(result_directory)
    assert read_directory_bytes(result_directory) == original_bytes
    new_result.save(result_directory, overwrite=True)
    assert_results_equal(new_result, pc.load(result_directory))
    assert (result_directory / "notes.txt").read_text() == "user content"
    assert not (result_directory / "reference.parquet").exists()


@pytest.mark.parametrize(
    "file_name",
    ["manifest.json", "samples.parquet", "best.tsv", "input-trials.parquet", "loadings.parquet", "limits.parquet"],
)
def test_save_never_overwrites_unrelated_files(file_name, result, tmp_path):
    (tmp_path / file_name).write_text("{}")
    with pytest.raises(pc.InputError, match=f"belong to no saved result.*{file_name}"):
        result.save(tmp_path, overwrite=True)
    assert read_directory_bytes(tmp_path) == {Path(file_name): b"{}"}


def test_disk_full_during_save_preserves_the_old_result(select_families, result_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    original_bytes = read_directory_bytes(result_directory)
    monkeypatch.setattr(manifest, "write_delimited", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        select_families(rng=1).save(result_directory, overwrite=True)
    assert read_directory_bytes(result_directory) == original_bytes


def test_save_interrupted_at_any_rename_leaves_the_old_or_the_new_result(
    select_families, result, result_directory, tmp_path, monkeypatch
):
    """A snapshot of the directory before each rename is the state that killing the process there would leave."""
    new_result, snapshots = select_families(rng=1, offset=None), []

    def wrap_with_snapshot(move):
        def copy_and_move(source, target):
            snapshots.append(shutil.copytree(result_directory, tmp_path / str(len(snapshots))))
            return move(source, target)

        return copy_and_move

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", wrap_with_snapshot(Path.rename))
        patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
        new_result.save(result_directory, overwrite=True)
    assert len(snapshots) > 10
    for snapshot_index, snapshot in enumerate(snapshots):
        assert_results_equal(new_result if snapshot_index else result, pc.load(snapshot))
        new_result.save(snapshot, overwrite=True)
        assert read_directory_bytes(snapshot) == read_directory_bytes(result_directory)


def test_load_names_each_missing_or_corrupt_table(result_directory):
    for path in sorted(result_directory.glob("*.parquet")):
        content = path.read_bytes()
        path.write_bytes(content[:20] + bytes([content[20] ^ 1]) + content[21:])
        with pytest.raises(pc.InputError, match=f"{path.name} has changed"):
            pc.load(result_directory)
        path.unlink()
        with pytest.raises(pc.InputError, match=f"{path.name} is missing"):
            pc.load(result_directory)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda manifest_data: manifest_data.update(format_version=3, package_version="9.0"), "perseo-cv 9.0.*upgrade"),
        (lambda manifest_data: manifest_data.update(format="other"), "not the manifest"),
        (lambda manifest_data: manifest_data.pop("settings"), "damaged.*settings"),
        (lambda manifest_data: manifest_data["candidates"].pop(), "damaged"),
        (
            lambda manifest_data: manifest_data["designs"]["mu"].update(formula="~ group + log(age)"),
            "saved design matrix",
        ),
    ],
)
def test_load_rejects_an_invalid_manifest(mutate, message, result_directory):
    update_manifest(result_directory, mutate)
    with pytest.raises(pc.InputError, match=message):
        pc.load(result_directory)


def test_load_rejects_a_path_without_a_valid_result(tmp_path):
    with pytest.raises(pc.InputError, match="not a directory"):
        pc.load(tmp_path / "absent")
    with pytest.raises(pc.InputError, match="no finished result"):
        pc.load(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": ')
    with pytest.raises(pc.InputError, match="not valid JSON"):
        pc.load(tmp_path)


def test_load_validates_the_saved_formula_like_user_input(select_families, result_directory, tmp_path):
    formula = f"~ group + I(age + open({str(tmp_path / 'ran')!r}, 'w'))"
    with pytest.raises(pc.InputError) as selection_error:
        select_families(design=formula)
    update_manifest(result_directory, lambda manifest_data: manifest_data["designs"]["mu"].update(formula=formula))
    with pytest.raises(pc.InputError) as load_error:
        pc.load(result_directory)
    assert str(load_error.value) == str(selection_error.value)
    assert not (tmp_path / "ran").exists()


def test_load_requires_a_user_family_registered_with_the_same_links(select_families, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    user_family = replace(registry.get_family("PO"), code="OWN")
    pc.register_family(user_family)
    result = select_families(families=["OWN", "NBI"])
    assert_results_equal(result, save_and_load(result, tmp_path))
    pc.register_family(replace(user_family, parameters=(replace(user_family.parameters[0], link=IDENTITY),)))
    with pytest.raises(pc.InputError, match="OWN now has others"):
        pc.load(tmp_path)
    registry._registered.clear()
    with pytest.raises(pc.InputError, match="OWN, which is not registered"):
        pc.load(tmp_path)


@pytest.mark.parametrize("name", ["dense", "sparse"])
@pytest.mark.parametrize("is_resaved", [False, True])
def test_format_version_1_loads_and_reproduces_its_tables(name, is_resaved, tmp_path):
    def read_fixture_table(file_name):
        return pd.read_csv(SAVED_V1_DIRECTORY / name / file_name, sep="\t", index_col=0, converters={0: str})

    loaded = pc.load(SAVED_V1_DIRECTORY / name, progress=False)
    loaded = save_and_load(loaded, tmp_path) if is_resaved else loaded
    assert np.log(loaded.size_factors).mean() == pytest.approx(0, abs=1e-9)
    validation = loaded.validate(read_fixture_table("new-matrix.tsv"), read_fixture_table("new-samples.tsv"))
    for actual, file_name in (
        (loaded.best, "best.tsv"),
        (loaded.scores.set_index("feature"), "scores.tsv"),
        (validation, "validation.tsv"),
    ):
        expected = read_fixture_table(file_name).rename(index=str)
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=1e-4)
    assert sparse.issparse(loaded.study.dataset.values) == (name == "sparse")
    assert list(loaded.study.dataset.samples["group"].cat.categories) == ["b", "a", "unused"]
    assert loaded.reselect("bic").best["family"].notna().any()
    assert np.isfinite(loaded.pointwise(loaded.features[3])).any(axis=None)


@pytest.mark.parametrize("name", ["mixed", "undetected"])
def test_format_version_2_loads_and_reproduces_its_tables(name):
    result_directory = SAVED_V1_DIRECTORY.with_name("saved_v2") / name
    loaded, read_tsv = pc.load(result_directory, progress=False), partial(pd.read_csv, sep="\t", index_col=0)
    validation = loaded.validate(
        read_tsv(result_directory / "new-matrix.tsv"), read_tsv(result_directory / "new-samples.tsv")
    )
    for actual, file_name in ((loaded.best, "best.tsv"), (validation, "validation.tsv")):
        expected = read_tsv(result_directory / file_name)
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False, rtol=1e-4)
    state = loaded.plan.full_state
    assert bool(state.detection) == bool(state.loadings) == (name == "undetected")
