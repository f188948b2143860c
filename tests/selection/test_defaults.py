import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from benchmarks.known_families import FAMILY_FRACTIONS, simulate_dataset
from tests.helpers import run_selection

SELECTION_DEFAULTS = {"design": "~ group", "n_jobs": -1}


def simulate_and_select(kind, family_fractions, n_features, n_samples, **options):
    """Return the true family of each simulated feature, and the table of winners."""
    data = simulate_dataset(kind, family_fractions, n_features, n_samples, np.random.default_rng(0), **options)
    return data.truth, run_selection(data.matrix, data.samples, kind=kind, defaults=SELECTION_DEFAULTS).best


@pytest.mark.parametrize("kind", ["count", "positive", "unit"])
def test_decisive_winners_match_the_true_family(kind):
    true_families, best = simulate_and_select(kind, FAMILY_FRACTIONS[kind], 600, 200)
    assert (true_families == best["family"]).mean() > 0.6
    assert best["decisive"].sum() >= 15
    assert (true_families == best["family"])[best["decisive"]].mean() >= 0.95


@pytest.mark.parametrize(("kind", "family"), [("real", "NO"), ("positive", "LOGNO"), ("count", "NBI")])
def test_single_true_family_is_recovered_from_twelve_samples(kind, family):
    assert (simulate_and_select(kind, {family: 1.0}, 1000, 12)[1]["family"] == family).mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_single_true_family_is_recovered_with_screening(select_families, seed):
    data = simulate_dataset("count", {"NBI": 1.0}, 1000, 12, np.random.default_rng(seed), spreads=(0.45, 0.45))
    best = select_families(data.matrix, data.samples, screen=0.1).best
    assert (best["family"] == "NBI").mean() > 0.9


@pytest.mark.parametrize(
    ("kind", "family_fractions", "n_samples", "min_kappa"),
    [
        ("count", {"NBI": 0.8, "ZINBI": 0.2}, 12, 0.7),
        ("count", {"NBI": 0.8, "ZINBI": 0.2}, 40, 0.85),
        ("count", {"NBI": 0.6, "PO": 0.4}, 60, 0.7),
        ("real", {"NO": 0.6, "TF": 0.4}, 60, 0.5),
    ],
)
def test_nested_families_are_distinguished(kind, family_fractions, n_samples, min_kappa):
    true_families, best = simulate_and_select(kind, family_fractions, 1000, n_samples, t_df=(3, 3))
    assert cohen_kappa_score(true_families, best["family"].fillna("none")) > min_kappa
