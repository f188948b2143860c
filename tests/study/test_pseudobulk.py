import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import sparse

import perseo_cv as pc
from perseo_cv.cli import main


@pytest.fixture
def cell_table(sample_table):
    return sample_table.assign(donor=np.arange(24) // 6, cell_type=["T", "B"] * 12)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_pseudobulk_matches_pandas_sums_without_integer_overflow(select_families, count_matrix, cell_table, container):
    counts = (count_matrix + 100).clip(upper=255)
    sums = pc.pseudobulk(container(counts.to_numpy(np.uint8)), cell_table, by=["donor", "cell_type"], kind="count")
    np.testing.assert_array_equal(sums.values, counts.T.groupby([cell_table["donor"], cell_table["cell_type"]]).sum().T)
    assert sums.sample_ids[:3].tolist() == ["0_B", "0_T", "1_B"]
    assert sums.samples.loc["3_T"].to_dict() == {"group": "b", "donor": 3, "cell_type": "T", "n_cells": 3}
    assert select_families(sums, design="~ group + cell_type").test("group")["pvalue"].notna().all()


def test_pseudobulk_drops_unlabelled_cells_with_a_warning(count_matrix, cell_table):
    cell_table.loc["s0", "cell_type"] = None
    with pytest.warns(pc.InputWarning, match="cell_type for s0"):
        assert pc.pseudobulk(count_matrix, cell_table, by="cell_type").samples["n_cells"].tolist() == [12, 11]


def test_pseudobulk_rejects_logged_values_and_unknown_columns(count_matrix, cell_table):
    with pytest.raises(pc.InputError, match="sum of raw counts"):
        pc.pseudobulk(np.log1p(count_matrix) - 4, cell_table, by="donor")
    with pytest.raises(pc.InputError, match="Did you mean 'donor'"):
        pc.pseudobulk(count_matrix, cell_table, by="donr")


def test_pseudobulk_command_output_is_valid_input_for_select(count_matrix, cell_table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count_matrix.to_csv("cells.csv")
    cell_table.to_csv("obs.csv")
    for command in (
        "pseudobulk cells.csv -s obs.csv --by donor,cell_type --out sums.tsv --out-samples samples.tsv",
        "select sums.tsv -s samples.tsv --design ~C(donor) --out run",
        "test run donor 1 --rest --threshold 0.5 --out test.tsv",
    ):
        cli_result = CliRunner().invoke(main, command.split())
        assert cli_result.exit_code == 0, cli_result.output
    expected = pc.load("run").test(["donor", 1, None], threshold=0.5)
    np.testing.assert_allclose(pd.read_csv("test.tsv", sep="\t")["pvalue"], expected["pvalue"])
    np.testing.assert_array_equal(
        pc.read("sums.tsv").values, pc.pseudobulk(count_matrix, cell_table, by=["donor", "cell_type"]).values
    )
