import numpy as np
import pytest
from scipy import sparse

from perseo_cv.data.pipeline import as_dataset
from perseo_cv.errors import InputError


def simulate_raw_counts(log_mean):
    rng = np.random.default_rng(0)
    means = rng.lognormal(log_mean, 1.5, (500, 1)) * rng.lognormal(0, 0.3, 30)
    return rng.poisson(means * rng.gamma(5, 0.2, means.shape))


def scale_by_length(counts):
    return counts * np.random.default_rng(1).lognormal(0, 0.5, (len(counts), 1))


COUNT_TRANSFORMS = {
    "counts": ("count", lambda counts: counts),
    "log2(x + 1)": ("real", lambda counts: np.log2(counts + 1).round(3)),
    "log2(CPM + 1)": ("real", lambda counts: np.log2(counts / counts.sum(axis=0) * 1e6 + 1)),
    "some features of log2(CPM + 1)": ("real", lambda counts: np.log2(counts / counts.sum(axis=0) * 1e6 + 1)[:100]),
    "log1p at the median depth": (
        "real",
        lambda counts: np.log1p(counts / counts.sum(axis=0) * np.median(counts.sum(axis=0))),
    ),
    "scaled by length": ("positive", scale_by_length),
    "in a small unit": (
        "positive",
        lambda counts: (proportions := counts / counts.sum(axis=0)) / proportions.max() * 30,
    ),
}


@pytest.mark.parametrize("transform_name", COUNT_TRANSFORMS)
@pytest.mark.parametrize("log_mean", [4, -2])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_kind_is_inferred_for_common_transforms_of_deep_and_sparse_counts(transform_name, log_mean, container):
    expected_kind, transform = COUNT_TRANSFORMS[transform_name]
    dataset = as_dataset(container(transform(simulate_raw_counts(log_mean))))
    assert (dataset.kind, dataset.zero_is_missing) == (expected_kind, False)


SIMULATORS = {
    "uniform integers": ("count", lambda rng, shape: rng.integers(0, 101, shape)),
    "counts with a maximum near 100": ("count", lambda rng, shape: rng.poisson(70, shape)),
    "two depths near 100": ("count", lambda rng, shape: rng.poisson(np.resize([25, 72], shape))),
    "large counts": ("count", lambda rng, shape: rng.negative_binomial(5, 0.001, shape)),
    "large counts with zeros": (
        "count",
        lambda rng, shape: rng.gamma(8, 2000, shape).round() * (rng.random(shape) > 0.1),
    ),
    "normal": ("real", lambda rng, shape: rng.normal(10, 2, shape)),
    "gamma with zeros": ("positive", lambda rng, shape: rng.gamma(5, 1, shape) * (rng.random(shape) > 0.2)),
    "log-normal": ("positive", lambda rng, shape: rng.lognormal(1, 0.4, shape)),
}


@pytest.mark.parametrize("name", SIMULATORS)
def test_inferred_kind_matches_the_simulated_distribution(name):
    expected_kind, simulate = SIMULATORS[name]
    assert {as_dataset(simulate(np.random.default_rng(seed), (60, 24))).kind for seed in range(10)} == {expected_kind}


def test_moderate_integer_intensities_with_zeros_are_inferred_as_positive():
    rng = np.random.default_rng(0)
    values = (rng.lognormal(10, 1.2, (300, 1)) * rng.lognormal(0, 0.5, (300, 12))).round()
    assert as_dataset(values * (rng.random(values.shape) > 0.2)).kind == "positive"


def test_ambiguous_log_scale_raises_unless_kind_is_declared():
    values = np.log1p(scale_by_length(simulate_raw_counts(-2)))
    with pytest.raises(InputError, match=r"logged or raw.*kind='real'.*kind='positive'"):
        as_dataset(values)
    assert as_dataset(values, kind="real").kind == "real"


def test_kind_count_is_rejected_for_logged_counts_that_are_mostly_integers():
    with pytest.raises(InputError, match="look logged"):
        as_dataset(np.log2(simulate_raw_counts(-2) + 1), kind="count")


@pytest.mark.parametrize("zero_fraction", [0.0005, 0.2])
def test_high_counts_with_zeros_are_inferred_as_counts(zero_fraction):
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(5, 5 / (5 + rng.lognormal(7.5, 0.8, (400, 1))), (400, 12)) * (
        rng.random((400, 12)) > zero_fraction
    )
    assert as_dataset(counts).kind == "count"


@pytest.mark.parametrize(("seed", "is_ambiguous"), [(0, False), (1, True), (2, False), (3, False), (4, False)])
def test_small_log1p_matrix_is_inferred_as_real_or_rejected_as_ambiguous(seed, is_ambiguous):
    """The kind must never be "positive", whose families would take the logarithm a second time.

    Seeds 2 and 3 are recognised by the mean-SD exponent, and 0 and 4 by the skewness of the abundant features. With
    seed 1, that skewness is 1.34 times the coefficient of variation, which favours raw values against the exponent.
    """
    rng = np.random.default_rng(seed)
    values = np.log2(rng.lognormal(rng.normal(1, 2, (100, 1)), 0.6, (100, 12)) + 1)
    if is_ambiguous:
        with pytest.raises(InputError, match=r"logged or raw.*kind='real'.*kind='positive'"):
            as_dataset(values)
    else:
        assert as_dataset(values).kind == "real"


def test_log1p_of_deep_counts_scaled_to_a_small_total_is_inferred_as_real():
    """Most values are far below 1, where the logarithm keeps the spacing of counts."""
    counts = simulate_raw_counts(4)
    assert as_dataset(np.log1p(counts / counts.sum(axis=0) * 100)).kind == "real"


def test_small_matrix_with_insignificant_skewness_is_rejected_as_ambiguous():
    with pytest.raises(InputError, match=r"logged or raw.*kind='real'.*kind='positive'"):
        as_dataset(np.random.default_rng(0).lognormal(1, 0.4, (5, 12)))
