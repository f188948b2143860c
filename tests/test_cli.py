import inspect
import io
import ntpath
import os
import shlex
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import anndata
import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import perseo_cv as pc
from perseo_cv.cli import main
from perseo_cv.data import KIND_NAMES
from perseo_cv.data.kinds import KINDS
from perseo_cv.families import registry
from tests.helpers import USER_FAMILY_SOURCE, assert_deep_equal, assert_results_equal, simulate_counts

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COUNT_MATRIX, SAMPLE_TABLE = simulate_counts(30)
SAMPLE_TABLE = SAMPLE_TABLE.assign(
    age=SAMPLE_TABLE["age"].round(), donor=[f"d{i // 2}" for i in range(24)], size=np.arange(24) / 8, total=500
)
NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE = simulate_counts(30, 6, prefix="new", seed=1)
NEW_SAMPLE_TABLE = NEW_SAMPLE_TABLE.round()
SELECT_COMMAND = "select counts.tsv --samples samples.csv --design '~ group + age' --families NBI,PO --out run"
SELECTION_DEFAULTS = {
    "matrix": COUNT_MATRIX,
    "samples": SAMPLE_TABLE,
    "design": "~ group + age",
    "families": ["NBI", "PO"],
}


def invoke_command(command):
    return CliRunner().invoke(main, shlex.split(command), prog_name="perseo-cv", catch_exceptions=False)


def assert_command_succeeds(command):
    outcome = invoke_command(command)
    assert outcome.exit_code == 0, outcome.output
    return outcome


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    COUNT_MATRIX.to_csv("counts.tsv", sep="\t")
    SAMPLE_TABLE.to_csv("samples.csv")
    NEW_COUNT_MATRIX.to_csv("new.tsv", sep="\t")
    NEW_SAMPLE_TABLE.to_csv("new.csv")
    SAMPLE_TABLE["size"].iloc[::-1].to_csv("sizes.csv")


def test_select_prints_summary_and_saves_same_result_as_api(select_families):
    expected = select_families(pc.read("counts.tsv", "samples.csv"), samples=None)
    assert expected.summary() in assert_command_succeeds(SELECT_COMMAND).stdout
    assert_results_equal(expected, pc.load("run"))
    assert list(pd.read_csv("run/best.tsv", sep="\t")["family"]) == list(expected.best["family"])


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (
            "--criterion gaic --gaic-k 4 --cv none --shrinkage 0",
            {"criterion": "gaic", "gaic_k": 4, "cv": None, "shrinkage": 0},
        ),
        ("--groups donor --cv 3x2 --seed 7 --no-pooling", {"groups": "donor", "cv": "3x2", "rng": 7, "pooling": False}),
        ("--sigma-design ~group --crps --offset none -j 1", {"sigma_design": "~group", "crps": True, "offset": None}),
        (
            "--offset size --cv donor --families PIG",
            {"offset": "size", "cv": "donor", "families": ["NBI", "PO", "PIG"]},
        ),
        ("--screen 0.5", {"screen": 0.5}),
        (
            "--screen 0.5 --screen-setting acquisition=entropy --screen-setting rounds=1",
            {"screen": pc.Screen(0.5, "entropy", rounds=1)},
        ),
        ("--trials 500", {"trials": 500}),
        ("--trials total", {"trials": "total"}),
        ("--trials cells.csv", {"trials": COUNT_MATRIX + 9}),
        ("--offset sizes.csv", {"offset": "size"}),
        ("--cv folds.csv", {"cv": pd.Series(np.arange(24) % 3, SAMPLE_TABLE.index)}),
        ("--design design.csv", {"design": SAMPLE_TABLE[["total", "age"]]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_select_flags_match_api_keywords(flags, options, select_families):
    (COUNT_MATRIX + 9).iloc[::-1, ::-1].to_csv("cells.csv")
    pd.Series(np.arange(24) % 3, SAMPLE_TABLE.index, name="fold").to_csv("folds.csv")
    SAMPLE_TABLE[["total", "age"]].to_csv("design.csv")
    assert_command_succeeds(f"{SELECT_COMMAND} {flags}")
    assert_deep_equal(select_families(**options).scores, pc.load("run").scores, "scores")


def test_select_passes_reader_flags_to_readers(select_families):
    table = COUNT_MATRIX.astype(object).mask(COUNT_MATRIX == 30, "<LOD").T.assign(weight=0.5).rename_axis("who")
    Path("odd.txt").write_text("A title\n" + table.to_csv(sep="|", decimal=","), "utf-16")
    SAMPLE_TABLE.rename_axis("who").reset_index().iloc[:, ::-1].to_excel("samples.xlsx", sheet_name="mine", index=False)
    assert_command_succeeds(
        "select odd.txt --samples-in-rows --separator '|' --decimal , --header-line 2 --id-column who --missing '<LOD' "
        "--annotation weight --encoding utf-16 -s samples.xlsx --samples-sheet mine --samples-id-column who "
        "-d '~ group + age' --kind positive --families shiftGA --bounds -1 inf -o run"
    )
    expected = select_families(
        COUNT_MATRIX.mask(COUNT_MATRIX == 30), kind="positive", families="shiftGA", bounds=(-1, np.inf)
    )
    assert_deep_equal(expected.scores, pc.load("run").scores, "scores")


def test_select_reads_values_and_trials_from_h5ad_layers(select_families):
    anndata.AnnData(
        COUNT_MATRIX.T * 0.5, SAMPLE_TABLE, layers={"hits": COUNT_MATRIX.T, "reads": COUNT_MATRIX.T + 9}
    ).write_h5ad("data.h5ad")
    assert_command_succeeds("select data.h5ad --layer hits --trials reads -d '~ group + age' --families BI -o run")
    assert_deep_equal(select_families(trials=COUNT_MATRIX + 9, families="BI").scores, pc.load("run").scores, "scores")


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("select", pc.select_families),
        ("select", pc.read),
        *(
            (name, getattr(pc.Result, name))
            for name in ("test", "validate", "predict", "report", "pointwise", "reselect")
        ),
        *(
            (name, getattr(pc.Result, name))
            for name in ("normalise", "parameters", "simulate", "residuals", "outliers")
        ),
    ],
)
def test_every_api_parameter_has_cli_option_with_help(command, function):
    cli_options = {option.name: option for option in main.commands[command].params}
    assert set(inspect.signature(function).parameters) - {"analysis", "self", "path"} <= set(cli_options)
    assert all(option.help for option in cli_options.values() if option.param_type_name == "option")
    assert f"Usage: perseo-cv {command}" in assert_command_succeeds(f"{command} --help").stdout


@pytest.mark.parametrize(
    ("command", "call_method"),
    [
        ("test run group b a", lambda result: result.test(["group", "b", "a"])),
        ("test run age --adjust none --level 0.9", lambda result: result.test("age", adjust=None, level=0.9)),
        ("test run --term group", lambda result: result.test(term="group")),
        ("test run --weights 0,-1,2", lambda result: result.test([0, -1, 2])),
        ("validate run new.tsv -s new.csv", lambda result: result.validate(NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE)),
        (
            "predict run -s new.csv --feature g2 --quantile 0.1",
            lambda result: result.predict(NEW_SAMPLE_TABLE, features="g2", quantiles=0.1),
        ),
        (
            "predict run -s new.csv --matrix new.tsv --mixture",
            lambda result: result.predict(NEW_SAMPLE_TABLE, matrix=NEW_COUNT_MATRIX, mixture=True),
        ),
        (
            "validate run new.tsv -s new.csv --no-crps",
            lambda result: result.validate(NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE, crps=False),
        ),
        ("predict run", lambda result: result.predict()),
        ("residuals run", lambda result: result.residuals()),
        ("residuals run --by sample", lambda result: pc.residuals_by_sample(result.residuals())),
        ("pointwise run g2", lambda result: result.pointwise("g2")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_commands_on_saved_result_write_same_tables_as_api(command, call_method, select_families):
    expected = call_method(select_families(out="run"))
    assert_command_succeeds(f"{command} --out table.parquet")
    assert_deep_equal(expected, pd.read_parquet("table.parquet"), command)
    assert len(pd.read_csv(io.StringIO(assert_command_succeeds(command).stdout), sep="\t")) == len(expected)


def test_report_command_writes_same_bytes_as_api(select_families):
    result = select_families(out="run")
    tests = [result.test("age"), result.test(["group", "b", "a"])]
    expected = result.report(
        "expected.html", tests=tests, validation=result.validate(NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE)
    )
    assert_command_succeeds("test run age -o age.parquet")
    assert_command_succeeds("validate run new.tsv -s new.csv -o new.parquet")
    assert_command_succeeds("report run --tests age.parquet --contrast group b a --validation new.parquet")
    assert Path("run/report.html").read_bytes() == expected.read_bytes()


def test_reselect_command_saves_same_result_as_api(select_families):
    expected = select_families(out="run", pooling=False).reselect("bic")
    assert_command_succeeds("reselect run --criterion bic --out other")
    assert_results_equal(expected, pc.load("other"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("select absent.tsv -o run", "absent.tsv does not exist"),
        (f"{SELECT_COMMAND} --families normall", "Unknown family 'normall'"),
        (f"{SELECT_COMMAND} --design '~ grop'", "Did you mean 'group'"),
        (f"{SELECT_COMMAND} --samples twice.csv", "ids with --samples-id-column"),
        (f"{SELECT_COMMAND} --screen 0.1 --screen-setting round=2", "Did you mean 'rounds'"),
        ("report done --out counts.tsv", "ends in .html"),
        ("report done --tests counts.tsv", "not Parquet"),
        (f"{SELECT_COMMAND} --cv none", "--cv none makes no folds"),
        (f"{SELECT_COMMAND} --header-line -1", "--header-line -1,"),
        (f"{SELECT_COMMAND} --cv 1", "number of folds"),
        (f"{SELECT_COMMAND} --offset depth", "'depth' is neither"),
        (f"{SELECT_COMMAND} --n-jobs 0", "number of workers"),
        (f"{SELECT_COMMAND} --families BI", "Pass --trials"),
        (f"{SELECT_COMMAND} --import absent", "absent cannot be imported"),
        (f"{SELECT_COMMAND} --scheduler nonsense://127.0.0.1", "No Dask scheduler"),
        (f"{SELECT_COMMAND} --out counts.tsv/run", "cannot be written"),
        (f"{SELECT_COMMAND} --out done", "replace it with --overwrite."),
        ("demo --out done", "finished result"),
        ("test . group", "no finished result"),
        ("test done group b c", "'c'"),
        ("test done --weights 0,x,1", "'x' is not a valid float"),
        ("test done group --out counts.tsv", "counts.tsv exists"),
        ("test done group --out absent/table.tsv", "absent does not exist"),
        ("predict done --offset 1", "offset applies only to new samples"),
        ("validate done counts.tsv -s samples.csv", "leakage"),
        ("reselect done --criterion crps -o other", "Run again with --crps"),
    ],
)
def test_invalid_command_prints_error_and_changes_no_files(command, message, select_families):
    select_families(out="done")
    pd.DataFrame({"group": ["a", "b"]}, ["s0", "s0"]).to_csv("twice.csv")
    contents_before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    outcome = invoke_command(command)
    assert outcome.exit_code in (1, 2)
    assert message in outcome.stderr
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == contents_before


def test_input_warning_is_printed_as_single_line():
    SAMPLE_TABLE.assign(age=SAMPLE_TABLE["age"].mask(SAMPLE_TABLE.index == "s3")).to_csv("samples.csv")
    (line,) = assert_command_succeeds(SELECT_COMMAND).stderr.splitlines()
    assert line.startswith("Warning: 1 of 24 samples was left out")


def test_tilde_in_formula_is_not_expanded_on_windows(monkeypatch, select_families):
    windows_os = types.SimpleNamespace(**vars(os) | {"name": "nt", "path": ntpath})
    monkeypatch.setattr(click.core, "os", windows_os)
    monkeypatch.setattr(click.utils, "os", windows_os)
    monkeypatch.setenv("USERPROFILE", r"C:\Users\me")
    monkeypatch.setenv("USERNAME", "me")
    monkeypatch.setattr(sys, "argv", ["perseo-cv", *shlex.split(SELECT_COMMAND)])
    main(prog_name="perseo-cv", standalone_mode=False)
    assert_deep_equal(select_families().scores, pc.load("run").scores, "scores")


def test_stdout_escapes_unencodable_characters():
    SAMPLE_TABLE.replace({"group": {"b": "Δko"}}).to_csv("samples.csv")
    runner = CliRunner(charset="cp1252")
    for command in (f"{SELECT_COMMAND} --out Δ", "test Δ group Δko a --out Δ.tsv"):
        outcome = runner.invoke(main, shlex.split(command), catch_exceptions=False)
        assert outcome.exit_code == 0
        assert r"\u0394" in outcome.stdout
    assert "Δko" in Path("Δ.tsv").read_text("utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_FSIZE")
def test_failed_table_write_prints_error_and_leaves_no_partial_file(select_families):
    """The size limits fail a workbook at each stage: writing its rows, closing its sheet and writing the archive."""
    select_families(out="run")
    script = """
import gc, resource, sys
from perseo_cv.cli import main
for command, file_name, limit in [
    *((["residuals", "run"], f"table.{extension}", 100) for extension in ("tsv", "parquet", "xlsx")),
    *((["pointwise", "run", "g2"], "table.xlsx", limit) for limit in (100, 5000)),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        main([*command, "--out", file_name])
    except SystemExit as error:
        print(error.code)
    gc.collect()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment, timeout=300
    )
    assert "Traceback" not in process.stderr
    assert process.stdout.split() == ["1"] * 5
    assert process.stderr.count("was not written.") == 5
    assert not [*Path().glob("table.*"), *Path().glob(".partial*")]


@pytest.mark.parametrize(
    "corrupt_text",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "\0" * len(text),
        lambda text: text.replace('"files"', '"lost"'),
        None,
    ],
    ids=["truncated", "empty", "zeroed", "edited", "deleted"],
)
def test_overwrite_replaces_result_with_corrupt_manifest(corrupt_text, select_families):
    select_families(out="run")
    manifest = Path("run/manifest.json")
    manifest.write_text(corrupt_text(manifest.read_text())) if corrupt_text else manifest.unlink()
    Path("run/notes.txt").write_text("mine")
    assert (
        "damaged result. Choose another directory, or replace it with --overwrite"
        in invoke_command(SELECT_COMMAND).stderr
    )
    assert_command_succeeds(f"{SELECT_COMMAND} --offset none --overwrite")
    assert_deep_equal(select_families(offset=None).scores, pc.load("run").scores, "scores")
    assert Path("run/notes.txt").read_text() == "mine"
    assert not Path("run/reference.parquet").exists()


@pytest.mark.parametrize(("manifest_text", "has_result_tables"), [("{}", True), ("my notes", False)])
def test_overwrite_rejects_manifest_of_another_program(manifest_text, has_result_tables, select_families):
    select_families(out="run") if has_result_tables else Path("run").mkdir()
    Path("run/manifest.json").write_text(manifest_text)
    assert "belong to no saved result" in invoke_command(f"{SELECT_COMMAND} --overwrite").stderr
    assert Path("run/manifest.json").read_text() == manifest_text


def test_import_flag_registers_user_family_from_file(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_family.py").write_text(USER_FAMILY_SOURCE)
    Path("broken.py").write_text("\n1 / 0")
    assert_command_succeeds(f"{SELECT_COMMAND} --families OWN --import user_family.py")
    del sys.modules["user_family"]
    loglik = pc.load("run").scores.pivot(index="feature", columns="family", values="loglik")
    np.testing.assert_allclose(loglik["OWN"], loglik["PO"])
    listed_codes = [line.split()[0] for line in assert_command_succeeds("families").stdout.splitlines() if line]
    assert {"OWN", *registry.get_families()} <= set(listed_codes)
    assert "broken.py, line 2): ZeroDivisionError" in invoke_command("families --import broken.py").stderr


def test_demo_overwrites_previous_demo_and_writes_report():
    previous_result = pc.select_families(pc.example(), design="~ sex", out="perseo-demo", progress=False)
    Path("perseo-demo/report.html").write_text("earlier")
    assert assert_command_succeeds("demo").stdout.startswith(
        previous_result.summary().partition("Add what explains it")[0]
    )
    assert len(pd.read_csv("perseo-demo/best.tsv", sep="\t")) == 2000
    assert "2,000 features" in Path("perseo-demo/report.html").read_text("utf-8")


def test_version_flag_matches_pyproject():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert assert_command_succeeds("--version").stdout == f"perseo-cv, version {version}\n"


@pytest.mark.parametrize(
    "arguments", [["--version"], ["--help"], *([name, "--help"] for name in main.commands)], ids=" ".join
)
def test_help_and_version_do_not_import_numpy(arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "perseo_cv", *arguments], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "click" in imported_modules and "numpy" not in imported_modules


def test_cli_kind_names_match_kinds():
    assert tuple(KINDS) == KIND_NAMES


def test_package_exports_only_public_names():
    namespace = {}
    exec("from perseo_cv import *", namespace)
    assert {"select_families", "plots", "__version__"} <= set(dir(pc)) <= set(namespace)
    with pytest.raises(AttributeError, match="'perseo_cv' has no attribute 'select'"):
        pc.select  # noqa: B018
