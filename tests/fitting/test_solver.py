"""The solver's mode and information matrix under sample weights and penalties, against SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

from perseo_cv.data.kinds import COUNT
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.regression import Penalty
from perseo_cv.fitting.training import TrainingSet

RNG = np.random.default_rng(0)
DESIGN_MATRIX = np.column_stack([np.ones(16), RNG.normal(size=(16, 2))])
COUNTS = RNG.negative_binomial(3, 3 / (3 + np.exp(DESIGN_MATRIX @ [3, 0.5, -0.3]))).astype(float)


def build_weighted_regression(weight):
    data = Observations(
        COUNTS[None], None, None, {"mu": ModelMatrix(DESIGN_MATRIX), "sigma": ModelMatrix.create_intercept_only(16)}
    )
    (regression,) = TrainingSet(data, np.arange(16)).build_regressions(parse_candidate("NBI", COUNT))
    return replace(regression, response=replace(regression.response, weight=weight[None]))


@pytest.mark.parametrize("weight", [np.ones(16), RNG.uniform(0, 3, 16), np.append([-0.2, 0.0], np.full(14, 1.5))])
def test_mode_and_information_match_scipy_with_real_weights_and_per_coefficient_precision(weight):
    regression, ridge = build_weighted_regression(weight), np.array([0.0, 4.0, 30.0])
    columns = regression.bases["mu"].columns[0]

    def compute_loss(theta):
        mu, sigma = np.exp(theta[:3] @ columns), np.exp(theta[3])
        loglik = weight @ stats.nbinom.logpmf(COUNTS, 1 / sigma, 1 / (1 + sigma * mu))
        return 0.5 * ridge @ theta[:3] ** 2 + (theta[3] + 1) ** 2 - loglik

    penalties, start = {"mu": Penalty(ridge), "sigma": Penalty(0.0, 2.0, -1.0)}, np.array([[3.0, 0, 0, 0]])
    solution = regression.solve(start, regression.expand_penalties(penalties), curvature=True)
    mode = optimize.minimize(compute_loss, start[0], method="BFGS", jac="3-point", tol=1e-9).x
    np.testing.assert_allclose(solution.theta[0], mode, atol=1e-5)
    steps = 1e-3 * np.eye(4)
    hessian = [
        [
            compute_loss(mode + a + b)
            - compute_loss(mode + a - b)
            - compute_loss(mode - a + b)
            + compute_loss(mode - a - b)
            for a in steps
        ]
        for b in steps
    ]
    np.testing.assert_allclose(solution.information[0], np.array(hessian) / 4e-6, rtol=2e-3, atol=0.02)
