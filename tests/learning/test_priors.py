"""Empirical Bayes priors, compared with the distributions from which the features were simulated."""

import numpy as np
import pandas as pd
import pytest

from perseo_cv.families import registry
from perseo_cv.fitting.priors import EFFECT_SDS
from tests.helpers import USER_FAMILY_SOURCE

SAMPLE_TABLE = pd.DataFrame({"group": ["a", "b"] * 6}, [f"s{i}" for i in range(12)])
SELECTION_DEFAULTS = {"samples": SAMPLE_TABLE, "design": "~ group", "offset": None, "n_jobs": -1}


def compute_true_dispersion(mean):
    return 0.02 + 2 / mean


@pytest.fixture(scope="module")
def gene_counts():
    """Counts in which 20% of the genes have a group effect, whose term in the predictor has standard deviation 0.5."""
    rng = np.random.default_rng(0)
    mean_abundance = np.exp(rng.uniform(2, 8, (600, 1)))
    effect = rng.normal(0, 0.5, (600, 1)) * (rng.random((600, 1)) < 0.2)
    mean, sigma = (
        mean_abundance * np.exp(effect * np.resize([-1, 1], 12)),
        compute_true_dispersion(mean_abundance) * rng.lognormal(0, 0.4, (600, 1)),
    )
    return pd.DataFrame(rng.negative_binomial(1 / sigma, 1 / (1 + sigma * mean)), None, SAMPLE_TABLE.index).rename(str)


def test_learned_priors_recover_dispersion_trend_and_effect_mixture_weights(select_families, gene_counts):
    learned_priors = select_families(gene_counts).plan.full_state.priors.learned["NBI"]
    trend, log_abundances = learned_priors["sigma"].trend, np.array([3.0, 5.0, 7.0])
    centre = -1.5 + np.interp(log_abundances, trend.knots, trend.shifts)
    np.testing.assert_allclose(centre, np.log(compute_true_dispersion(np.exp(log_abundances))), atol=0.2)
    assert 0.25 < trend.scale < 0.5
    assert learned_priors["mu"].effect_weights["group"][EFFECT_SDS > 0.1].sum() == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize(("n_features", "min_gain", "max_gain"), [(1, -0.03, 0.03), (4, -0.03, 0.06), (600, 0.05, 0.2)])
def test_learned_priors_match_fixed_priors_on_few_features_and_improve_on_many(
    select_families, gene_counts, n_features, min_gain, max_gain
):
    gains = [
        select_families(subset, families="NBI").scores["log_score"]
        - select_families(subset, families="NBI", priors="fixed").scores["log_score"]
        for subset in (gene_counts.iloc[start : start + n_features] for start in range(0, 24, n_features))
    ]
    assert min_gain < np.mean(gains) / 12 < max_gain


def test_scores_are_invariant_to_feature_order(select_families, gene_counts):
    first, second = (
        select_families(matrix).scores.set_index(["feature", "family"]) for matrix in (gene_counts, gene_counts[::-1])
    )
    pd.testing.assert_frame_equal(second.loc[first.index], first, rtol=1e-9)


def test_fixed_priors_make_scores_independent_of_other_features(select_families, gene_counts):
    full_scores, subset_scores = (
        select_families(matrix, priors="fixed").scores["log_score"][:30] for matrix in (gene_counts, gene_counts[:5])
    )
    np.testing.assert_array_equal(full_scores, subset_scores)


def test_held_out_values_do_not_affect_the_subsample_for_priors(select_families, gene_counts):
    gene_counts = gene_counts.mask(np.broadcast_to((np.arange(600) % 3 == 0)[:, None], gene_counts.shape), 0)
    changed_counts, fold_labels = (
        gene_counts.assign(s0=50, s1=90),
        pd.Series(np.arange(12) // 2 % 3, SAMPLE_TABLE.index),
    )
    before, after = (
        select_families(matrix, cv=fold_labels).pointwise("1").loc[["s6", "s7"]]
        for matrix in (gene_counts, changed_counts)
    )
    pd.testing.assert_frame_equal(before, after, check_exact=True)


def test_priors_of_real_values_are_equivariant_to_unit(select_families, gene_counts):
    first, second = (select_families(np.log(gene_counts + 1) * unit + 7 * unit, kind="real") for unit in (1, 1000))
    np.testing.assert_allclose(
        second.scores["log_score"] + 12 * np.log(1000), first.scores["log_score"], atol=1e-5, rtol=0
    )


def test_heavy_tailed_family_does_not_win_by_degenerate_density_on_ties(select_families, gene_counts):
    result = select_families(np.log(gene_counts // 30 + 1), kind="real")
    assert (result.best["family"] == "TF").mean() < 0.02
    assert result.scores.query("family == 'TF'")["status"].str.startswith("failed").any()


def test_user_family_learns_same_priors_as_equivalent_builtin(select_families, gene_counts, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    exec(USER_FAMILY_SOURCE, {"__name__": "__main__"})
    user_result, builtin_result = (select_families(gene_counts // 40, families=name) for name in ("OWN", "PO"))
    assert user_result.plan.full_state.priors.learned["OWN"]["mu"].effect_weights["group"][0] > 0.1
    np.testing.assert_allclose(user_result.scores["log_score"], builtin_result.scores["log_score"], rtol=1e-5)
