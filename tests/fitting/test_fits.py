"""The solver and the candidates, against statsmodels, SciPy and data simulated from known parameters."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import perseo_cv as pc
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.distributions.point_masses import PointMassMixture
from perseo_cv.families.record import Inflated
from perseo_cv.families.registry import get_families
from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.priors import build_default_penalties
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.study.study import prepare_study
from tests.helpers import learn_fixed_prior_states

SELECTION_DEFAULTS = {"offset": None}


@pytest.fixture(scope="module")
def geuvadis_subset():
    data = pc.example("geuvadis")
    samples = data.samples.assign(fold=np.arange(85) % 5, depth=np.log(data.samples["lib_size"] / 1e7))
    return data.matrix.iloc[:8], samples


@pytest.mark.parametrize("code", get_families())
def test_fit_recovers_simulated_distribution(select_families, code):
    record = get_families()[code]
    names = [parameter.name for parameter in record.parameters]
    true_parameters = dict(zip([*names, "trials"], record.examples[0], strict=False))
    y = pc.family(code).rvs(size=(1, 20_000), rng=1, **true_parameters)
    result = select_families(
        y, families=code, kind=record.support, trials=true_parameters.get("trials"), cv=None, criterion="aic"
    )

    # The fitted distribution is compared, since the fit itself is of rescaled values.
    data = result.build_observations(np.array([0]))
    fitted = result.build_predictive(0, np.array([0]), data).build_distribution()
    assert np.abs(fitted.cdf(data.y) - pc.family(code).cdf(data.y, **true_parameters)).max() < 0.015
    likelihood_ratio_statistic = 2 * (result.scores["loglik"][0] - pc.family(code).logpdf(y, **true_parameters).sum())
    assert 0 <= likelihood_ratio_statistic < stats.chi2.isf(1e-4, len(names))
    assert result.scores["df"][0] == len(names)
    assert isinstance(record, Inflated) == isinstance(fitted, PointMassMixture)


@pytest.mark.parametrize("code", ["PO", "NBI", "NO"])
def test_maximum_likelihood_fits_match_statsmodels(select_families, geuvadis_subset, code):
    matrix, samples = geuvadis_subset
    x = sm.add_constant((samples["sex"] == "Male").to_numpy(float))
    offset = samples["depth"].to_numpy()
    options = {"kind": "real"} if code == "NO" else {"offset": samples["depth"]}
    result = select_families(matrix, samples, "~ sex", families=code, cv=samples["fold"], shrinkage=0, **options)

    def compute_reference_log_density(y, train):
        if code == "NO":
            fit = sm.OLS(y[train], x[train]).fit()
            return stats.norm.logpdf(y, x @ fit.params, np.sqrt(fit.ssr / train.sum()))
        if code == "PO":
            fit = sm.GLM(y[train], x[train], sm.families.Poisson(), offset=offset[train]).fit(tol=1e-12)
            return stats.poisson.logpmf(y, np.exp(x @ fit.params + offset))
        model = sm.NegativeBinomial(y[train], x[train], offset=offset[train])
        *beta, sigma = model.fit(model.fit(disp=0).params, method="newton", disp=0).params
        return stats.nbinom.logpmf(y, 1 / sigma, 1 / (1 + sigma * np.exp(x @ beta + offset)))

    fold = samples["fold"].to_numpy()
    for (feature, y), row in zip(matrix.astype(float).iterrows(), result.scores.itertuples(), strict=True):
        y = y.to_numpy()
        assert row.loglik == pytest.approx(compute_reference_log_density(y, fold >= 0).sum(), abs=1e-6)
        assert row.bic == pytest.approx(-2 * row.loglik + np.log(85) * (2 if code == "PO" else 3))
        expected = np.choose(fold, [compute_reference_log_density(y, fold != k) for k in range(5)])
        np.testing.assert_allclose(result.pointwise(feature)[code], expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize(("name", "scipy_family"), [("LOGNO", stats.norm), ("logLO", stats.logistic)])
def test_counts_are_fitted_by_interval_probability(select_families, name, scipy_family):
    rng = np.random.default_rng(3)
    log_size_factors = rng.normal(0, 0.5, 60)
    y = rng.negative_binomial(1.5, 1 / (1 + 2 * np.exp(log_size_factors)))

    def compute_negative_loglik(theta):
        distribution = scipy_family(theta[0] + log_size_factors, np.exp(theta[1]))
        lower_cdf = np.where(y > 0, distribution.cdf(np.log(np.maximum(y - 0.5, 0.5))), 0)
        return -np.log(distribution.cdf(np.log(y + 0.5)) - lower_cdf).sum()

    expected = -optimize.minimize(compute_negative_loglik, [0.5, 0], method="Nelder-Mead", tol=1e-9).fun
    assert select_families(y[None], families=name, offset=log_size_factors).scores["loglik"][0] == pytest.approx(
        expected, abs=1e-6
    )


def test_penalised_fit_maximises_log_posterior_under_default_priors():
    rng = np.random.default_rng(4)
    x = np.repeat([0.0, 1.0], 6)
    y = np.where(x > 0, rng.negative_binomial(3, 0.2, 12), 0)

    def compute_negative_objective(theta):
        eta, sigma = theta[0] + theta[1] * x, np.exp(theta[2])
        loglik = stats.nbinom.logpmf(y, 1 / sigma, 1 / (1 + sigma * np.exp(eta))).sum()
        return -loglik + 0.5 * (theta[1] / 2.5) ** 2 + 0.5 * ((theta[2] + 1.5) / 1.5) ** 2

    expected = optimize.minimize(compute_negative_objective, [0, 2, -1], method="Nelder-Mead", tol=1e-10).x
    study = prepare_study(y[None], design=np.column_stack([np.ones(12), x]), offset=None)
    training = TrainingSet(
        learn_fixed_prior_states(study)[0].build_observations(study.get_chunk(np.array([0]))), study.sample_indices
    )
    regression = training.build_regressions(parse_candidate("NBI", study.kind))[0]
    coefficients = regression.to_design_coefficients(
        regression.solve_from_cold_start(regression.expand_penalties(build_default_penalties(regression))).theta
    )
    np.testing.assert_allclose([*coefficients["mu"][0], *coefficients["sigma"][0]], expected, atol=1e-5)


NESTED_PAIRS = {
    "count": [
        *[("NBI", "PO"), ("NBI", "GEOM"), ("NBII", "PO"), ("PIG", "PO"), ("ZIP", "PO"), ("ZINBI", "NBI")],
        *[("ZINBI", "ZIP"), ("ZIPIG", "PIG"), ("ZIPIG", "ZIP"), ("logTF", "LOGNO")],
    ],
    "positive": [("GG", "GA"), ("GG", "LOGNO"), ("GG", "WEI"), ("BCCG", "LOGNO"), ("TF", "NO"), ("SHASHo", "NO")],
}


@pytest.mark.parametrize("kind", NESTED_PAIRS)
def test_family_loglik_is_at_least_that_of_nested_family(select_families, kind):
    data = pc.example("mouse_gut" if kind == "count" else "leukaemia")
    values = data.matrix.iloc[::10] if kind == "count" else 2 ** data.matrix.iloc[::3, ::5]
    design = "~ diet" if kind == "count" else "~ lineage"
    names = sorted({name for pair in NESTED_PAIRS[kind] for name in pair})
    result = select_families(values, data.samples, design, families=names, kind=kind, cv=None, criterion="aic")
    loglik = result.scores.pivot(index="feature", columns="family", values="loglik")
    assert loglik.notna().all(axis=None)
    for enclosing, nested in NESTED_PAIRS[kind]:
        assert (loglik[enclosing] - loglik[nested]).min() > -1e-6, (enclosing, nested)


def test_maximum_loglik_is_at_least_that_of_nested_sigma_design(select_families):
    data = pc.example("leukaemia")
    values, samples = 2 ** data.matrix.iloc[:150, :10], data.samples.iloc[:10].assign(x=np.linspace(-1, 2, 10) ** 3)
    options = {"families": ["logSHASHo", "GG", "logTF"], "kind": "positive", "cv": None, "criterion": "aic"}
    full_scores, reduced_scores = (
        select_families(values, samples, sigma_design=sigma_design, **options).scores for sigma_design in ("~ x", "~ 1")
    )
    gain = (full_scores["loglik"] - reduced_scores["loglik"]).dropna()
    assert len(gain) > 400
    assert gain.min() > -1e-3


def test_loglik_of_counts_above_3e9_matches_continuous_limit(select_families):
    y = np.random.default_rng(5).negative_binomial(20, 20 / 4e9, (1, 30)).astype(float)
    scores = select_families(y, kind="count", families=["NBI", "PIG", "LOGNO", "PO"]).scores.set_index("family")
    # At this size the Poisson noise is negligible, so each family equals its continuous limit.
    limits = {"NBI": stats.gamma, "PIG": stats.invgauss, "LOGNO": stats.lognorm}
    for name, scipy_family in limits.items():
        expected = scipy_family.logpdf(y / 4e9, *scipy_family.fit(y[0] / 4e9, floc=0)).sum() - 30 * np.log(4e9)
        assert scores["loglik"][name] == pytest.approx(expected, abs=1e-4)
    assert (scores["status"] == "ok").all()


CANDIDATES = {
    "count": ["PO", "NBI", "NBII", "PIG", "ZINBI", "NO", "TF", "LO", "GA", "LOGNO", "logLO", "minmaxBE", "shiftGA"],
    "positive": ["NO", "GA", "IG", "BCCG", "LOGNO", "logLO", "minmaxBE", "shiftGA", "logLO+0", "ZAGA"],
    "unit": ["BE", "logitNO", "logitLO+01", "BEINF", "BEZI", "BEINF1"],
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in CANDIDATES.items() for name in names])
def test_predictive_probabilities_sum_to_one_on_original_scale(select_families, kind, name):
    rng = np.random.default_rng(6)
    y = {"count": rng.negative_binomial(3, 0.4, 80), "positive": rng.gamma(9, 3, 80), "unit": rng.beta(8, 5, 80)}[kind]
    offset = None if kind == "unit" else rng.normal(0, 0.2, 80)
    result = select_families(y[None], kind=kind, families=name, offset=offset, cv=None, criterion="aic")

    step = {"count": 1.0, "positive": 0.01, "unit": 1e-5}[kind]
    grid_range = {"count": (0, 50_000), "positive": (-200.005, 2000), "unit": (step / 2, 1)}[kind]
    grid = np.arange(*grid_range, step)
    values = np.concatenate([grid, result.plan.candidates[0].mass_points])[None]
    designs = dict.fromkeys(("mu", "sigma", "nu", "tau", "intercept"), ModelMatrix.create_intercept_only(values.size))
    offsets = None if offset is None else np.full(values.shape, 0.3)
    predictive = result.build_predictive(0, np.array([0]), Observations(values, None, offsets, designs))
    probability = np.exp(predictive.compute_log_probability())[0]
    assert probability[: len(grid)].sum() * step + probability[len(grid) :].sum() == pytest.approx(1, abs=1e-6)


def test_zanbi_gives_held_out_two_non_negligible_probability_after_training_on_ones(select_families):
    y = np.array([[2, 1, 1, 1, *[0] * 16]])
    result = select_families(y, families="ZANBI", cv=np.arange(20) % 4, offset=np.full(20, 9.0))
    assert result.pointwise(result.best.index[0]).iloc[0, 0] > -8


@pytest.mark.parametrize("kind", ["count", "positive", "unit", "real"])
def test_families_all_contains_no_duplicate_distributions(select_families, kind):
    data = pc.example("mouse_gut")
    counts = data.matrix[(data.matrix > 0).mean(axis=1).between(0.5, 0.9)].iloc[:8]
    values = {"count": counts, "positive": counts / 3, "unit": counts / 2000, "real": np.log(counts + 1.5)}[kind]
    result = select_families(
        values, data.samples, "~ diet + relativeTime", families="all", kind=kind, cv=None, criterion="aic"
    )
    aic = result.scores.pivot(index="family", columns="feature", values="aic")
    assert len(aic) >= 12
    assert not aic.round(3).duplicated().any()
    assert aic.isna().to_numpy().sum() == (result.scores["status"] != "ok").sum()
