import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection

from perseo_cv.errors import InputError, InputWarning
from perseo_cv.study.folds import KFold, LeaveOneOut, LeavePOut, MonteCarlo
from perseo_cv.study.study import prepare_study


def list_held_out_ids(study):
    return [list(study.dataset.sample_ids[test]) for train, test in study.splits]


def build_study(design, seed=0, cv=5, groups=None, **columns):
    sample_table = pd.DataFrame(columns)
    return prepare_study(np.ones((1, len(sample_table))), sample_table, design, rng=seed, cv=cv, groups=groups)


def compute_min_residual_df(study):
    """Return the minimum residual degrees of freedom over the training sets, asserting that each has full rank."""
    design_matrix = study.designs["mu"].matrix
    assert all(np.linalg.matrix_rank(design_matrix[train]) == design_matrix.shape[1] for train, test in study.splits)
    return min(len(train) for train, test in study.splits) - design_matrix.shape[1]


@pytest.mark.parametrize(
    ("cv_string", "splitter", "n_sample_splits", "n_group_splits"),
    [
        ("5", KFold(5), 5, 5),
        ("4x3", KFold(4, repeats=3), 12, 12),
        ("loo", LeaveOneOut(), 24, 12),
        ("lpo:2", LeavePOut(2), 276, 66),
        ("mc:7:0.25", MonteCarlo(7, 0.25), 7, 7),
    ],
)
@pytest.mark.parametrize("groups", [None, "donor"])
def test_cv_string_and_splitter_give_the_same_valid_partitions(
    count_matrix, sample_table, cv_string, splitter, n_sample_splits, n_group_splits, groups
):
    study = prepare_study(count_matrix, sample_table, "~ group", cv=splitter, groups=groups, offset=None)
    assert len(study.splits) == (n_group_splits if groups else n_sample_splits)
    assert len({tuple(ids) for ids in list_held_out_ids(study)}) > len(study.splits) * 2 / 3
    assert list_held_out_ids(study) == list_held_out_ids(
        prepare_study(count_matrix.iloc[:, ::-1], sample_table, "~ group", cv=cv_string, groups=groups, offset=None)
    )
    assert len(set(study.clusters)) == (12 if groups else 24)
    for train, test in study.splits:
        assert sorted([*train, *test]) == list(range(24))
        assert sample_table.index[train].is_monotonic_increasing and sample_table.index[test].is_monotonic_increasing
        assert not groups or not set(sample_table.donor.iloc[train]) & set(sample_table.donor.iloc[test])


@pytest.mark.parametrize("cv", [4, "mc:10:0.25"])
@pytest.mark.parametrize("groups", [None, "donor"])
def test_folds_are_stratified_by_design_factors(count_matrix, sample_table, cv, groups):
    sample_table["group"] = ["a"] * 16 + ["b"] * 8
    for ids in list_held_out_ids(prepare_study(count_matrix, sample_table, "~ group + age", cv=cv, groups=groups)):
        assert sample_table.group[ids].value_counts().to_dict() == {"a": 4, "b": 2}


def test_folds_do_not_depend_on_the_formula_parameterisation(count_matrix, sample_table):
    sample_table["sex"] = ["f", "m"] * 12
    expected = list_held_out_ids(prepare_study(count_matrix, sample_table, "~ group + sex + age"))
    assert (
        list_held_out_ids(prepare_study(count_matrix, sample_table, "~ scale(age) + sex + C(group, Treatment('b'))"))
        == expected
    )
    assert (
        list_held_out_ids(prepare_study(count_matrix, sample_table.replace({"a": "z"}), "~ 0 + sex + group + age"))
        == expected
    )


def test_rng_determines_the_folds_and_study_seed_reproduces_them(count_matrix, sample_table):
    assert list_held_out_ids(prepare_study(count_matrix, rng=1)) != list_held_out_ids(
        prepare_study(count_matrix, rng=2)
    )
    for rng in (None, np.random.default_rng(3)):
        study = prepare_study(count_matrix, rng=rng)
        assert list_held_out_ids(prepare_study(count_matrix, rng=study.seed)) == list_held_out_ids(study)


@pytest.mark.parametrize("seed", range(5))
def test_small_and_paired_studies_keep_every_sample_estimable(seed):
    assert compute_min_residual_df(build_study("~ g", seed, g=list("aaabbb"))) >= 2
    assert compute_min_residual_df(build_study("~ g", seed, g=list("aabb"))) == 1
    paired_study = build_study("~ cell + dex", seed, cell=list("aabbccdd"), dex=list("ut") * 4)
    assert compute_min_residual_df(paired_study) == 2
    assert "only 8 samples" in " ".join(paired_study.notes)
    many_pairs_study = build_study("~ C(donor) + arm", seed, donor=np.arange(60) // 2, arm=list("ut") * 30)
    assert len(many_pairs_study.splits) == 5 and compute_min_residual_df(many_pairs_study) > 2
    rare_levels_study = build_study("~ g + batch", seed, g=list("abcd") * 10, batch=list("xxyyzz") + ["w"] * 34)
    assert len(rare_levels_study.splits) == 5 and compute_min_residual_df(rare_levels_study) > 2


def test_unequal_group_sizes_leave_no_fold_empty():
    family = np.repeat(range(8), [12, 1, 1, 2, 3, 5, 1, 5])
    study = build_study("~ 1", groups="family", family=family)
    assert len(study.splits) == 5
    assert sorted(np.concatenate([test for train, test in study.splits])) == list(range(30))
    assert max(len(test) for train, test in study.splits) == 12


def test_singleton_level_is_reported_unscored_and_keeps_the_fold_count(count_matrix, sample_table):
    sample_table.loc["s4", "group"] = "c"
    study = prepare_study(count_matrix, sample_table, "~ group")
    assert len(study.splits) == 5
    assert any("unscored: s4" in note for note in study.notes)


def test_every_form_of_user_defined_folds_gives_the_same_splits(count_matrix, sample_table):
    sample_table["fold"] = np.arange(24) % 3
    sample_table.loc["s4", "age"] = np.nan
    splits = [
        (np.flatnonzero(sample_table.fold != fold_label), np.flatnonzero(sample_table.fold == fold_label))
        for fold_label in range(3)
    ]
    cv_forms = [
        "fold",
        sample_table.fold.iloc[::-1],
        sample_table.fold.to_numpy(),
        list(sample_table.fold),
        splits,
        iter(splits),
        [(sample_table.index[train], sample_table.index[test]) for train, test in splits],
        [(sample_table.fold[::-1] != fold_label, sample_table.fold[::-1] == fold_label) for fold_label in range(3)],
        model_selection.PredefinedSplit(sample_table.fold),
    ]
    for cv in cv_forms:
        with pytest.warns(InputWarning):
            study = prepare_study(count_matrix, sample_table, "~ age", cv=cv)
        assert list_held_out_ids(study) == [sorted(set(sample_table.index[test]) - {"s4"}) for _, test in splits]


def test_scikit_learn_splitter_receives_strata_and_groups(count_matrix, sample_table):
    study = prepare_study(
        count_matrix, sample_table, "~ group", cv=model_selection.StratifiedGroupKFold(3), groups="donor"
    )
    for ids in list_held_out_ids(study):
        assert list(sample_table.group[ids].value_counts()) == [4, 4]
        assert sample_table.donor[ids].nunique() == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, ">= 2, got 1"),
        ({"cv": 2.5}, r"an integer .* got 2\.5"),
        ({"cv": "fold"}, "Unknown cv.*group, age"),
        ({"cv": "logo"}, "column of groups"),
        ({"cv": "lpo:8"}, "Monte Carlo"),
        ({"cv": "5x99999999"}, "limit"),
        ({"cv": "mc:5:2"}, "between 0 and 1"),
        ({"cv": [0] * 24}, "same fold label"),
        ({"cv": [0, 1]}, "24 samples"),
        ({"cv": [None, *range(23)]}, "no fold label: s0"),
        ({"cv": [(range(20), range(19, 24))]}, "both training and test: s19"),
        ({"cv": [(range(20), [24])]}, "unknown samples: 24"),
        ({"cv": [([0, 0, 1, 2], [5])]}, "twice: s0"),
        ({"cv": [([0], [5])]}, "too few"),
        ({"cv": [0, 1] * 12, "groups": "donor"}, "groups in both.*d0"),
        ({"cv": "group", "design": "~ group"}, "No held-out sample"),
        ({"groups": "donor", "design": "~ C(donor)"}, "To predict a new donor, write"),
        ({"groups": "donor", "sigma_design": "~ donor"}, "To predict a new donor, write"),
        ({"groups": "doner"}, "Did you mean 'donor'"),
        ({"groups": ["x"] * 24}, "one group"),
        ({"rng": -1}, "rng must"),
    ],
)
def test_invalid_cv_groups_and_rng_are_rejected(count_matrix, sample_table, options, message):
    with pytest.raises(InputError, match=message):
        prepare_study(count_matrix, sample_table, **options)
