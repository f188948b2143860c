"""The families against every row of tests/reference/distributions.csv, including extreme parameters."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from perseo_cv.distributions.named_family import get_named_family

REFERENCE_TABLE = pd.read_csv(Path(__file__).parents[1] / "reference" / "distributions.csv")


@pytest.fixture(params=sorted(set(REFERENCE_TABLE.family)))
def reference_case(request):
    expected = REFERENCE_TABLE[REFERENCE_TABLE.family == request.param]
    distribution = get_named_family(request.param)
    return distribution, expected, {name: expected[name] for name in distribution.parameters}


def test_logpdf_matches_reference_table(reference_case):
    distribution, expected, parameters = reference_case
    assert_allclose(distribution.logpdf(expected.y, **parameters), expected.logpdf, rtol=1e-12, atol=1e-6)


def test_cdf_matches_reference_table(reference_case):
    distribution, expected, parameters = reference_case
    assert_allclose(distribution.cdf(expected.y, **parameters), expected.cdf, rtol=1e-6, atol=1e-300)


def test_mean_matches_reference_table(reference_case):
    """The table leaves a mean blank where it is infinite or undefined."""
    distribution, expected, parameters = reference_case
    mean = distribution.mean(**parameters)
    assert_allclose(np.where(np.isinf(mean), np.nan, mean), expected["mean"], rtol=1e-6)


def test_crps_matches_reference_table(reference_case):
    distribution, expected, parameters = reference_case
    assert_allclose(distribution.crps(expected.y, **parameters), expected.crps.fillna(np.inf), rtol=1e-4)
