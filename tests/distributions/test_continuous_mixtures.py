"""The fast paths for the quantiles and means of continuous predictions, against SciPy."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import perseo_cv as pc
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.families.registry import get_family


def test_mixture_quantiles_invert_scipy_cdf_even_between_distant_modes():
    rng, probabilities = np.random.default_rng(0), [1e-6, 0.025, 0.5, 0.975]
    separation, nu, weight = np.geomspace(0.01, 50, 200), rng.uniform(1, 30, 200).round(), rng.uniform(0, 1, 200)
    components = Parametric(get_family("TF"), (0.0, 1.0, nu)), Parametric(get_family("NO"), (separation, 0.3))
    y = Mixture(components, (weight, 1 - weight)).compute_quantiles(probabilities)
    cdf = weight * stats.t.cdf(y, nu) + (1 - weight) * stats.norm.cdf(y, separation, 0.3)
    np.testing.assert_allclose(cdf, np.broadcast_to(np.array(probabilities)[:, None], y.shape), rtol=1e-8)


@pytest.mark.parametrize(("mu", "sigma", "nu"), [(0.5, 0.3, 4), (-6, 0.1, 2.5), (-3, 2, 30), (2, 8, 0.7)])
def test_logit_t_mean_matches_quadrature(mu, sigma, nu):
    def compute_integrand(z):
        return stats.t.sf(z, nu, mu, sigma) * special.expit(z) * special.expit(-z)

    expected = integrate.quad(compute_integrand, -50, 50, points=[mu, 0], epsabs=0, epsrel=1e-9, limit=200)[0]
    assert pc.family("logitTF").mean(mu=mu, sigma=sigma, nu=nu) == pytest.approx(expected, rel=1e-6)


def test_log_logistic_mean_matches_closed_form_and_diverges_at_sigma_one():
    sigma = np.array([0.01, 0.3, 0.8, 0.97])
    np.testing.assert_allclose(pc.family("logLO").mean(mu=2, sigma=sigma), np.exp(2) / np.sinc(sigma), rtol=1e-5)
    assert pc.family("logLO").mean(mu=2, sigma=1) == np.inf
