import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError
from perseo_cv.study.cohorts import build_cohort, reject_leakage
from perseo_cv.study.study import prepare_study
from tests.helpers import compute_offset, learn_fixed_prior_states

FEATURE_INDICES = np.arange(60)


def add_sample_id_prefix(count_matrix, sample_table):
    return count_matrix.add_prefix("new_"), sample_table.add_prefix("new_", axis=0)


def test_counts_are_rounded_in_the_chunk_and_not_in_the_input(count_matrix):
    estimated_counts = count_matrix.astype(float)
    estimated_counts.iloc[:20] += 0.4
    study = prepare_study(estimated_counts)
    np.testing.assert_array_equal(study.get_chunk(FEATURE_INDICES).y, count_matrix)
    assert estimated_counts.iloc[0, 0] == count_matrix.iloc[0, 0] + 0.4
    assert "480 values" in study.notes[1]


@pytest.mark.parametrize("has_offset_matrix", [False, True])
def test_unpickled_chunk_subset_equals_a_directly_built_chunk(count_matrix, has_offset_matrix):
    study = prepare_study(
        count_matrix.iloc[:15].where(count_matrix > 15), offset=np.log1p(count_matrix) if has_offset_matrix else "auto"
    )
    chunk, fold_state = pickle.loads(pickle.dumps((study.get_chunk([9, 2, 5]), learn_fixed_prior_states(study)[2])))
    subset, expected = chunk.select_features(np.array([2, 0])), study.get_chunk([5, 9])
    assert subset.y.flags.c_contiguous and compute_offset(subset, fold_state).shape == (
        2 if has_offset_matrix else 1,
        24,
    )
    np.testing.assert_equal(
        (subset.y, compute_offset(subset, fold_state)), (expected.y, compute_offset(expected, fold_state))
    )


def test_mass_points_depend_on_the_kind_and_the_boundary_values(count_matrix):
    def has_mass_at_zero_and_one(matrix):
        study = prepare_study(matrix)
        return 0 in study.mass_points, 1 in study.mass_points

    count_matrix.iloc[0, 0] = 0
    assert has_mass_at_zero_and_one(count_matrix) == (False, False)
    assert has_mass_at_zero_and_one(count_matrix * np.pi) == (True, False)
    assert has_mass_at_zero_and_one(count_matrix / count_matrix.max()) == (True, True)
    assert has_mass_at_zero_and_one((count_matrix + 1) / 1000) == (False, False)


def test_every_form_of_trials_is_aligned_with_the_matrix(count_matrix, sample_table):
    trials = count_matrix + np.arange(24) + 1
    adata = anndata.AnnData(count_matrix.T, layers={"coverage": trials.to_numpy().T})
    tables = [trials.iloc[::-1, ::-1], trials.T, trials.assign(gene_name="x"), as_dataset(trials.iloc[::-1])]
    tables += [trials.reset_index(), anndata.AnnData(trials.T.iloc[::-1])]
    arrays = [trials.to_numpy(), sparse.csr_array(trials.to_numpy())]
    for matrix, trials_argument in [
        *((count_matrix, trials_argument) for trials_argument in tables + arrays),
        (adata, "coverage"),
    ]:
        np.testing.assert_array_equal(
            prepare_study(matrix, trials=trials_argument).get_chunk(FEATURE_INDICES).trials, trials
        )
    sample_table["n"] = 500 + np.arange(24)
    tables = [
        sample_table[["n"]].iloc[::-1],
        sample_table[["n"]].T,
        as_dataset(sample_table[["n"]]),
        sample_table[["n"]].to_numpy(),
    ]
    for trials_argument in (
        "n",
        sample_table.n.iloc[::-1],
        sample_table.n.to_numpy(),
        sample_table.n.to_dict(),
        *tables,
    ):
        np.testing.assert_array_equal(
            prepare_study(count_matrix, sample_table, trials=trials_argument).get_chunk([3, 4]).trials,
            [sample_table.n, sample_table.n],
        )


@pytest.mark.parametrize(
    "options",
    [
        {"design": np.vander(np.arange(24.0), 2)},
        {"groups": np.arange(24) // 2},
        {"cv": [1, 2, 3] * 8},
        {"offset": np.arange(24) / 24},
        {"trials": np.arange(24) + 999},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_without_ids_are_rejected_if_sample_orders_differ(count_matrix, sample_table, options):
    prepare_study(count_matrix, sample_table, **options)
    prepare_study(as_dataset(count_matrix, sample_table.iloc[::-1]), **options)
    with pytest.raises(InputError, match=f"different orders, and {next(iter(options))} came"):
        prepare_study(count_matrix, sample_table.iloc[::-1], **options)


def test_single_sample_and_samples_in_rows_raise_specific_errors(count_matrix, sample_table):
    with pytest.raises(InputError, match="single sample, s0"):
        prepare_study(count_matrix[["s0"]])
    with pytest.raises(InputError, match="samples_in_rows=True"):
        prepare_study(count_matrix.T.join(sample_table), design="~ group")


def test_trials_array_follows_the_orientation_of_a_square_matrix(count_matrix, sample_table):
    count_matrix = count_matrix.iloc[:24]
    study = prepare_study(count_matrix.T, sample_table, trials=count_matrix.T.to_numpy() + 1)
    np.testing.assert_array_equal(study.get_chunk(np.arange(24)).trials, count_matrix + 1)


def test_zero_or_missing_trials_make_the_value_missing(count_matrix):
    count_matrix.iloc[0, 0] = 0
    trials = 2.0 * count_matrix
    trials.iloc[0, 1] = np.nan
    assert np.isnan(prepare_study(count_matrix, trials=trials).get_chunk([0]).y[0]).nonzero()[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 20}, "exceed their trials, such as g0 in s0"),
        ({"trials": 999.5}, "whole numbers"),
        ({"trials": np.ones((3, 3))}, "shape"),
        ({"trials": 999, "kind": "count"}, "binomial"),
        ({"kind": "binomial"}, "need trials"),
        ({"trials": 999, "offset": 1.0}, "no meaning"),
        ({"offset": np.full(24, 2e6)}, "log scale"),
        ({"offset": [0] * 23 + [np.nan]}, "in s23"),
        ({"offset": pd.Series(np.zeros(24))}, "None of the samples"),
        ({"offset": "group"}, "only numbers"),
    ],
)
def test_invalid_trials_and_offsets_are_rejected(count_matrix, sample_table, options, message):
    with pytest.raises(InputError, match=message):
        prepare_study(count_matrix, sample_table, **options)


@pytest.mark.parametrize("n_features", [60, 15])
def test_cohort_has_the_same_encoding_as_the_training_samples(count_matrix, sample_table, n_features):
    count_matrix = count_matrix.iloc[:n_features]
    study = prepare_study(count_matrix, sample_table, "~ group + bs(age, df=4)")
    cohort = build_cohort(study, *add_sample_id_prefix(count_matrix.iloc[::-1, 12:15], sample_table))
    cohort_chunk = cohort.get_chunk(FEATURE_INDICES[:n_features])
    training_chunk = study.get_chunk(FEATURE_INDICES[:n_features])
    np.testing.assert_array_equal(cohort_chunk.y, training_chunk.y[:, 12:15])
    np.testing.assert_allclose(
        compute_offset(cohort_chunk, learn_fixed_prior_states(study)[0].apply_to_cohort(cohort, study)),
        compute_offset(training_chunk, learn_fixed_prior_states(study)[0])[:, 12:15],
        atol=1e-12,
    )
    np.testing.assert_allclose(cohort.designs["mu"].values, study.designs["mu"].matrix[12:15], atol=1e-12)
    reject_leakage(study, cohort)


@pytest.mark.parametrize("n_features", [60, 15])
@pytest.mark.parametrize("dtype", [int, pd.SparseDtype(int, 0)])
def test_cohort_size_factors_are_unaffected_by_absent_and_novel_features(count_matrix, n_features, dtype):
    profile = np.append(5000, np.arange(1, n_features) * 10)
    count_matrix = pd.DataFrame(
        np.outer(profile, np.arange(1, 25)), count_matrix.index[:n_features], count_matrix.columns
    )
    study = prepare_study(count_matrix)
    cohort_matrix = pd.concat([count_matrix.iloc[::2], count_matrix.iloc[:1].set_axis(["novel"]) * 100]).astype(dtype)
    cohort = build_cohort(study, cohort_matrix)
    chunk = cohort.get_chunk(FEATURE_INDICES[:n_features])
    assert np.isnan(chunk.y[1::2]).all()
    np.testing.assert_allclose(
        compute_offset(chunk, learn_fixed_prior_states(study)[0].apply_to_cohort(cohort, study)),
        compute_offset(study.get_chunk(FEATURE_INDICES[:n_features]), learn_fixed_prior_states(study)[0]),
        atol=1e-3,
    )
    assert "g1, g3" in cohort.dataset.notes[0] and "novel" in cohort.dataset.notes[1]


def test_cohort_without_a_matrix_has_a_design_but_no_values_or_offset(count_matrix, sample_table):
    study = prepare_study(count_matrix, sample_table, "~ group")
    cohort = build_cohort(study, None, pd.DataFrame({"group": ["b"]}))
    assert cohort.designs["mu"].values.tolist() == [[1, 1]]
    assert np.isnan(cohort.get_chunk(FEATURE_INDICES).y).all()
    cohort_state = learn_fixed_prior_states(study)[0].apply_to_cohort(cohort, study)
    assert compute_offset(cohort.get_chunk(FEATURE_INDICES), cohort_state) is None


def test_cohort_reads_its_offset_from_the_same_column_as_training(count_matrix, sample_table):
    study = prepare_study(count_matrix, sample_table.assign(size=1.0), offset="size")
    cohort = build_cohort(study, count_matrix, sample_table.assign(size=2.0))
    cohort_state = learn_fixed_prior_states(study)[0].apply_to_cohort(cohort, study)
    assert compute_offset(cohort.get_chunk([0]), cohort_state).tolist() == [[2] * 24]


def test_build_cohort_rejects_incompatible_input(count_matrix, sample_table):
    study = prepare_study(count_matrix, sample_table, "~ group + age")
    cases = {
        "not in the training samples: c": lambda: build_cohort(study, count_matrix, sample_table.replace({"b": "c"})),
        "lacks required columns: age": lambda: build_cohort(study, count_matrix, sample_table.drop(columns="age")),
        "'age' must be numeric": lambda: build_cohort(study, count_matrix, sample_table.assign(age="old")),
        "raw counts": lambda: build_cohort(study, count_matrix * np.pi, sample_table),
        "negative": lambda: build_cohort(study, -count_matrix, sample_table),
        "none of the training features": lambda: build_cohort(
            study, count_matrix.add_prefix("x", axis=0), sample_table
        ),
        "Omit offset": lambda: build_cohort(study, count_matrix, sample_table, offset=0.0),
        "Pass offset": lambda: build_cohort(prepare_study(count_matrix, offset=np.zeros(24)), count_matrix),
        "Pass trials": lambda: build_cohort(prepare_study(count_matrix, trials=999), count_matrix),
    }
    for message, call in cases.items():
        with pytest.raises(InputError, match=message):
            call()


def test_reject_leakage_raises_for_shared_samples_or_groups(count_matrix, sample_table):
    study = prepare_study(count_matrix.iloc[:, :13], sample_table, groups="donor")
    reject_leakage(study, build_cohort(study, count_matrix.iloc[:, 14:], sample_table))
    for start_index, cohort_samples, message in [
        (12, sample_table, "was in training: s12"),
        (13, sample_table, "with training: d6"),
        (14, None, "donor"),
    ]:
        with pytest.raises(InputError, match=message):
            reject_leakage(study, build_cohort(study, count_matrix.iloc[:, start_index:], cohort_samples))
