"""Seeded properties over random tables, random studies, and the full parameter bounds of every kernel."""

import numpy as np
import pandas as pd
import pytest

import perseo_cv as pc
from perseo_cv.families.record import Family
from perseo_cv.families.registry import get_families
from perseo_cv.study.study import prepare_study

ID_CHARACTERS = list("abXY019 _.,;:'\"|/()#äΔ")


def draw_ids(rng, prefix, n_ids):
    return [f"{prefix}{''.join(rng.choice(ID_CHARACTERS, rng.integers(6)))}{index}q" for index in range(n_ids)]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("extension", [".tsv", ".csv", ".parquet", ".xlsx"])
def test_write_table_and_read_round_trip(seed, extension, tmp_path):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 30), rng.integers(2, 12)
    values = rng.normal(size=shape) * 10.0 ** rng.integers(-200, 200, shape)
    values = np.where(rng.random(shape) < 0.1, np.nan, values if seed % 2 else rng.poisson(30, shape))
    table = pd.DataFrame(values, pd.Index(draw_ids(rng, "g", shape[0]), name="gene"), draw_ids(rng, "s", shape[1]))
    pc.write_table(table, tmp_path / f"table{extension}")
    actual = pc.read(tmp_path / f"table{extension}").matrix
    assert (list(actual.index), list(actual.columns)) == (list(table.index), list(table.columns))
    np.testing.assert_allclose(actual.to_numpy(float), values, rtol=1e-15 if extension == ".xlsx" else 0)


@pytest.mark.parametrize("seed", range(40))
def test_folds_partition_samples_without_splitting_groups_and_note_inestimable_samples(seed):
    rng = np.random.default_rng(seed)
    n_samples, is_grouped = rng.integers(14, 60), seed % 2
    sample_table = pd.DataFrame(
        {
            "batch": rng.permutation(
                np.append(["a", "b"], rng.choice(list("abcd"), n_samples - 2, p=[0.6, 0.3, 0.07, 0.03]))
            ),
            "age": rng.uniform(20, 80, n_samples),
            "donor": rng.permutation(np.arange(n_samples) % rng.integers(7, n_samples)),
        },
        [f"s{i}" for i in range(n_samples)],
    )
    options = {"cv": int(rng.integers(2, 8)), "groups": "donor" if is_grouped else None, "rng": seed}

    def build_study(table):
        return prepare_study(np.ones((1, n_samples)), table, "~ batch + age", **options)

    study, shuffled_study = build_study(sample_table), build_study(sample_table.sample(frac=1, random_state=seed))
    assert sorted(np.concatenate([test for _, test in study.splits])) == list(range(n_samples))
    design_matrix, n_inestimable = study.designs["mu"].matrix, 0
    for (train, test), (_, shuffled_test) in zip(study.splits, shuffled_study.splits, strict=True):
        assert sorted([*train, *test]) == list(range(n_samples))
        assert list(sample_table.index[test]) == list(shuffled_study.dataset.sample_ids[shuffled_test])
        assert not is_grouped or set(sample_table["donor"].iloc[train]).isdisjoint(sample_table["donor"].iloc[test])
        rank = np.linalg.matrix_rank(design_matrix[train])
        assert len(train) > rank
        n_inestimable += sum(np.linalg.matrix_rank(design_matrix[[*train, sample]]) > rank for sample in test)
    expected_prefix = "1 sample has a level" if n_inestimable == 1 else f"{n_inestimable} samples have a level"
    assert any(note.startswith(expected_prefix) for note in study.notes) == bool(n_inestimable)


def draw_values(support, rng, n_values):
    trials = np.ceil(10 ** rng.uniform(0, 5, n_values))
    return {
        "count": np.floor(10 ** rng.uniform(-1, 10, n_values)),
        "binomial": np.rint(trials * np.clip(rng.uniform(-0.2, 1.2, n_values), 0, 1)),
        "positive": np.exp(rng.uniform(-12, 12, n_values)),
        "unit": 1 / (1 + np.exp(rng.uniform(-25, 25, n_values))),
        "real": np.sinh(rng.uniform(-8, 8, n_values)),
    }[support], trials


@pytest.mark.parametrize("code", [code for code, family in get_families().items() if isinstance(family, Family)])
def test_kernel_outputs_are_valid_over_full_parameter_bounds(code):
    """The solver may try any predictor within bounds. It rejects -inf, but would accept a spurious maximum."""
    family, rng, n_values = get_families()[code], np.random.default_rng(0), 20_000
    y, trials = draw_values(family.support, rng, n_values)
    etas = []
    for parameter in family.parameters:
        lower, upper = np.clip(parameter.bounds, -1e9, 1e9) if np.isfinite(parameter.bounds).all() else (-12.0, 12.0)
        etas.append(
            np.clip(rng.uniform(lower - 0.05 * (upper - lower), upper + 0.05 * (upper - lower), n_values), lower, upper)
        )
    n_parameters = len(etas)
    log_density, *derivatives = family.kernel(
        y, trials, etas, 1 + n_parameters + n_parameters * (n_parameters + 1) // 2
    )
    log_density = log_density + (family.constant(y, trials)[0] if family.constant else 0.0)
    assert not (np.isnan(log_density) | np.isposinf(log_density)).any()
    assert np.isfinite(derivatives)[:, log_density > -1e100].all()
    assert not family.domain.discrete or log_density.max() < 1e-9
