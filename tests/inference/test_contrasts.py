"""The equivalent forms of a hypothesis in `Result.test`, and the invariances of its table."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from statsmodels.stats.multitest import multipletests

import perseo_cv as pc
from perseo_cv.errors import InputError

SELECTION_DEFAULTS = {"design": "~ group + age"}
NUMERIC_COLUMNS = ["baseMean", "log2FoldChange", "lfcSE", "stat", "pvalue", "padj", "lfcLow", "lfcHigh"]


def assert_tables_close(actual, expected, columns=NUMERIC_COLUMNS):
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-3, atol=1e-4)


def test_equivalent_contrast_forms_give_the_same_table(select_families, count_matrix, sample_table):
    result = select_families(count_matrix, sample_table)
    expected = result.test(["group", "b", "a"])
    assert list(expected.columns[:8]) == [*NUMERIC_COLUMNS[:6], "family", "status"]
    assert expected["family"].tolist() == result.best["family"].tolist()
    assert (expected.attrs["label"], expected.attrs["scale"]) == ("group: b vs a", "log2 fold change")
    for contrast in ("group", ["group"], "group[T.b]", [0, 1, 0], np.array([0.0, 1, 0]), {"group[T.b]": 1}):
        assert_tables_close(result.test(contrast), expected)
    assert_tables_close(result.test(term="group"), expected)
    reversed_table = result.test(["group", "a", "b"])
    assert_tables_close(-reversed_table[["log2FoldChange", "stat"]], expected, ["log2FoldChange", "stat"])


def test_pairwise_contrasts_are_stacked_and_adjusted_separately(select_families, count_matrix, sample_table):
    count_matrix.iloc[:10, ::3] *= 3
    result = select_families(count_matrix, sample_table, "~ arm")
    stacked_table = result.test()
    assert stacked_table["contrast"].value_counts().tolist() == [60] * 3
    for _, pair_table in stacked_table.groupby("contrast"):
        np.testing.assert_allclose(pair_table["padj"], stats.false_discovery_control(pair_table["pvalue"]))
    single_pair_table = stacked_table[stacked_table["contrast"] == "arm: non responder vs KO_vs_WT"]
    assert_tables_close(single_pair_table, result.test(["arm", "non responder", "KO_vs_WT"]))


def test_adjust_sets_padj_and_level_sets_confidence_limits(select_families, count_matrix, sample_table):
    count_matrix.iloc[0], count_matrix.iloc[1, 12:] = 0, count_matrix.iloc[1, 12:] * 2
    result = select_families(count_matrix, sample_table)
    test_table = result.test("group", adjust="bonferroni", level=0.5)
    np.testing.assert_allclose(test_table["padj"], np.minimum(59 * test_table["pvalue"], 1))
    assert ((test_table["lfcLow"] > 0) | (test_table["lfcHigh"] < 0)).equals(test_table["pvalue"] < 0.5)
    tested_pvalues = test_table["pvalue"].dropna()
    np.testing.assert_allclose(
        result.test("group", adjust="sidak")["padj"].dropna(), multipletests(tested_pvalues, method="sidak")[1]
    )
    np.testing.assert_array_equal(result.test("group", adjust=None)["padj"], test_table["pvalue"])


@pytest.mark.parametrize("groups", [None, "donor"])
@pytest.mark.parametrize(
    "designs",
    [
        ("~ group + arm + age", "~ 0 + arm + I(age * 1000) + C(group, Treatment('b'))"),
        ("~ group * arm", "~ C(arm, Sum) * C(group, Treatment('b'))"),
    ],
)
def test_results_are_invariant_to_factor_coding_and_term_order(
    select_families, count_matrix, sample_table, designs, groups
):
    first, second = (
        select_families(count_matrix, sample_table, design, groups=groups, criterion="bic") for design in designs
    )
    assert_tables_close(first.test(["group", "b", "a"]), second.test(["group", "b", "a"]))
    assert_tables_close(first.test(term="arm"), second.test(term="arm"))
    assert first.test(["group", "b", "a"])["pvalue"].notna().all()


def test_results_are_invariant_to_chunks_sample_order_sparse_storage_and_saving(
    select_families, count_matrix, sample_table, tmp_path
):
    result = select_families(count_matrix, sample_table)
    expected = result.test("group")
    assert_tables_close(select_families(count_matrix, sample_table, chunk_size=7).test("group"), expected)
    assert_tables_close(select_families(count_matrix.iloc[:, ::-1], sample_table).test("group"), expected)
    sparse_matrix = pd.DataFrame.sparse.from_spmatrix(
        sparse.csr_array(count_matrix.to_numpy()), count_matrix.index, count_matrix.columns
    )
    assert_tables_close(select_families(sparse_matrix, sample_table).test("group"), expected)
    result.save(tmp_path / "run")
    assert_tables_close(pc.load(tmp_path / "run").test("group"), expected)


def test_one_versus_rest_equals_numeric_contrast_and_joint_test_rejects_threshold(
    select_families, count_matrix, sample_table
):
    result = select_families(count_matrix, sample_table, "~ 0 + C(arm)")
    test_table = result.test(["arm", "KO_vs_WT", None])
    assert test_table.attrs["label"] == "arm: KO_vs_WT vs the rest"
    assert_tables_close(test_table, result.test([-0.5, 1, -0.5]))
    with pytest.raises(InputError, match="joint test"):
        result.test(term="arm", threshold=1)


def test_contrast_in_an_interaction_is_averaged_over_the_other_factor_and_labelled(
    select_families, label_matrix, sample_table, rng
):
    y = (
        rng.normal(0, 0.01, (3, 24))
        + 6.0 * ((sample_table["group"] == "b") & (sample_table["arm"] == "KO_vs_WT")).to_numpy()
    )
    result = select_families(label_matrix(y), sample_table, "~ arm * group", families="NO")
    averaged, at_reference = result.test(["group", "b", "a"]), result.test("group[T.b]")
    assert averaged.attrs["label"] == "group: b vs a, averaged over arm"
    np.testing.assert_allclose(averaged["log2FoldChange"], 2, atol=0.03)
    np.testing.assert_allclose(at_reference["log2FoldChange"], 0, atol=0.03)


def test_table_includes_annotation_and_annotate_writes_columns_per_contrast(
    select_families, count_matrix, sample_table, tmp_path
):
    anndata = pytest.importorskip("anndata")
    var = pd.DataFrame({"symbol": [f"S{i}" for i in range(60)], "status": "known"}, count_matrix.index)
    adata = anndata.AnnData(count_matrix.T.to_numpy(), sample_table, var)
    result = select_families(adata, None, "~ arm")
    stacked_table = result.test()
    assert stacked_table.loc["g7", ["symbol", "status", "status_annotation"]].iloc[0].tolist() == ["S7", "ok", "known"]
    result.annotate(adata, stacked_table)
    for label, contrast_table in stacked_table.groupby("contrast"):
        np.testing.assert_array_equal(adata.var[f"perseo_padj ({label})"], contrast_table["padj"])
    assert not adata.var.columns.str.contains("perseo_symbol").any()
    adata.write_h5ad(tmp_path / "out.h5ad")


def test_numeric_levels_are_accepted_only_for_a_categorical_term(select_families, count_matrix, sample_table):
    sample_table["dose"] = [1, 2, 3] * 8
    assert (
        select_families(count_matrix, sample_table, "~ C(dose)").test(["dose", 3, 1]).attrs["label"] == "dose: 3 vs 1"
    )
    with pytest.raises(InputError, match=r"C\(dose\)"):
        select_families(count_matrix, sample_table, "~ dose").test(["dose", 3, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "The design has group, age"),
        ({"contrast": "grup"}, "Did you mean 'group'"),
        ({"contrast": ["group", "b", "c"]}, "Choose from: a, b"),
        ({"contrast": ["group", "b", "b"]}, "with itself"),
        ({"contrast": ["arm", "b", "a"]}, "Unknown column of the design"),
        ({"contrast": ["group", "b"]}, "contrast must be"),
        ({"contrast": [0, 1]}, "one finite weight per coefficient.*has 3 coefficients"),
        ({"contrast": [0, 0, 0]}, "not all zero"),
        ({"contrast": {"b": 1}}, "Unknown coefficient"),
        ({"term": "sex"}, "Unknown term"),
        ({"contrast": "group", "term": "age"}, "not both"),
        ({"contrast": "group", "parameter": "sigma"}, "with a sigma_design"),
        ({"contrast": "group", "adjust": "storey"}, "Unknown adjustment"),
        ({"contrast": "group", "threshold": -1}, "threshold must be a finite number >= 0"),
        ({"contrast": "group", "level": 95}, "between 0 and 1"),
    ],
)
def test_invalid_test_arguments_raise_input_error(select_families, count_matrix, sample_table, options, message):
    with pytest.raises(InputError, match=message):
        select_families(count_matrix[:3], sample_table, families=["NBI"]).test(**options)
