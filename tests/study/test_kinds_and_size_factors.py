"""End-to-end tests of kind inference and size factors on easily misread input. The data in files/ are synthetic."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import perseo_cv as pc
from perseo_cv.errors import InputError
from perseo_cv.study.study import prepare_study

FILES_DIRECTORY = Path(__file__).parent / "files"
CONVENTIONAL_FAMILIES = {"count": "NBI", "positive": "LOGNO", "real": "NO"}
SELECTION_DEFAULTS = {"design": "~ group", "cv": None, "criterion": "aic"}


def read_example(name):
    return pc.read(next((FILES_DIRECTORY / name).glob("matrix.*")), samples=FILES_DIRECTORY / name / "samples.csv")


def infer_conventional_family(matrix, samples=None, **options):
    """Return the conventional family for the kind that `prepare_study` assigns to `matrix`."""
    return CONVENTIONAL_FAMILIES[prepare_study(matrix, samples, cv=None, **options).kind.name]


def compute_group_contrast(result):
    return result.test(["group", "b", "a"])


def list_significant_features(result):
    table = compute_group_contrast(result)
    return list(table.index[table["padj"] < 0.05])


@pytest.mark.parametrize("name", ["log2_plus_one", "logged_with_zero_for_missing"])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_logged_values_with_zeros_are_not_logged_again(select_families, name, container):
    dataset = read_example(name)
    values = container(dataset.values)
    result = select_families(values, dataset.samples, families=infer_conventional_family(values, dataset.samples))
    np.testing.assert_allclose(compute_group_contrast(result)["log2FoldChange"][:5], 2, atol=0.45)
    assert result.size_factors is None


def test_zero_is_missing_persists_after_loading_and_in_new_samples(select_families, tmp_path):
    dataset = read_example("logged_with_zero_for_missing")
    select_families(dataset, families=infer_conventional_family(dataset)).save(tmp_path)
    result, n_observed = pc.load(tmp_path, progress=False), (dataset.matrix > 0).sum(axis=1).tolist()
    assert result.best["n"].tolist() == n_observed and "taken as missing" in " ".join(result.summary().split())
    assert (
        result.validate(dataset.matrix.add_prefix("new"), dataset.samples.rename("new{}".format))["n"].tolist()
        == n_observed
    )
    declared_real = select_families(dataset, families=infer_conventional_family(dataset, kind="real"), kind="real")
    assert (declared_real.best["n"] == 12).all()


def test_logged_anndata_error_names_the_layer_with_counts(count_matrix, sample_table, tmp_path):
    adata = anndata.AnnData(np.log1p(count_matrix.T), obs=sample_table, uns={"log1p": {}})
    assert prepare_study(adata).kind.name == "real"
    adata.raw = anndata.AnnData(pd.concat([count_matrix, count_matrix.iloc[:2].rename("more {}".format)]).T)
    with pytest.raises(InputError, match="layer='raw'"):
        prepare_study(adata)
    assert prepare_study(adata, layer="raw").dataset.values.shape == (62, 24)
    adata.layers["counts"] = count_matrix.T.to_numpy()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    with pytest.raises(InputError, match="layer='counts'"):
        pc.read(tmp_path / "cells.h5ad")
    assert prepare_study(adata, layer="counts").kind.name == "count"
    assert prepare_study(adata, kind="real").kind.name == "real"
    adata.X = adata.layers["counts"]
    assert prepare_study(adata).kind.name == "count"


def test_length_scaled_counts_of_unequal_depth_give_no_false_positives(select_families):
    dataset = read_example("fractional_counts")
    assert list_significant_features(select_families(dataset, families=infer_conventional_family(dataset))) == []
    counts = dataset.matrix.round()
    rounded = select_families(counts, dataset.samples, families=infer_conventional_family(counts, dataset.samples))
    assert rounded.study.kind.name == "count" and list_significant_features(rounded) == []


def test_unequal_loading_gives_no_false_positives_and_is_reported(select_families, sample_table, tmp_path):
    rng = np.random.default_rng(0)
    intensities = pd.DataFrame(
        rng.lognormal(14, 2, (1000, 1)) * rng.lognormal(0, 0.2, (1000, 24)), columns=sample_table.index
    )
    loading = np.repeat([1, 1.4], 12)
    scaled = intensities * loading
    result = select_families(scaled, sample_table, families=infer_conventional_family(scaled, sample_table))
    assert list_significant_features(result) == [] and "group (1.4-fold)" in " ".join(result.summary().split())
    np.testing.assert_allclose(result.size_factors[sample_table.index], loading / np.sqrt(1.4), rtol=0.03)
    result.save(tmp_path)
    saved_table = pd.read_csv(tmp_path / "size_factors.tsv", sep="\t", index_col="sample")
    pd.testing.assert_series_equal(saved_table["size_factor"], result.size_factors)
    family = infer_conventional_family(intensities, sample_table)
    select_families(intensities, sample_table, families=family, offset=None).save(tmp_path, overwrite=True)
    assert not (tmp_path / "size_factors.tsv").exists()
    assert "follow the design" not in select_families(intensities, sample_table, families=family).summary()


def test_integer_intensities_are_inferred_as_positive():
    assert read_example("fragpipe").kind == "positive"


@pytest.mark.parametrize("shift", [0, 0.3])
@pytest.mark.parametrize("kind", ["auto", "positive"])
def test_percentages_get_no_size_factors(select_families, shift, kind):
    dataset = read_example("percent_methylation")
    percentages = dataset.matrix - shift
    family = infer_conventional_family(percentages, dataset.samples, kind=kind)
    result = select_families(percentages, dataset.samples, families=family, kind=kind)
    assert result.size_factors is None and list_significant_features(result) == list(dataset.features[:60])


def test_relative_abundances_get_no_size_factors(count_matrix):
    assert not prepare_study(read_example("prevalence_relative_abundance")).has_size_factors
    assert not prepare_study(100 * count_matrix / count_matrix.sum()).has_size_factors
    assert not prepare_study(count_matrix / count_matrix.sum(), kind="positive").has_size_factors


@pytest.mark.parametrize(("name", "family"), [("bloom_sparse_counts", "ZINBI"), ("small_panel", "NBI")])
def test_single_dominant_feature_is_the_only_significant_one(select_families, name, family):
    assert list_significant_features(select_families(read_example(name), families=family)) == ["g0"]


def test_offset_on_the_wrong_scale_is_rejected():
    dataset = read_example("offset_not_logged")
    with pytest.raises(InputError, match=r"contradicts the samples' totals.*not logged"):
        prepare_study(dataset, offset="reads_millions")
    assert prepare_study(dataset, offset=np.log(dataset.samples["reads_millions"])).user_offset is not None
    matrix = dataset.matrix * np.arange(1, 13)
    totals = matrix.sum()
    for invalid_offset, message in (
        (totals / totals.mean(), "not logged"),
        (np.log2(totals), "base 2"),
        (np.log10(totals), "base 10"),
    ):
        with pytest.raises(InputError, match=message):
            prepare_study(matrix, offset=invalid_offset)
    spike_ins = np.random.default_rng(0).normal(10, 1, 12)
    for valid_offset in (np.log(totals), spike_ins):
        assert prepare_study(matrix, offset=valid_offset).user_offset is not None


def test_levels_that_differ_only_in_case_or_whitespace_are_rejected(count_matrix, sample_table):
    with pytest.raises(InputError, match="'Control' and 'control'"):
        prepare_study(read_example("level_spelling"), design="~ group")
    sample_table.loc["s0", ["group", "donor"]] = "a ", "D0"
    with pytest.raises(InputError, match="'a' and 'a '"):
        prepare_study(count_matrix, sample_table, "~ C(group, Treatment('a'))")
    with pytest.raises(InputError, match="'D0' and 'd0'"):
        prepare_study(count_matrix, sample_table, groups="donor")
    genotypes = sample_table.assign(genotype=np.resize(["AA", "Aa", "aa"], 24))
    assert len(prepare_study(count_matrix, genotypes, "~ C(genotype)").designs["mu"].columns) == 3
