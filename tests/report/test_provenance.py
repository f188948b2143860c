"""A report describes one run: it rejects another run's tables, and is deleted when its result is overwritten."""

import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import perseo_cv as pc
from perseo_cv.cli import main
from tests.report.helpers import get_embedded_data, get_feature_columns, parse_page

pytestmark = pytest.mark.slow


def test_report_rejects_test_table_from_different_data(write_report, cohorts, contrast_table, select_families):
    matrix, samples = cohorts[0]
    other_result = select_families(matrix.iloc[:, :-1], samples.iloc[:-1], "~ group", families=["NBI", "PO", "logLO"])
    with pytest.raises(pc.InputError, match="another run: its baseMean"):
        write_report(other_result, tests=contrast_table)


def test_report_rejects_test_table_from_different_winners(write_report, result, contrast_table):
    with pytest.raises(pc.InputError, match=r"another run: .* under the family"):
        write_report(result.reselect("bic"), tests=contrast_table)


def test_report_rejects_test_of_column_absent_from_design(write_report, cohorts, select_families):
    with_group, without_group = (select_families(*cohorts[0], design, families="NBI") for design in ("~ group", "~ 1"))
    with pytest.raises(pc.InputError, match="design does not have that column"):
        write_report(without_group, tests=with_group.test())


def test_report_rejects_test_table_from_run_with_different_scores(write_report, cohorts, select_families):
    first, second = (select_families(*cohorts[0], "~ group", families="NBI", rng=seed) for seed in (0, 1))
    with pytest.raises(pc.InputError, match="that run had different scores"):
        write_report(second, tests=first.test())


def test_report_accepts_saved_filtered_and_sorted_test_table(render_page, result, contrast_table, tmp_path):
    contrast_table.to_parquet(tmp_path / "tests.parquet")
    table = pd.read_parquet(tmp_path / "tests.parquet").query("pvalue < 0.5").sort_values("stat")
    displayed = np.array(get_feature_columns(render_page(result, tests=table))["stat"], float)
    np.testing.assert_allclose(displayed, table["stat"].reindex(result.features), rtol=1e-5)


def test_report_rejects_mismatched_or_empty_tables(write_report, result, contrast_table, validation_table):
    with pytest.raises(pc.InputError, match="this result lacks: other"):
        write_report(result, tests=contrast_table.rename({"g20": "other"}))
    with pytest.raises(pc.InputError, match="no rows"):
        write_report(result, tests=contrast_table.head(0))
    with pytest.raises(pc.InputError, match="other winners"):
        write_report(result, validation=validation_table.assign(family="PO"))
    with pytest.raises(pc.InputError, match=r"result\.validate\(\)"):
        write_report(result, validation=contrast_table)


@pytest.mark.usefixtures("write_report")
def test_commands_reject_tests_of_another_run_and_remove_stale_report(
    count_matrix, sample_table, tmp_path, monkeypatch
):
    def invoke_command(command):
        return CliRunner().invoke(main, [*shlex.split(command), "--n-jobs", "1"], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    count_matrix.to_csv("first.csv")
    (count_matrix + 1).to_csv("second.csv")
    sample_table.to_csv("samples.csv")
    select_template = "select {} -s samples.csv -d '~ group' --families NBI -o run"
    report_file = tmp_path / "run" / "report.html"
    for command in (
        select_template.format("first.csv"),
        "test run -o t.parquet",
        "report run --tests t.parquet --no-values",
    ):
        assert invoke_command(command).exit_code == 0
    assert get_embedded_data(parse_page(report_file))["values"] is None
    assert invoke_command(select_template.format("second.csv")).exit_code and report_file.exists()
    assert invoke_command(select_template.format("second.csv") + " --overwrite").exit_code == 0
    assert not report_file.exists()
    assert "comes from another run" in invoke_command("report run --tests t.parquet").stderr
    assert not report_file.exists()


def test_save_preserves_current_report_and_user_written_file(write_report, result, tmp_path):
    report_file = write_report(result)
    result.save(tmp_path)
    assert report_file.exists()
    report_file.write_text("<title>My own notes</title>")
    result.save(tmp_path, overwrite=True)
    assert report_file.read_text() == "<title>My own notes</title>"
