"""The plots, layers and commands that are derived from the fitted distributions."""

import anndata
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import perseo_cv as pc
from perseo_cv.cli import main
from tests.helpers import simulate_counts

COUNT_MATRIX, SAMPLE_TABLE = simulate_counts(30)
COUNT_MATRIX.loc["zero"] = 0
NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE = simulate_counts(30, 2, prefix="new", seed=1)


@pytest.fixture(scope="module")
def result(select_families):
    return select_families(COUNT_MATRIX, SAMPLE_TABLE, "~ group * age", families=["NBI", "logLO"], cv=2)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_centiles_plot_matches_predicted_quantiles(result, ax):
    line = pc.plots.centiles(result, "g1", "age", by="group", quantiles=[0.9], ax=ax).lines[1]
    new_samples = pd.DataFrame({"group": "b", "age": line.get_xdata()})
    assert_allclose(line.get_ydata(), result.predict(new_samples, quantiles=0.9, features="g1")["q0.9"])


def test_by_group_plot_removes_other_variables(result, ax):
    points = pc.plots.by_group(result, "g1", "group", ax=ax).collections[0].get_offsets()
    assert_allclose(points[:, 1], result.normalise(remove="age", scale="original").loc["g1"])
    assert "no winner" in pc.plots.by_group(result, "zero", "group", ax=ax).get_title("left")


def test_pca_and_heatmap_plot_stabilised_matrix(result, ax):
    values = result.normalise()
    centred = values.sub(values.mean(axis=1), axis=0)
    scores = pc.plots.pca(values, SAMPLE_TABLE["age"][::-1], ax=ax).collections[-1].get_offsets()
    assert_allclose(np.linalg.norm(scores, axis=0), np.linalg.svd(centred)[1][:2])
    image = pc.plots.heatmap(result, "group", features=["g3"], ax=ax).images[0].get_array()
    assert_allclose(np.sort(image[0, :12]), np.sort(centred.loc["g3", SAMPLE_TABLE["group"] == "a"]))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda result: pc.plots.centiles(result, "g1", "group"), "plots.by_group"),
        (lambda result: pc.plots.by_group(result, "g1", "grp"), "Did you mean 'group'"),
        (lambda result: pc.plots.pca(result, components=(0, 1)), "two integers >= 1"),
        (lambda result: pc.plots.pca(COUNT_MATRIX, "group"), "by must be a Series"),
        (lambda result: pc.plots.heatmap(COUNT_MATRIX, remove="age"), "cannot be removed from a table"),
        (
            lambda result: result.annotate(anndata.AnnData(COUNT_MATRIX.T), layers={"z": COUNT_MATRIX.T}),
            "none of the features",
        ),
    ],
)
def test_invalid_plot_or_annotate_argument_raises_input_error(result, invalid_call, message):
    with pytest.raises(pc.InputError, match=message):
        invalid_call(result)


def test_annotate_aligns_layers_by_id(result):
    adata, values = anndata.AnnData(COUNT_MATRIX.T.iloc[::-1, ::-1].assign(other=1)), result.normalise()
    result.annotate(adata, layers={"normalised": values})
    layer = adata.to_df("perseo_normalised").T
    assert_allclose(layer.loc[COUNT_MATRIX.index, COUNT_MATRIX.columns], values)
    assert layer.loc["other"].isna().all()


def test_prediction_commands_match_result_methods(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result.save("run")
    NEW_COUNT_MATRIX.to_csv("new.tsv", sep="\t")
    NEW_SAMPLE_TABLE.assign(depth=[1, 2]).to_csv("new.csv")
    expected_tables = {
        "normalise run --remove age --scale original": result.normalise(remove="age", scale="original"),
        "normalise run --matrix new.tsv -s new.csv --feature g2": result.normalise(
            NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE, features="g2"
        ),
        "parameters run -s new.csv": result.parameters(NEW_SAMPLE_TABLE),
        "residuals run --matrix new.tsv -s new.csv": result.residuals(NEW_COUNT_MATRIX, NEW_SAMPLE_TABLE),
        "simulate run -s new.csv --seed 4 --size-factors depth": result.simulate(
            NEW_SAMPLE_TABLE, 4, size_factors=[1, 2]
        ),
    }
    for command, expected in expected_tables.items():
        outcome = CliRunner().invoke(main, f"{command} -j 1 -o out.parquet --overwrite", catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
        assert_allclose(pd.read_parquet("out.parquet").select_dtypes("number"), expected.select_dtypes("number"))
