"""Every kind of candidate on the original scale, against direct summation, quadrature and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from perseo_cv.distributions.distribution import TailIntegrals
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.point_masses import PointMassMixture
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.distributions.transformed import Rounded, Transformed
from perseo_cv.families.links import IDENTITY, LOG, LOGIT
from perseo_cv.families.record import Family
from perseo_cv.families.registry import get_families, get_family
from tests.families import distribution_checks as checks

pytestmark = pytest.mark.filterwarnings("error")

SCALINGS = {
    "real": [Scaling(IDENTITY, 2.0, 3.0), Scaling(LOG, 0.7, 0.8), Scaling(LOGIT, -1.0, 0.9)],
    "positive": [Scaling(IDENTITY, 0.0, 2.5), Scaling(IDENTITY, -1.5, 1.0)],
    "unit": [Scaling(IDENTITY, 0.0, 1.0), Scaling(IDENTITY, -2.0, 40.0)],
}


def wrap_family(family, parameters, scaling, rounded, masses):
    if family.domain.discrete:
        return Parametric(family, parameters)
    continuous = Transformed(Parametric(family, parameters), scaling.link, scaling.origin, scaling.unit)
    if masses:
        return PointMassMixture(continuous, masses, 1 - sum(masses.values()))
    return Rounded(continuous) if rounded else continuous


def iter_candidate_cases():
    for code, family in get_families().items():
        if not isinstance(family, Family):
            continue
        for index, scaling in enumerate(SCALINGS.get(family.support, [])):
            is_unit = scaling.link == LOGIT or (family.support == "unit" and scaling.unit == 1)
            variants = {"continuous": (False, {}), "0": (False, {0.0: 0.3})}
            variants |= {"01": (False, {0.0: 0.15, 1.0: 0.25})} if is_unit else {"rounded": (True, {})}
            for name, variant in variants.items():
                distribution = wrap_family(family, family.examples[0], scaling, *variant)
                yield pytest.param(distribution, id=f"{code}-{scaling.link.name}{index}-{name}")


def build_log_distribution(code, *parameters, rounded=False, masses=None):
    return wrap_family(get_family(code), parameters, Scaling(LOG), rounded, masses or {})


@pytest.mark.parametrize("distribution", list(iter_candidate_cases()))
def test_candidate_mass_quantiles_mean_and_crps_match_integration(distribution):
    mass_points = list(distribution.masses) if isinstance(distribution, PointMassMixture) else []
    checks.check_mass(distribution, distribution.discrete, mass_points)
    checks.check_quantiles(distribution, distribution.discrete)
    checks.check_mean(distribution, distribution.discrete)
    checks.check_crps(distribution, distribution.discrete)


@pytest.mark.parametrize("code", ["NO", "LO"])
@pytest.mark.parametrize(("mu", "sigma"), [(-4, 0.5), (-1, 1.7), (0.7, 0.05), (3, 0.1), (4.5, 0.01), (7, 0.8)])
def test_rounded_crps_matches_summation_for_sparse_narrow_and_wide_counts(code, mu, sigma):
    checks.check_crps(build_log_distribution(code, mu, sigma, rounded=True), discrete=True)


@pytest.mark.parametrize("sigma", [1e-5, 0.3, 2.0, 9.0])
def test_log_normal_crps_and_mean_match_closed_form(sigma):
    """Baran and Lerch 2015, Quarterly Journal of the Royal Meteorological Society 141:2289."""
    x = np.array([-40.0, -3.0, 0.0, 0.5, 6.0, 40.0])
    y, mean = np.exp(2 + sigma * x), np.exp(2 + sigma**2 / 2)
    expected = y * (2 * special.ndtr(x) - 1) - 2 * mean * (special.ndtr(x - sigma) - special.ndtr(-sigma / 2**0.5))
    assert_allclose(build_log_distribution("NO", 2.0, sigma).crps(y), expected, rtol=1e-5)
    assert_allclose(build_log_distribution("NO", 2.0, sigma).mean(), mean, rtol=1e-5)


def test_log_logistic_mean_and_crps_match_closed_form_until_they_diverge():
    sigma = np.array([0.5, 0.999, 1.0, 1.5, 1.9, 1.999, 2.0, 3.0])
    assert_allclose(
        build_log_distribution("LO", 0.0, sigma).mean(), np.where(sigma < 1, 1 / np.sinc(sigma), np.inf), rtol=1e-5
    )
    crps_at_zero = np.where(sigma < 2, sigma * special.beta(2 - sigma, sigma), np.inf)
    assert_allclose(build_log_distribution("LO", 0.0, sigma).crps(0.0), crps_at_zero, rtol=1e-5)
    assert_allclose(
        build_log_distribution("LO", 0.0, sigma, masses={0.0: 0.4}).crps(0.0), 0.36 * crps_at_zero, rtol=1e-5
    )
    assert_allclose(
        build_log_distribution("LO", 12.0, sigma, rounded=True).crps(0.0), np.exp(12) * crps_at_zero, rtol=1e-5
    )


@pytest.mark.parametrize("rounded", [False, True])
def test_log_t_mean_and_crps_are_infinite(rounded):
    distribution = build_log_distribution("TF", 1.0, 0.01, np.array([3.0, 1e9]), rounded=rounded)
    assert np.all(distribution.crps(3.0) == np.inf)
    assert np.all(distribution.mean() == np.inf)


@pytest.mark.parametrize(
    ("code", "link", "rounded"),
    [
        *((code, LOG, rounded) for code in ("NO", "LO") for rounded in (False, True)),
        *((code, LOGIT, False) for code in ("NO", "LO", "TF")),
    ],
)
def test_fast_crps_covers_default_candidates_and_matches_quadrature(rng, code, link, rounded):
    family, n = get_family(code), 300
    mu, sigma = rng.uniform(-3, 8, n), np.exp(rng.uniform(-4, 0.4, n))
    shapes = [value * rng.choice([0.7, 1.0, 1.4], n) for value in family.examples[0][2:]]
    distribution = Transformed(Parametric(family, (mu, sigma, *shapes)), link, np.zeros(n), np.ones(n))
    y = link.inverse(mu + sigma * rng.standard_t(3, n))
    distribution, y = (Rounded(distribution), np.round(y)) if rounded else (distribution, y)
    with np.errstate(all="ignore"):
        assert_allclose(
            distribution.compute_fast_crps(y), TailIntegrals(distribution).compute_crps(y), rtol=1e-4, atol=1e-100
        )


@pytest.mark.parametrize("rounded", [False, True])
def test_crps_falls_back_to_quadrature_for_untabulated_shapes(rng, rounded):
    n = 200
    parameters = (rng.uniform(0, 9, n), np.exp(rng.normal(0, 1, n)), rng.normal(0, 1, n), np.exp(rng.normal(0, 0.6, n)))
    distribution = Transformed(Parametric(get_family("SHASHo"), parameters), IDENTITY, np.zeros(n), np.ones(n))
    distribution, y = Rounded(distribution) if rounded else distribution, np.round(parameters[0])
    with np.errstate(all="ignore"):
        assert np.isnan(distribution.compute_fast_crps(y)).any()
        assert_allclose(distribution.crps(y), TailIntegrals(distribution).compute_crps(y), rtol=1e-4)


def test_rounded_logpdf_and_crps_keep_precision_for_large_counts():
    y = np.array([3e9, 3.3e9, 1e13])
    assert_allclose(
        build_log_distribution("NO", 22.0, 0.3, rounded=True).logpdf(y), stats.lognorm.logpdf(y, 0.3, scale=np.exp(22))
    )
    assert_allclose(
        build_log_distribution("NO", 22.0, 0.3, rounded=True).crps(y),
        build_log_distribution("NO", 22.0, 0.3).crps(y),
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    "distribution",
    [
        wrap_family(get_family("BB"), (0.3, 0.2, 9.0), Scaling(), False, {}),
        build_log_distribution("LO", 0.5, 0.6, rounded=True),
        wrap_family(get_family("NO"), (0.5, 0.6), Scaling(LOGIT), False, {0.0: 0.1, 1.0: 0.2}),
    ],
)
def test_randomised_tails_split_point_mass_by_fraction(distribution):
    y = np.array([0.0, 1.0])
    mass = np.exp(distribution.logpdf(y))
    assert mass.min() > 0.05
    lower, upper = distribution.compute_randomised_tails(y, 0.25)
    assert_allclose(distribution.cdf(y) - lower, 0.75 * mass)
    assert_allclose(upper - distribution.sf(y), 0.75 * mass)
    assert distribution.compute_randomised_tails(0.5, 0.25)[0] == pytest.approx(distribution.cdf(0.5))


@pytest.mark.parametrize("method", ["logpdf", "cdf", "sf", "ppf", "crps"])
def test_parameters_broadcast_and_nan_propagates_elementwise(method):
    mu, origin, y = np.array([[0.0], [np.nan], [1.0]]), np.array([0.1, 0.2, 0.3]), np.array([0.4, 0.9, np.nan])
    values = getattr(wrap_family(get_family("LO"), (mu, 0.5), Scaling(LOG, origin, 1.0), False, {0.0: 0.2}), method)(y)
    assert np.array_equal(np.isnan(values), np.isnan(mu + y))
    assert_allclose(values[2, 1], getattr(build_log_distribution("LO", 1.2, 0.5, masses={0.0: 0.2}), method)(0.9))


@pytest.mark.parametrize("rounded", [False, True])
def test_mixture_passes_distribution_checks_and_ignores_zero_weight_component(rounded):
    components = (
        build_log_distribution("NO", 1.0, 0.3, rounded=rounded),
        build_log_distribution("LO", 2.5, 0.2, rounded=rounded),
    )
    mixture = Mixture((*components, build_log_distribution("NO", np.nan, np.nan, rounded=rounded)), (0.3, 0.7, 0.0))
    assert mixture.cdf(4.0) == pytest.approx(0.3 * components[0].cdf(4.0) + 0.7 * components[1].cdf(4.0))
    checks.check_mass(mixture, rounded)
    checks.check_quantiles(mixture, rounded)
    checks.check_mean(mixture, rounded)
    checks.check_crps(mixture, rounded)


def test_rvs_follows_point_mass_mixture():
    values = build_log_distribution("NO", np.array([[0.0], [3.0]]), 0.5, masses={0.0: 0.25}).rvs((2, 4000), rng=0)
    assert_allclose((values == 0).mean(axis=1), 0.25, atol=0.025)
    for row, median in zip(values, np.exp([0.0, 3.0]), strict=True):
        assert stats.kstest(row[row > 0], stats.lognorm(0.5, scale=median).cdf).pvalue > 0.001


@pytest.mark.parametrize("fraction", [0.0, 0.3, 1.0])
def test_randomised_tails_of_counts_keep_precision_in_both_tails(fraction):
    y, mu = np.array([0, 0, 1, 3, 0, 40, 900, 5200]), np.array([1e-9, 2, 1e-7, 1e-3, 500, 3000, 1000, 300])
    reference = stats.nbinom(20, 20 / (20 + mu))
    sf = special.betainc(y + 1, 20, mu / (20 + mu))
    lower, upper = Parametric(get_family("NBI"), (mu, 0.05)).compute_randomised_tails(y, fraction)
    assert_allclose(lower, reference.cdf(y - 1) + fraction * reference.pmf(y), rtol=1e-7)
    assert_allclose(upper, sf + (1 - fraction) * reference.pmf(y), rtol=1e-7)
