"""Quantile mapping of values from a source distribution to a target distribution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.quantile_mapping import map_quantiles
from perseo_cv.distributions.transformed import Transformed
from perseo_cv.families.links import IDENTITY, LOG
from perseo_cv.families.registry import get_family


def build_distribution(code, *parameters, link=IDENTITY):
    base = Parametric(get_family(code), tuple(map(np.array, parameters)))
    return base if base.discrete else Transformed(base, link, np.zeros(()), np.ones(()))


def test_map_quantiles_preserves_mid_p_value_of_counts():
    y, source, target = np.arange(90.0), stats.nbinom(4, 4 / 24), stats.nbinom(10, 10 / 57)
    mapped = map_quantiles(build_distribution("NBI", 20.0, 0.25), build_distribution("NBI", 47.0, 0.1), y, LOG)
    assert (np.ceil(mapped - 0.5) == target.ppf(source.cdf(y) - source.pmf(y) / 2)).all()


def test_map_quantiles_preserves_tail_probability_of_continuous_values():
    y, source, target = np.geomspace(0.5, 25, 20), stats.gamma(4, scale=5 / 4), stats.gamma(25, scale=2 / 25)
    mapped = map_quantiles(build_distribution("GA", 5.0, 0.5), build_distribution("GA", 2.0, 0.2), y, LOG)
    assert_allclose(mapped, target.isf(source.sf(y)), rtol=1e-7)


def test_map_quantiles_preserves_z_score_where_tail_underflows():
    mapped = map_quantiles(
        build_distribution("NO", 1.0, 2.0), build_distribution("NO", 5.0, 0.5), np.array([-199.0, 2001.0]), IDENTITY
    )
    assert_allclose(mapped, [-45, 505])


@pytest.mark.parametrize(
    ("source", "target", "y"),
    [
        (("PO", 300.0), ("PO", 100.0), np.r_[:600.0, 1e4, 1e9]),
        (("NBI", 0.02, 0.5), ("NBI", 3.0, 2.0), np.r_[:50.0, 1e4, 1e9]),
        (("BI", 0.5, 200.0), ("BI", 0.7, 200.0), np.arange(201.0)),
        (("GA", 5.0, 0.1), ("GA", 2.0, 0.2), np.geomspace(1e-9, 1e9, 500)),
    ],
)
def test_map_quantiles_is_finite_increasing_and_identity_for_equal_distributions(source, target, y):
    mapped = map_quantiles(build_distribution(*source), build_distribution(*target), y, LOG)
    assert np.isfinite(mapped).all()
    assert (np.diff(mapped) > 0).all()
    assert_allclose(
        map_quantiles(build_distribution(*source), build_distribution(*source), y, LOG), y, rtol=1e-6, atol=1e-6
    )
