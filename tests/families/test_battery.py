"""Properties of all distributions, parametrised over every registered family and each of its examples."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import properscoring
import pytest
from numpy.testing import assert_allclose

from perseo_cv.distributions.named_family import NamedFamily
from perseo_cv.families.record import Family, Inflated
from perseo_cv.families.registry import get_families
from tests.families import distribution_checks as checks

METHODS = ("logpdf", "cdf", "sf", "crps", "ppf", "mean", "rvs")
PROBABILITIES = np.array([0.001, 0.1, 0.4, 0.7, 0.95, 0.9999])


def parametrize_examples(predicate=lambda record: True, max_examples=None):
    cases = [
        pytest.param(record, example, id=f"{code}-{index}")
        for code, record in get_families().items()
        if predicate(record)
        for index, example in enumerate(record.examples[:max_examples])
    ]
    return pytest.mark.parametrize(("record", "example"), cases)


def freeze_distribution(record, example):
    distribution = NamedFamily(record)
    parameters = dict(zip(distribution.parameters, example, strict=True))
    return SimpleNamespace(**{name: functools.partial(getattr(distribution, name), **parameters) for name in METHODS})


def is_discrete(record):
    return record.support in ("count", "binomial")


def has_kernel(record):
    return isinstance(record, Family)


def has_interval(record):
    return has_kernel(record) and record.interval is not None


def compute_predictors(record, example):
    return np.array(
        [parameter.link.forward(value) for parameter, value in zip(record.parameters, example, strict=False)]
    )


def compute_interior_values(record, example):
    y = freeze_distribution(record, example).ppf(PROBABILITIES)
    return y[np.isfinite(freeze_distribution(record, example).logpdf(y))]


def build_intervals(record, example):
    """Return the upper bounds and widths of intervals that are wide, narrow, or unbounded below."""
    y = compute_interior_values(record, example)
    gaps = np.diff(y)
    return np.concatenate([y[1:], y[1:], y]), np.concatenate([gaps, 1e-4 * gaps, np.full(len(y), np.inf)])


def check_derivatives(kernel, y, trials_or_width, etas):
    """Compare with five-point differences, in units of each predictor that change the log density by about 1."""
    n_parameters = len(etas)
    evaluate = functools.partial(
        kernel, y, trials_or_width, n_outputs=1 + n_parameters + n_parameters * (n_parameters + 1) // 2
    )
    outputs = evaluate(etas)
    gradient, hessian = outputs[1 : 1 + n_parameters], np.empty((n_parameters, n_parameters, len(y)))
    rows, columns = np.tril_indices(n_parameters)
    hessian[rows, columns] = hessian[columns, rows] = outputs[1 + n_parameters :]
    assert np.isfinite(outputs).all()
    scales = 1 / np.maximum(np.abs(gradient) + np.sqrt(np.abs(hessian[range(n_parameters), range(n_parameters)])), 1.0)
    for j in range(n_parameters):
        step = 1e-3 * scales[j] * np.eye(n_parameters)[:, [j]]
        a, b, c, d = (evaluate(etas[:, None] + multiple * step) for multiple in (-2, -1, 1, 2))
        finite_differences = (8 * (c - b) - (d - a)) / 12e-3
        assert_allclose(gradient[j] * scales[j], finite_differences[0], atol=1e-5)
        assert_allclose(hessian[j] * scales[j] * scales, finite_differences[1 : 1 + n_parameters] * scales, atol=1e-5)


@parametrize_examples()
def test_density_integrates_to_cdf_sf_and_one(record, example):
    mass_points = record.points if isinstance(record, Inflated) else ()
    checks.check_mass(freeze_distribution(record, example), is_discrete(record), mass_points)


@parametrize_examples()
def test_ppf_inverts_cdf(record, example):
    checks.check_quantiles(freeze_distribution(record, example), is_discrete(record))


@parametrize_examples()
def test_mean_matches_numerical_integration(record, example):
    checks.check_mean(freeze_distribution(record, example), is_discrete(record))


@parametrize_examples()
def test_crps_matches_numerical_integration(record, example):
    checks.check_crps(freeze_distribution(record, example), is_discrete(record))


@parametrize_examples(has_kernel)
def test_numerical_fallbacks_replace_missing_quantile_and_crps(record, example):
    fallback_distribution = freeze_distribution(dataclasses.replace(record, quantile=None, crps=None), example)
    checks.check_quantiles(fallback_distribution, is_discrete(record))
    y = fallback_distribution.ppf(PROBABILITIES)
    assert_allclose(fallback_distribution.crps(y), freeze_distribution(record, example).crps(y), rtol=1e-4)


@parametrize_examples(max_examples=1)
@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
def test_crps_agrees_with_properscoring(record, example):
    """Its quadrature is inaccurate for a step function, so counts are passed as a weighted ensemble."""
    distribution = freeze_distribution(record, example)
    y = distribution.ppf(0.7)
    if is_discrete(record):
        counts = checks.build_count_grid(distribution)
        expected = properscoring.crps_ensemble(y, counts, weights=np.exp(distribution.logpdf(counts)))
    else:
        grid = np.unique(
            np.concatenate([distribution.ppf(np.linspace(0, 1, 2001)[1:-1]), checks.compute_panel_edges(distribution)])
        )
        grid = grid[(distribution.cdf(grid) > 1e-7) & (distribution.sf(grid) > 1e-7)]
        cdf = functools.partial(np.interp, xp=grid, fp=distribution.cdf(grid), left=0.0, right=1.0)
        expected = properscoring.crps_quadrature(y, cdf, grid[0] - 1e-12, grid[-1] + 1e-12, tol=1e-3)
    assert_allclose(distribution.crps(y), expected, rtol=1e-4)


@parametrize_examples(max_examples=1)
def test_rvs_follows_cdf_and_is_reproducible(record, example):
    distribution = freeze_distribution(record, example)
    values = distribution.rvs(size=2000, rng=0)
    y = distribution.ppf(PROBABILITIES)
    assert_allclose((values[:, None] <= y).mean(axis=0), distribution.cdf(y), atol=0.035)
    assert np.array_equal(values[:50], distribution.rvs(size=50, rng=np.random.default_rng(0)))


@parametrize_examples(has_kernel)
def test_kernel_derivatives_match_finite_differences(record, example):
    trials = example[-1] if record.support == "binomial" else 0.0
    check_derivatives(
        record.kernel, compute_interior_values(record, example), trials, compute_predictors(record, example)
    )


@parametrize_examples(has_interval)
@pytest.mark.slow
def test_interval_derivatives_match_finite_differences(record, example):
    check_derivatives(record.interval, *build_intervals(record, example), compute_predictors(record, example))


@parametrize_examples(has_interval)
def test_interval_probability_equals_difference_of_tails(record, example):
    distribution = freeze_distribution(record, example)
    upper, width = build_intervals(record, example)
    from_below = distribution.cdf(upper) - distribution.cdf(upper - width)
    from_above = distribution.sf(upper - width) - distribution.sf(upper)
    log_probability = record.interval(upper, width, compute_predictors(record, example))[0]
    assert_allclose(np.exp(log_probability), np.where(distribution.cdf(upper) < 0.5, from_below, from_above), rtol=1e-5)


@parametrize_examples(max_examples=1)
def test_values_outside_support_give_limits_and_nan_propagates(record, example):
    distribution = freeze_distribution(record, example)
    lower, upper = distribution.ppf([0.0, 1.0])
    y = np.array([-np.inf, lower - 0.5, upper + 0.5, np.inf, np.nan])
    assert_allclose(distribution.logpdf(y), [-np.inf] * 4 + [np.nan])
    assert_allclose(distribution.cdf(y), [0, 0, 1, 1, np.nan])
    assert_allclose(distribution.sf(y), [1, 1, 0, 0, np.nan])
    assert_allclose(distribution.crps(y[[0, 3, 4]]), [np.inf, np.inf, np.nan])
    if is_discrete(record):
        assert distribution.logpdf(1.5) == -np.inf
        assert distribution.cdf(1.5) == distribution.cdf(1)


@parametrize_examples(max_examples=1)
@pytest.mark.filterwarnings("error")
def test_read_only_array_arguments_match_scalar_calls(record, example):
    """All examples are evaluated in one call, to detect a value that uses the parameters of an adjacent element."""
    parameter_arrays, arguments = np.array(record.examples).T[..., None].copy(), np.array([0.0, 0.3, 1.0])
    parameter_arrays.flags.writeable = arguments.flags.writeable = False
    for name in ("logpdf", "cdf", "sf", "crps", "ppf"):
        scalar_results = [
            [getattr(freeze_distribution(record, parameters), name)(value) for value in arguments]
            for parameters in record.examples
        ]
        assert isinstance(scalar_results[0][0], float)
        assert_allclose(
            getattr(freeze_distribution(record, parameter_arrays), name)(arguments), scalar_results, rtol=1e-9
        )
