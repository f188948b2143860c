"""The continuous families against mpmath, at parameters far from the examples that test_battery.py uses."""

import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family
from perseo_cv.families.registry import get_families
from perseo_cv.families.shared import beta

FAMILIES = {
    code: family
    for code, family in (get_families() | {"BEP": beta.BY_PRECISION}).items()
    if isinstance(family, Family) and family.support in ("real", "positive", "unit") and family.interval
}

# The range of each linear predictor. `None` denotes a power or skewness of either sign, possibly near zero.
PREDICTOR_RANGES = {
    "NO": [(-2, 2), (-8, 3)],
    "LO": [(-2, 2), (-8, 3)],
    "GU": [(-2, 2), (-8, 3)],
    "RG": [(-2, 2), (-8, 3)],
    "TF": [(-2, 2), (-8, 3), (-2.3, 12)],
    "SHASHo": [(-2, 2), (-8, 3), None, (-2.5, 3)],
    "GA": [(-8, 8), (-9, 3)],
    "IG": [(-8, 8), (-7, 3)],
    "LOGNO": [(-8, 8), (-9, 2)],
    "WEI": [(-8, 8), (-2, 8)],
    "GG": [(-8, 8), (-7, 1), None],
    "BCCG": [(0.05, 20), (-7, 1), None],
    "BE": [(-12, 8), (-9, 3)],
    "BEo": [(-4, 13), (-4, 13)],
    "BEP": [(-12, 8), (-3, 16)],
}
VALUE_LIMITS = {"real": (-1e60, 1e60), "positive": (1e-100, 1e100), "unit": (1e-100, 1 - 1e-7)}
parametrize_families = pytest.mark.parametrize("code", PREDICTOR_RANGES)


def draw_parameters(code, n, seed=0):
    """Return the generator, `n` random values of each linear predictor, and the corresponding parameters."""
    rng = np.random.default_rng(seed)
    etas = [
        rng.uniform(*limits, n) if limits else rng.choice([-8, 8], n) * 10 ** (-9 * rng.random(n) ** 4)
        for limits in PREDICTOR_RANGES[code]
    ]
    return (
        rng,
        etas,
        [parameter.link.inverse(eta) for parameter, eta in zip(FAMILIES[code].parameters, etas, strict=True)],
    )


def draw_values(code, rng, parameters, max_log_tail):
    """Return probabilities down to exp(-max_log_tail) in either tail, their quantiles, and which are representable."""
    family, n = FAMILIES[code], len(parameters[0])
    tail_probability = 0.5 * np.exp(-max_log_tail * rng.random(n) ** 3)
    p = np.where(rng.random(n) < 0.5, tail_probability, 1 - np.maximum(tail_probability, 1e-13))
    with np.errstate(all="ignore"):
        y = family.quantile(p, *parameters)
    low, high = VALUE_LIMITS[family.support]
    is_representable = (y > low) & (y < high)
    return p, np.where(is_representable, y, 0.5), is_representable


def compute_beta_shapes(code, mu, sigma):
    precision = 1 / sigma**2 - 1 if code == "BE" else sigma
    return (mu, sigma) if code == "BEo" else (mu * precision, (1 - mu) * precision)


def compute_exact_logpdf(code, y, mu, sigma, nu=1, tau=None):
    """Return the log density from the textbook formula, in mpmath arithmetic."""
    x, normal_logpdf = (y - mu) / sigma, lambda z: -z * z / 2 - mp.log(2 * mp.pi) / 2
    match code:
        case "NO":
            return normal_logpdf(x) - mp.log(sigma)
        case "LO":
            return -x - 2 * mp.log1p(mp.exp(-x)) - mp.log(sigma)
        case "GU":
            return x - mp.exp(x) - mp.log(sigma)
        case "RG":
            return -x - mp.exp(-x) - mp.log(sigma)
        case "TF":
            return -(nu + 1) / 2 * mp.log1p(x * x / nu) - mp.log(sigma * mp.sqrt(nu) * mp.beta(0.5, nu / 2))
        case "SHASHo":
            s = tau * mp.asinh(x) - nu
            return normal_logpdf(mp.sinh(s)) + mp.log(tau * mp.cosh(s) / (sigma * mp.sqrt(1 + x * x)))
        case "IG":
            return normal_logpdf((y - mu) / (mu * sigma * mp.sqrt(y))) - mp.log(sigma * y**1.5)
        case "LOGNO":
            return normal_logpdf((mp.log(y) - mu) / sigma) - mp.log(sigma * y)
        case "WEI":
            return mp.log(sigma / y) + sigma * mp.log(y / mu) - (y / mu) ** sigma
        case "GA" | "GG":
            theta = 1 / (sigma * nu) ** 2
            z = theta * (y / mu) ** nu
            return mp.log(abs(nu) / y) + theta * mp.log(z) - z - mp.loggamma(theta)
        case "BCCG":
            z = ((y / mu) ** nu - 1) / (sigma * nu)
            return normal_logpdf(z) + mp.log((y / mu) ** nu / (sigma * y * mp.ncdf(1 / abs(sigma * nu))))
    a, b = compute_beta_shapes(code, mu, sigma)
    return (a - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - mp.loggamma(a) - mp.loggamma(b) + mp.loggamma(a + b)


def compute_exact_logpdf_from_predictors(code, y, *etas):
    inverse_links = {"identity": lambda eta: eta, "log": mp.exp, "logit": lambda eta: 1 / (1 + mp.exp(-eta))}
    parameters = [
        inverse_links[parameter.link.name](mp.mpf(eta))
        for parameter, eta in zip(FAMILIES[code].parameters, etas, strict=True)
    ]
    return compute_exact_logpdf(code, mp.mpf(y), *parameters)


def list_derivative_orders(n_parameters):
    """Return the multi-index of the derivative in each kernel output, in output order."""
    identity = np.eye(n_parameters, dtype=int)
    return [0 * identity[0], *identity, *(identity[a] + identity[b] for a in range(n_parameters) for b in range(a + 1))]


def evaluate_kernel(kernel, y, width, etas):
    return kernel(y, width, etas, len(list_derivative_orders(len(etas))))


def compute_output_scales(outputs, n_parameters):
    """Return the scale of each kernel output, from the gradient and curvature along each predictor."""
    diagonal_indices = [index for index, order in enumerate(list_derivative_orders(n_parameters)) if order.max() == 2]
    predictor_scales = np.sqrt(1 + np.abs(outputs[diagonal_indices]) + np.square(outputs[1 : n_parameters + 1]))
    return np.array([np.prod(predictor_scales.T**order, axis=-1) for order in list_derivative_orders(n_parameters)])


def test_predictor_ranges_cover_every_continuous_family():
    assert {code for code in FAMILIES if FAMILIES[code].kernel.__module__.startswith("perseo_cv.")} == set(
        PREDICTOR_RANGES
    )


@parametrize_families
def test_kernel_matches_mpmath(code, n=12):
    rng, etas, parameters = draw_parameters(code, n)
    _, y, is_representable = draw_values(code, rng, parameters, 300)
    outputs = evaluate_kernel(FAMILIES[code].kernel, y[is_representable], 0.0, [eta[is_representable] for eta in etas])
    with mp.workdps(70):
        expected = [
            [
                float(
                    mp.diff(
                        lambda *predictors, y=y[i]: compute_exact_logpdf_from_predictors(code, y, *predictors),
                        predictors,
                        order.tolist(),
                        h=mp.mpf(1e-20),
                    )
                )
                for order in list_derivative_orders(len(etas))
            ]
            for i, predictors in zip(
                np.flatnonzero(is_representable), np.transpose(etas)[is_representable].tolist(), strict=True
            )
        ]
    assert np.max(np.abs(outputs - np.transpose(expected)) / compute_output_scales(outputs, len(etas))) < 1e-7


@parametrize_families
def test_quantile_inverts_both_tails(code, n=2000):
    rng, _, parameters = draw_parameters(code, n)
    p, y, is_representable = draw_values(code, rng, parameters, 200)
    cdf, sf = FAMILIES[code].tails(y, *parameters)
    np.testing.assert_allclose(np.where(p < 0.5, cdf / p, sf / (1 - p))[is_representable], 1, rtol=2e-6)
    np.testing.assert_allclose(cdf + sf, 1, rtol=1e-9)


def draw_intervals(code, n, seed=0):
    """Draw intervals whose widths range from a thousandth of a tail's scale to the whole support."""
    rng, etas, parameters = draw_parameters(code, n, seed)
    (_, first, is_first_representable), (_, second, is_second_representable) = (
        draw_values(code, rng, parameters, 200) for _ in range(2)
    )
    second = first + (second - first) * np.minimum(10 ** rng.uniform(-3, 1, n), 1)
    upper = np.maximum(first, second)
    width = np.where(rng.random(n) < 0.25, np.inf, np.abs(first - second))
    # `upper - width` must recover the lower bound despite rounding.
    is_valid = is_first_representable & is_second_representable & (width > 1e-9 * np.abs(upper))
    is_valid &= np.isinf(width) | (width < 1e5 * np.abs(np.minimum(first, second)))
    return (
        upper[is_valid],
        width[is_valid],
        [eta[is_valid] for eta in etas],
        [values[is_valid] for values in parameters],
    )


@parametrize_families
@pytest.mark.slow
def test_interval_probability_matches_difference_of_tails(code, n=4000):
    """The two share no code: `interval` integrates the density, and `tails` uses SciPy's special functions."""
    family = FAMILIES[code]
    upper, width, etas, parameters = draw_intervals(code, n)
    lower = upper - width
    is_unbounded_below = lower <= (-np.inf if family.support == "real" else 0)
    upper_tails = family.tails(upper, *parameters)
    lower_tails = np.where(
        is_unbounded_below, [[0.0], [1.0]], family.tails(np.where(is_unbounded_below, upper, lower), *parameters)
    )
    mass = np.where(upper_tails[0] < lower_tails[1], upper_tails[0] - lower_tails[0], lower_tails[1] - upper_tails[1])
    is_well_conditioned = mass > 1e-3 * np.minimum(upper_tails[0], lower_tails[1])
    log_probability = family.interval(upper, width, etas)[0]
    assert is_well_conditioned.sum() > n / 10
    np.testing.assert_allclose(
        log_probability[is_well_conditioned], np.log(mass[is_well_conditioned]), atol=1e-7, rtol=0
    )


@parametrize_families
def test_interval_derivatives_match_finite_differences(code, n=500):
    family = FAMILIES[code]
    upper, width, etas, parameters = draw_intervals(code, n, seed=1)
    n_parameters, outputs = len(etas), evaluate_kernel(family.interval, upper, width, etas)
    # An interval with probability near 1 has too little curvature to set the step size, so the density's is used too.
    median = np.clip(family.quantile(np.full(len(upper), 0.5), *parameters), *VALUE_LIMITS[family.support])
    scales = np.max(
        [
            compute_output_scales(outputs, n_parameters),
            *(compute_output_scales(evaluate_kernel(family.kernel, y, 0, etas), n_parameters) for y in (upper, median)),
        ],
        0,
    )
    for a in range(n_parameters):
        perturbed_etas = [
            [eta + (a == b) * sign * 1e-4 / scales[1 + a] for b, eta in enumerate(etas)] for sign in (1, -1)
        ]
        forward, backward = (
            evaluate_kernel(family.interval, upper, width, predictors) for predictors in perturbed_etas
        )
        step = perturbed_etas[0][a] - perturbed_etas[1][a]
        output_indices = [1 + a, *(1 + n_parameters + a * (a + 1) // 2 + b for b in range(a + 1))]
        error = np.abs((forward - backward)[: a + 2] / step - outputs[output_indices]) / scales[output_indices]
        assert np.max(error) < 1e-3


EXTREME_INTERVALS = [
    ("TF", (0.0, 0.01, 1e9), 3.0, 1e-3),
    ("TF", (0.0, 0.3, 5.0), 2.0, 3e-10),
    ("TF", (0.0, 1e-3, 1e6), -5.0, 1.0),
    ("SHASHo", (0.0, 0.1, 0.5, 2.0), 3.0, 1e-5),
    ("GU", (0.0, 0.01), -30.0, 1e-9),
    ("GU", (0.0, 0.1), 1.0, 1e-3),
    ("RG", (0.0, 0.01), 30.0, 0.5),
    ("GA", (1.0, 0.01), 3.0, 1e-3),
    ("GA", (1.0, 1e-6), 1.000002, 3e-10),
    ("GA", (1.0, 0.05), 1e-9, 5e-10),
    ("GG", (1.0, 0.02, 1e-7), 5.0, 0.1),
    ("GG", (1.0, 0.3, -2.0), 0.01, 1e-4),
    ("IG", (1.0, 0.02), 10.0, 0.01),
    ("WEI", (1.0, 500.0), 0.1, 1e-3),
    ("LOGNO", (0.0, 0.02), 5.0, 1e-9),
    ("BCCG", (1.0, 0.02, 3.0), 1e-9, 5e-10),
    ("BCCG", (1.0, 0.02, -3.0), 1e6, 1.0),
    ("BE", (0.01, 0.005), 0.9, 1e-3),
    ("BEo", (2.0, 3e9), 1e-6, 3e-10),
]


@pytest.mark.parametrize(("code", "parameters", "upper", "width"), EXTREME_INTERVALS)
def test_interval_is_accurate_where_tails_underflow_or_cancel(code, parameters, upper, width):
    family = FAMILIES[code]
    etas = [parameter.link.forward(value) for parameter, value in zip(family.parameters, parameters, strict=True)]
    with mp.workdps(40):
        exact_parameters = [mp.mpf(value) for value in parameters]
        log_scale = max(
            compute_exact_logpdf(code, mp.mpf(upper) - fraction * mp.mpf(width), *exact_parameters)
            for fraction in (0, 1)
        )
        breakpoints = sorted({0, 1, 0.5, *(end for k in range(1, 8) for end in (8.0**-k, 1 - 8.0**-k))})
        integral = mp.quad(
            lambda fraction: mp.exp(
                compute_exact_logpdf(code, mp.mpf(upper) - fraction * width, *exact_parameters) - log_scale
            ),
            breakpoints,
            method="gauss-legendre",
            maxdegree=3,
        )
        expected = float(log_scale + mp.log(integral * width))
    assert family.interval(upper, width, etas)[0] == pytest.approx(expected, abs=1e-7, rel=1e-13)


@parametrize_families
def test_batched_intervals_match_scalar_calls(code):
    upper, width, etas, _ = draw_intervals(code, 200)
    batch_results = FAMILIES[code].interval(upper, width, etas)[0]
    scalar_results = [
        FAMILIES[code].interval(*arguments[:2], arguments[2:])[0] for arguments in zip(upper, width, *etas, strict=True)
    ]
    np.testing.assert_allclose(batch_results, scalar_results, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("code", ["BE", "BEo", "BEP"])
def test_beta_intervals_may_extend_beyond_support(code):
    family = FAMILIES[code]
    parameters = family.examples[1]
    etas = [parameter.link.forward(value) for parameter, value in zip(family.parameters, parameters, strict=True)]
    cdf, sf = family.tails(np.array(0.7), *parameters)
    outputs = evaluate_kernel(
        family.interval, [0.7, 1.2, 1.2, 1.0, 1.7, -0.1], [1.0, 0.5, np.inf, 0.3, 0.5, np.inf], etas
    )
    np.testing.assert_allclose(np.exp(outputs[0]), [cdf, sf, 1, sf, 0, 0], rtol=1e-8)
    assert np.isfinite(outputs[1:]).all()


@pytest.mark.parametrize("code", [code for code in PREDICTOR_RANGES if FAMILIES[code].crps])
def test_crps_matches_integral_of_quantile_score(code, n=8):
    family = FAMILIES[code]
    rng, _, parameters = draw_parameters(code, n, seed=2)
    p, y, is_representable = draw_values(code, rng, parameters, 5)
    has_light_tail = family.tail_index(*parameters) > 1.5 if family.tail_index else True
    crps = family.crps(y, *parameters)
    for i in np.flatnonzero(is_representable & has_light_tail):

        def compute_quantile_score(probability, i=i):
            quantile = family.quantile(*np.broadcast_arrays(probability, *(values[i] for values in parameters)))
            return 2 * ((probability > p[i]) - probability) * (quantile - y[i])

        edges = np.sort([1e-15, 1e-3, p[i], 1 - 1e-3, 1 - 1e-15])
        quadrature = integrate.tanhsinh(
            compute_quantile_score, edges[:-1], edges[1:], rtol=1e-8, minlevel=4, maxlevel=7
        )
        assert crps[i] == pytest.approx(quadrature.integral.sum(), rel=1e-5, abs=0)


@pytest.mark.parametrize("nu", [0.51, 0.8, 1 - 1e-9, 1.0, 1 + 1e-7, 1.5])
def test_tf_crps_matches_quadrature_for_nu_around_one(nu):
    def integrate_squared_sf(start):
        # Beyond sinh(30), sf is replaced by its leading power-law term.
        finite_part = integrate.quad(lambda u: stats.t.sf(np.sinh(u), nu) ** 2 * np.cosh(u), np.arcsinh(start), 30)[0]
        return finite_part + stats.t.sf(np.sinh(30), nu) ** 2 * np.sinh(30) / (2 * nu - 1)

    crps = FAMILIES["TF"].crps(*np.broadcast_arrays([2.0], 0.0, 1.0, nu))
    assert crps == pytest.approx(integrate_squared_sf(2.0) + integrate_squared_sf(-2.0), rel=1e-6)


@pytest.mark.parametrize(
    ("sigma", "nu"), [(0.5, 0.0), (2.0, 1e-9), (1e-4, 3.0), (1.5, 0.1), (3.0, 4.0), (0.5, -1.01), (2.0, -3.0)]
)
def test_bccg_mean_matches_closed_form(sigma, nu):
    with mp.workdps(30):
        if abs(nu) < 1e-8:
            expected = mp.exp(sigma**2 / 2)
        elif sigma < 1e-3:
            expected = 1 + (1 - nu) * sigma**2 / 2
        else:
            truncation_point, power = 1 / abs(mp.mpf(sigma) * nu), 1 / mp.mpf(nu)
            moment = (
                mp.gamma(power + 1)
                * mp.exp(-(truncation_point**2) / 4)
                * mp.pcfd(-power - 1, -truncation_point)
                / mp.sqrt(2 * mp.pi)
            )
            expected = moment / (truncation_point**power * mp.ncdf(truncation_point))
    assert FAMILIES["BCCG"].mean(*np.broadcast_arrays([1.0], sigma, nu)) == pytest.approx(float(expected), rel=1e-7)


@pytest.mark.parametrize(
    ("code", "parameters"), [("TF", (0.0, 1.0, 1.5)), ("GG", (1.0, 0.9, -1.5)), ("BCCG", (1.0, 0.8, -0.7))]
)
def test_tail_index_matches_log_log_slope_of_sf(code, parameters):
    arguments = np.broadcast_arrays([1e20, 1e21], *parameters)
    sf = FAMILIES[code].tails(*arguments)[1]
    assert FAMILIES[code].tail_index(*arguments[1:])[0] == pytest.approx(np.log10(sf[0] / sf[1]))


@pytest.mark.parametrize(("code", "parameters"), [("LO", (0, 2)), ("RG", (0, 2)), ("SHASHo", (0, 0.3, 0.2, 0.5))])
def test_exponential_rate_matches_slope_of_log_sf(code, parameters):
    arguments = np.broadcast_arrays([500.0, 501.0], *parameters)
    sf = FAMILIES[code].tails(*arguments)[1]
    assert FAMILIES[code].exponential_rate(*arguments[1:])[0] == pytest.approx(np.log(sf[0] / sf[1]), rel=5e-3)


@pytest.mark.parametrize("code", [code for code in PREDICTOR_RANGES if FAMILIES[code].nests])
def test_nested_families_are_reproduced_within_parameter_bounds(code):
    family, y = FAMILIES[code], np.linspace(0.3, 3, 50)
    for nested in family.nests:
        etas = nested.family.start(build_pilot(y[None], family.support))
        embedded = [
            np.clip(eta, *parameter.bounds)
            for eta, parameter in zip(nested.embed(*etas), family.parameters, strict=True)
        ]
        np.testing.assert_allclose(family.kernel(y, 0, embedded), nested.family.kernel(y, 0, etas), atol=1e-10)


def build_pilot(y, support):
    working = {"real": np.asarray, "positive": np.log, "unit": lambda y: np.log(y / (1 - y))}[support](y)
    fitted = np.broadcast_to(working.mean(axis=1, keepdims=True), y.shape)
    return Pilot(y=y, trials=None, weight=np.full(y.shape, 1 / y.shape[1]), working=working, fitted=fitted)


@parametrize_families
def test_starts_are_finite_for_constant_values_and_outliers(code):
    family = FAMILIES[code]
    y = np.tile(0.2 + 1e-3 * np.sin(np.arange(400)), (4, 1))
    y[0], y[1, 0], y[2, 0] = 0.2, 1e-12, 1 - 1e-12 if family.support == "unit" else 1e9
    starts = family.start(build_pilot(y, family.support))
    etas = [np.clip(eta, *parameter.bounds) for eta, parameter in zip(starts, family.parameters, strict=True)]
    assert np.isfinite(evaluate_kernel(family.kernel, y, 0.0, etas)).all()


def test_bccg_density_is_zero_for_non_positive_mu():
    family, etas = FAMILIES["BCCG"], ([0.0, -1.0], -1.0, 0.5)
    assert (family.kernel(1.0, 0.0, etas) == -np.inf).all()
    assert (family.interval(1.0, 0.5, etas) == -np.inf).all()
