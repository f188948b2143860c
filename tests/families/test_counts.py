"""The discrete families against 80-digit formulas and direct summation, up to the bounds of their parameters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from perseo_cv.families.pilot import Pilot
from perseo_cv.families.registry import get_family
from tests.families import exact_counts as exact
from tests.families.exact_counts import mp

CODES = list(exact.LOGPDF_BY_CODE)
INVERSE_LINKS = {"log": mp.exp, "logit": lambda eta: 1 / (1 + mp.exp(-eta))}


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def evaluate_kernel(family, y, trials, etas):
    n_parameters = len(etas)
    values = family.kernel(y, trials, etas, 1 + n_parameters + n_parameters * (n_parameters + 1) // 2)
    values[0] += family.constant(y, trials)[0] if family.constant else 0.0
    return values


def compute_exact_outputs(family, y, trials, etas):
    def compute_logpdf(steps):
        perturbations = zip(family.parameters, etas, steps, strict=True)
        parameters = [INVERSE_LINKS[parameter.link.name](mp.mpf(eta) + step) for parameter, eta, step in perturbations]
        if family.support == "binomial":
            parameters.append(mp.mpf(trials))
        return exact.LOGPDF_BY_CODE[family.code](mp.mpf(y), *parameters)

    h = mp.mpf(10) ** -15
    steps = h * np.eye(len(etas), dtype=int)
    gradient = [(compute_logpdf(a) - compute_logpdf(-a)) / (2 * h) for a in steps]
    pairs = [(a, b) for j, a in enumerate(steps) for b in steps[: j + 1]]
    hessian = [
        (compute_logpdf(a + b) + compute_logpdf(-a - b) - compute_logpdf(a - b) - compute_logpdf(b - a)) / (4 * h * h)
        for a, b in pairs
    ]
    return np.array([compute_logpdf(0 * steps[0]), *gradient, *hessian], float)


def call_broadcast(function, *arguments):
    return function(*np.broadcast_arrays(*(np.array(argument, float, ndmin=1) for argument in arguments)))


@pytest.mark.parametrize("code", CODES)
def test_kernel_is_exact_for_small_and_huge_counts(code):
    family, rng = get_family(code), np.random.default_rng(1)
    for y in (0, 0, 0, 1, 1, 2, 7, 16, 17, 18, 60, 4000, 1e6, 3e9, 3e9):
        trials = y + round(draw_log_uniform(rng, 0.6, 3e9))
        centre = np.log((y + 0.5) / (trials - y if family.support == "binomial" else 1))
        etas = [centre + rng.normal() * rng.choice([5, 1 / np.sqrt(y + 1)])]
        etas += [
            rng.choice([*parameter.bounds, rng.uniform(*parameter.bounds), *rng.normal(-1, 2, 2)])
            for parameter in family.parameters[1:]
        ]
        actual, expected = evaluate_kernel(family, y, trials, etas), compute_exact_outputs(family, y, trials, etas)
        assert_allclose(actual[0], expected[0], rtol=1e-11, atol=1e-8, err_msg=f"{y} {trials} {etas}")
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-5, err_msg=f"{y} {trials} {etas}")


@pytest.mark.parametrize("code", CODES)
def test_kernel_tails_and_crps_are_finite_at_parameter_bounds(code):
    family = get_family(code)
    y, *etas = np.meshgrid(
        [0, 1, 16, 17, 1e3, 3e9], *([*parameter.bounds, -3.0, 0.0, 12.0] for parameter in family.parameters)
    )
    assert np.isfinite(evaluate_kernel(family, y, 3e9, etas)).all()
    arguments = [parameter.link.inverse(eta) for parameter, eta in zip(family.parameters, etas, strict=True)]
    if family.support == "binomial":
        arguments.append(np.full_like(y, 3e9))
    cdf, sf = family.tails(y, *arguments)
    assert (cdf >= 0).all() and (sf >= 0).all()
    assert_allclose(cdf + sf, 1, rtol=1e-9)
    score = family.crps(y, *arguments)
    assert np.isfinite(score).all() and (score >= 0).all()


@pytest.mark.parametrize("code", [code for code in CODES if get_family(code).nests])
def test_family_at_parameter_bound_matches_nested_family(code):
    family = get_family(code)
    y = np.array([0, 1, 5, 40, 1e5, 3e9])
    eta_mu = special.logit((y + 0.5) / (2 * y + 3)) if family.support == "binomial" else np.log(y + 1 + np.sqrt(y))
    for nested in family.nests:
        nested_etas = [eta_mu, -1.0][: len(nested.family.parameters)]
        embedded_etas = [
            np.clip(eta, *parameter.bounds)
            for eta, parameter in zip(nested.embed(*nested_etas), family.parameters, strict=True)
        ]
        expected = evaluate_kernel(nested.family, y, 2 * y + 2, nested_etas)[0]
        assert_allclose(evaluate_kernel(family, y, 2 * y + 2, embedded_etas)[0], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("code", ["ZIP", "ZIP2", "ZINBI", "ZIPIG"])
def test_zero_inflation_of_zero_matches_base_family(code):
    family, y = get_family(code), np.array([0.0, 3.0, 900.0])
    etas = [6.9, -9.0][: len(family.parameters) - 1]
    assert_allclose(
        evaluate_kernel(family, y, 0, [*etas, -np.inf])[0], evaluate_kernel(family.nests[0].family, y, 0, etas)[0]
    )


def draw_parameters(code, rng):
    """Draw typical or extreme parameters with equal probability. The pmf table is always short enough to sum."""
    is_extreme = rng.random() < 0.5
    sigma = draw_log_uniform(rng, 1e-17, 4e8) if is_extreme else draw_log_uniform(rng, 1e-3, 20)
    if code in ("BI", "BB"):
        mu, n = (
            special.expit(rng.uniform(-40, 25) if is_extreme else rng.normal(0, 2)),
            round(draw_log_uniform(rng, 1, 5e4)),
        )
        return (mu, n) if code == "BI" else (mu, sigma, n)
    mu = min(draw_log_uniform(rng, 1e-15 if is_extreme else 1e-2, 2e4), 150 / (1 if code == "GEOM" else sigma))
    zero_probability = draw_log_uniform(rng, 1e-12, 1) if is_extreme else rng.uniform(0, 0.9)
    special_cases = {"NBII": (mu, sigma * mu), "ZIP": (mu, zero_probability), "ZIP2": (mu, zero_probability)}
    return special_cases.get(code, (mu, sigma, zero_probability)[: len(get_family(code).parameters)])


@pytest.mark.parametrize("code", CODES)
def test_tails_mean_and_crps_match_direct_summation(code):
    family, rng = get_family(code), np.random.default_rng(2)
    for _ in range(40):
        parameters = draw_parameters(code, rng)
        pmf = exact.PMF_TABLE_BY_CODE[code](*parameters)
        cdf, sf, crps = exact.compute_tails_and_crps(pmf)
        quantiles = np.searchsorted(cdf, [1e-100, 1e-8, 0.01, 0.3, 0.5, 0.8, 0.99, 1 - 1e-8])
        y = np.minimum([0, 1, 2, 15, 16, 17, *quantiles, len(pmf)], len(pmf) - 1)
        actual_cdf, actual_sf = call_broadcast(family.tails, y, *parameters)
        truncation_tolerance = 1e-250 + (0 if family.support == "binomial" else 1e5 * float(pmf[-1]))
        assert_allclose(actual_cdf, cdf[y], rtol=1e-7, atol=1e-250, err_msg=str(parameters))
        assert_allclose(actual_sf, sf[y], rtol=1e-7, atol=truncation_tolerance, err_msg=str(parameters))
        assert_allclose(call_broadcast(family.crps, y, *parameters), crps[y], rtol=1e-5, err_msg=str(parameters))
        assert_allclose(call_broadcast(family.mean, *parameters), sf.sum(), rtol=1e-9)


def compute_nbi_half_mean_difference(mu, sigma):
    variance = mu * (1 + sigma * mu)
    return variance * mp.hyp2f1(1 / sigma + 1, 0.5, 2, -4 * sigma * variance)


def compute_pig_half_mean_difference(mu, sigma):
    def compute_integrand(u):
        t = mp.exp(u)
        log_phi = (1 - mp.sqrt(1 - 2 * sigma * mu * mp.expm1(1j * t))) / sigma
        return -t * mp.expm1(2 * log_phi.real) / (4 * mp.pi * mp.sin(t / 2) ** 2)

    with mp.workdps(50):
        return mp.quad(compute_integrand, mp.linspace(-110, mp.log(mp.pi), 40), method="gauss-legendre", maxdegree=4)


@pytest.mark.parametrize(
    ("code", "compute_half_mean_difference"),
    [("NBI", compute_nbi_half_mean_difference), ("PIG", compute_pig_half_mean_difference)],
)
@pytest.mark.parametrize(("mu", "sigma"), [(1e5, 50), (3e9, 5), (30, 1e4), (1e7, 3e4), (0.01, 4e8), (1e9, 4e8)])
def test_tails_and_crps_match_exact_values_for_long_tails(code, compute_half_mean_difference, mu, sigma):
    """The CRPS is E |X - y| - E |X - X'| / 2, and the first term needs only the counts below y."""
    y = np.array([0, 1, 5, 20, 60])
    cdf = np.cumsum([mp.exp(exact.LOGPDF_BY_CODE[code](k, mp.mpf(mu), mp.mpf(sigma))) for k in range(61)])
    crps = mu - compute_half_mean_difference(mp.mpf(mu), mp.mpf(sigma)) - y + 2 * (np.cumsum(cdf) - cdf)[y]
    expected = np.array([cdf[y], 1 - cdf[y]], float)
    assert_allclose(call_broadcast(get_family(code).tails, y, mu, sigma), expected, rtol=1e-8, atol=1e-250)
    assert_allclose(call_broadcast(get_family(code).crps, y, mu, sigma), crps.astype(float), rtol=1e-5)


@pytest.mark.parametrize(
    ("code", "parameters", "mean", "variance"),
    [
        ("PO", (3e9,), 3e9, 3e9),
        ("NBI", (3e9, 1e-10), 3e9, 3.9e9),
        ("PIG", (3e9, 1e-9), 3e9, 12e9),
        ("BI", (0.25, 3e9), 7.5e8, 5.625e8),
        ("BB", (0.25, 1e-9, 3e9), 7.5e8, 2.25e9),
    ],
)
def test_large_counts_match_normal_limit(code, parameters, mean, variance):
    sd = np.sqrt(variance)
    y = np.round(mean + sd * np.array([-1e4, -6, -1, 0, 0.3, 2, 6, 1e4]))
    z = (y - mean) / sd
    # At six standard deviations, PIG's skewness of 8e-5 still changes the tail probability by 0.3%.
    assert_allclose(call_broadcast(get_family(code).tails, y, *parameters), special.ndtr([z, -z]), rtol=5e-3)
    normal_crps = z * special.erf(z / np.sqrt(2)) + np.sqrt(2 / np.pi) * np.exp(-z * z / 2) - 1 / np.sqrt(np.pi)
    assert_allclose(call_broadcast(get_family(code).crps, y, *parameters), sd * normal_crps, rtol=5e-5)


@pytest.mark.parametrize("sigma", [0.01, 0.4, 3.0])
def test_large_overdispersed_counts_match_gamma_and_beta_limits(sigma):
    n, shape, x = 1e12, 1 / sigma, np.array([0.02, 0.3, 0.45, 0.97])
    cdf, size_biased_cdf = special.gammainc(shape, x / 0.4 * shape), special.gammainc(shape + 1, x / 0.4 * shape)
    gamma_crps = x * (2 * cdf - 1) - 0.4 * (2 * size_biased_cdf - 1) - 0.4 * sigma / special.beta(0.5, shape)
    assert_allclose(call_broadcast(get_family("NBI").tails, n * x, 0.4 * n, sigma)[0], cdf, rtol=1e-6)
    assert_allclose(call_broadcast(get_family("NBI").crps, n * x, 0.4 * n, sigma), n * gamma_crps, rtol=1e-5)

    a, b = 0.4 * shape, 0.6 * shape
    cdf, size_biased_cdf = special.betainc(a, b, x), special.betainc(a + 1, b, x)
    half_mean_difference = 2 * special.beta(2 * a, 2 * b) / (shape * special.beta(a, b) ** 2)
    beta_crps = x * (2 * cdf - 1) - 0.4 * (2 * size_biased_cdf - 1) - half_mean_difference
    assert_allclose(call_broadcast(get_family("BB").tails, n * x, 0.4, sigma, n)[0], cdf, rtol=1e-6)
    assert_allclose(call_broadcast(get_family("BB").crps, n * x, 0.4, sigma, n), n * beta_crps, rtol=1e-5)


@pytest.mark.parametrize("code", [code for code in CODES if get_family(code).support == "count"])
def test_cdf_is_one_and_sf_is_zero_at_extreme_counts(code):
    cdf, sf = call_broadcast(get_family(code).tails, [1e20, 1e40, 1e300], *get_family(code).examples[0])
    assert_allclose(cdf, 1)
    assert_allclose(sf, 0)


def test_zanbi_crps_is_accurate_when_mass_concentrates_at_one():
    assert_allclose(call_broadcast(get_family("ZANBI").crps, 1, 1e-12, 0.5, 1e-4), 1e-8, rtol=1e-9)


@pytest.mark.parametrize("code", CODES)
def test_start_is_finite_for_degenerate_features(code):
    y = np.array([[0, 0, 0, 0], [0, 0, 0, 9], [1, 1, 1, 1], [9, 9, 9, 9]], float)
    is_binomial = get_family(code).support == "binomial"
    working = np.log((y + 0.5) / (9.5 - y if is_binomial else 1))
    fitted = np.broadcast_to(working.mean(axis=1, keepdims=True), y.shape)
    pilot = Pilot(y, np.full_like(y, 9) if is_binomial else None, np.full_like(y, 0.25), working, fitted)
    assert all(np.isfinite(eta).all() for eta in get_family(code).start(pilot))
