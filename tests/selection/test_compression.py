"""Single-cell counts: compressed (weighted) rows must give the same results as the uncompressed cells."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import perseo_cv as pc
from perseo_cv.data import sparse_transpose
from perseo_cv.fitting.compression import Strata
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.inference.hurdle import run_hurdle_test
from perseo_cv.learning.size_factor_solver import (
    ZeroTermQuadrature,
    solve_dense_size_factors,
    solve_sparse_size_factors,
)

N_CELLS = 900
SELECTION_DEFAULTS = {"n_jobs": -1}


@pytest.fixture(scope="module")
def cell_data():
    rng = np.random.default_rng(0)
    cell_ids, donor_indices = [f"c{i}" for i in rng.permutation(N_CELLS)], np.arange(N_CELLS) % 6
    cell_table = pd.DataFrame(
        {"donor": donor_indices.astype(str), "arm": np.where(donor_indices < 3, "a", "b")}, cell_ids
    )
    cell_table["type"] = rng.choice(["B", "T", "NK"], N_CELLS, p=[0.2, 0.7, 0.1])
    log_mean = (
        rng.normal(-1.5, 1.5, (40, 1)) + rng.normal(0, 0.2, (40, 6))[:, donor_indices] + rng.normal(0, 0.5, N_CELLS)
    )
    counts = rng.poisson(rng.gamma(2, np.exp(log_mean) / 2))
    counts[0], counts[1], counts[2] = (
        0,
        np.arange(N_CELLS) == 5,
        rng.poisson(30 * np.exp(log_mean[2] - log_mean[2].mean())),
    )
    counts[3] = rng.poisson(0.02, N_CELLS) + 500 * (np.arange(N_CELLS) == 7)
    return pd.DataFrame(counts, columns=cell_ids), cell_table


def run_with_and_without_compression(monkeypatch, run_analysis):
    compressed_output = run_analysis()
    with monkeypatch.context() as patch:
        patch.setattr("perseo_cv.study.study.MIN_SAMPLES_FOR_COMPRESSION", np.inf)
        return compressed_output, run_analysis()


@pytest.mark.parametrize(
    ("design", "options"),
    [
        ("~ arm + type", {"crps": True}),
        ("~ arm", {"groups": "donor", "cv": 3}),
        ("~ arm + (1 | donor)", {"families": ["NBI", "PO"], "cv": 3}),
        ("~ arm", {"sigma_design": "~ type", "families": ["NBI", "ZANBI", "GA"], "offset": None}),
        ("~ arm", {"families": ["PO", "NBI"], "shrinkage": 0}),
    ],
)
def test_compressed_data_give_same_scores_and_tests_as_uncompressed(
    select_families, cell_data, monkeypatch, design, options
):
    def run_analysis():
        result = select_families(*cell_data, design, **options)
        return result, result.test(["arm", "b", "a"], independent=True), result.plan.can_compress(result.study)

    (compressed, compressed_table, can_compress), (uncompressed, uncompressed_table, can_compress_when_disabled) = (
        run_with_and_without_compression(monkeypatch, run_analysis)
    )
    assert can_compress and not can_compress_when_disabled
    pd.testing.assert_frame_equal(compressed.scores, uncompressed.scores, rtol=1e-4, atol=1e-6 * N_CELLS)
    pd.testing.assert_frame_equal(compressed.best, uncompressed.best, rtol=1e-3, atol=1e-6 * N_CELLS)
    pd.testing.assert_frame_equal(compressed_table, uncompressed_table, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("depth_ratio", [1.0, 2.0])
@pytest.mark.parametrize(
    ("family", "design", "options"),
    [("ZINBI", "~ arm + type", {}), ("ZANBI", "~ arm", {}), ("ZINBI", "~ arm", {"groups": "donor"})],
)
def test_hurdle_test_uses_compressed_rows_and_equals_the_uncompressed_test(
    select_families, cell_data, monkeypatch, depth_ratio, family, design, options
):
    # The cells must outnumber the points of the depth grid in all strata, or binning would not compress them.
    rng, cell_table = np.random.default_rng(3), pd.concat([cell_data[1]] * 4, ignore_index=True).rename("c{}".format)
    is_treated = (cell_table["arm"] == "b").to_numpy()
    offset = pd.Series(rng.normal(0, 0.5, len(cell_table)) + np.log(depth_ratio) * is_treated, cell_table.index)
    counts = rng.poisson(rng.gamma(4, np.exp(rng.normal(0.5, 0.5, (20, 1)) + offset.to_numpy()) / 4))
    counts *= rng.random(counts.shape) > 0.6 + rng.normal(0, 0.05, (20, 1)) * is_treated
    is_compressed = []

    def record_chunk(data, *arguments):
        is_compressed.append(data.compressed is not None)
        return run_hurdle_test(data, *arguments)

    def run_analysis():
        matrix = pd.DataFrame(counts, columns=cell_table.index)
        result = select_families(matrix, cell_table, design, families=family, offset=offset, cv=3, **options)
        is_compressed.clear()
        return result.test(["arm", "b", "a"], independent=True), set(is_compressed)

    monkeypatch.setattr("perseo_cv.inference.differences.run_hurdle_test", record_chunk)
    (actual, actual_routes), (expected, expected_routes) = run_with_and_without_compression(monkeypatch, run_analysis)
    assert (actual_routes, expected_routes) == ({True}, {False})
    assert (expected["family"] == family).all() and expected["pvalue"].notna().all()
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-4)


def test_dominant_cell_is_reported_as_outlier(select_families, cell_data):
    table = select_families(*cell_data, "~ arm", families=["NBI"]).test(independent=True)
    assert table["outlier"].iloc[3] == cell_data[0].columns[7]


def test_scores_are_invariant_to_sparse_storage_and_cell_order(select_families, cell_data):
    counts, cell_table = cell_data
    order = np.random.default_rng(1).permutation(N_CELLS)
    dense_result = select_families(counts, cell_table, "~ type")
    sparse_result = select_families(sparse.csr_array(counts.iloc[:, order]), cell_table.iloc[order], "~ type")
    pd.testing.assert_frame_equal(dense_result.scores, sparse_result.scores, atol=1e-5)


def test_held_out_cell_does_not_change_compressed_training_data_of_its_fold(select_families, cell_data):
    counts, cell_table = cell_data
    changed_counts = counts.copy()
    changed_counts.iloc[4:, 0] += 9

    def build_training_rows(matrix):
        result = select_families(matrix, cell_table, "~ type")
        state = next(state for state in result.plan.fold_states if 0 in state.test)
        data = state.select_samples(result.study.get_chunk_for_fitting(np.arange(len(matrix)), True), "train")
        return np.array([data.y, data.offset, data.compressed.weight])

    np.testing.assert_array_equal(build_training_rows(counts), build_training_rows(changed_counts))


@pytest.mark.parametrize("offset_sd", [0.0, 0.5, 1.5])
@pytest.mark.parametrize("mean_count", [0.01, 0.5, 40.0, 1e6])
def test_weighted_sums_over_compressed_rows_equal_sums_over_cells(offset_sd, mean_count):
    rng = np.random.default_rng(2)
    offset, labels = rng.normal(0, offset_sd, 5000), rng.integers(0, 3, 5000)
    counts, sample_indices = rng.poisson(mean_count * np.exp(offset), (2, 5000)).astype(float), np.arange(1000, 5000)
    data = Strata.from_labels(labels, offset, sample_indices).compress_counts(sparse.csr_array(counts), {})

    def compute_term(y, offset, label):
        return (label + 1) * (np.log1p(y) * offset - np.logaddexp(0, offset + label))

    assert (data.compressed.weight >= 0).all()
    assert mean_count > 1 or data.y.shape[1] < 1500
    actual = data.apply_weights(compute_term(data.y, data.offset, labels[data.compressed.sample_indices])).sum(axis=1)
    np.testing.assert_allclose(actual, compute_term(counts, offset, labels)[:, sample_indices].sum(axis=1), rtol=1e-9)


def test_sparse_size_factor_solver_matches_dense_solver():
    rng = np.random.default_rng(3)
    mean_abundances, dispersions = rng.lognormal(-1, 2.5, 500), rng.lognormal(-2, 1.5, 500)
    y = (
        rng.poisson(mean_abundances * rng.lognormal(0, 1.5, (60, 1)))
        * (rng.random((60, 500)) < rng.random((60, 1)))
        * 1.0
    )
    sparse_counts = sparse.csr_array(y)
    actual = solve_sparse_size_factors(
        sparse_counts.indptr,
        sparse_counts.indices,
        sparse_counts.data,
        mean_abundances,
        dispersions,
        ZeroTermQuadrature.from_reference(mean_abundances, dispersions),
    )
    np.testing.assert_allclose(actual, solve_dense_size_factors(y, mean_abundances, dispersions, 1.0), atol=1e-8)


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, np.array])
@pytest.mark.parametrize("layer", [None, "counts", "raw"])
def test_h5ad_is_read_correctly_in_blocks(cell_data, tmp_path, monkeypatch, layout, layer):
    monkeypatch.setattr(sparse_transpose, "_BLOCK_ENTRIES", 150)
    counts, cell_table = cell_data
    cell_by_gene = counts.to_numpy(np.float32).T
    adata = anndata.AnnData(layout(cell_by_gene), cell_table, layers={"counts": layout(2 * cell_by_gene)})
    adata.raw = anndata.AnnData(layout(3 * cell_by_gene))
    adata.write_h5ad(tmp_path / "cells.h5ad")
    values = sparse.csr_array(pc.read(tmp_path / "cells.h5ad", layer=layer).values)
    np.testing.assert_array_equal(values.toarray(), cell_by_gene.T * {None: 1, "counts": 2, "raw": 3}[layer])
    np.testing.assert_array_equal(
        sparse.vstack(list(sparse_transpose.iter_transposed_blocks(values))).toarray(), values.toarray().T
    )


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("corruption", ["obs", "index"])
def test_corrupt_h5ad_raises_input_error(cell_data, tmp_path, layout, corruption):
    counts, cell_table = cell_data
    anndata.AnnData(layout(counts.to_numpy(float).T), cell_table).write_h5ad(tmp_path / "cells.h5ad")
    with h5py.File(tmp_path / "cells.h5ad", "a") as file:
        if corruption == "obs":
            anndata.io.write_elem(file, "obs", cell_table[5:])
        else:
            file["X/indices"][3] = 9999
    with pytest.raises(pc.InputError, match="895 cells" if corruption == "obs" else "indices"):
        pc.read(tmp_path / "cells.h5ad")


def test_small_donor_effects_in_many_cells_raise_input_error_unless_grouped_by_donor(select_families):
    rng = np.random.default_rng(4)
    donor_indices = np.arange(12_000) % 24
    cell_table = pd.DataFrame({"donor": donor_indices.astype(str), "arm": np.where(donor_indices < 12, "a", "b")})
    cell_table["dose"] = np.where(np.arange(12_000) < 6000, "low", "high")
    cell_table["library"] = cell_table["donor"] + cell_table["dose"]
    counts = rng.poisson(0.5 * np.exp(rng.normal(0, 0.08, (100, 24))[:, donor_indices]))
    options = {"families": ["NBI"], "cv": 2}
    with pytest.raises(pc.InputError, match="'donor' has 24 groups"):
        select_families(counts, cell_table, "~ arm", **options).test()
    assert select_families(counts, cell_table, "~ dose", groups="donor", **options).test()["padj"].min() > 0.05


def test_finite_interval_count_is_exact_despite_rounding_in_compressed_weights(select_families, cell_data):
    result = select_families(*cell_data, "~ type", families="LOGNO", cv=None, criterion="bic")
    compressed_data = result.plan.full_state.select_samples(
        result.study.get_chunk_for_fitting(np.arange(40), True), "train"
    )
    [regression] = TrainingSet(compressed_data).build_regressions(result.plan.candidates[0])
    np.testing.assert_array_equal(regression.response.n_finite_intervals, (cell_data[0] > 0).sum(axis=1))
