import numpy as np
import pandas as pd
import pytest
from scipy import stats

import perseo_cv as pc

QUANTILE_PROBABILITIES = {"q0.001": 0.001, "median": 0.5, "q0.9": 0.9}


def get_candidate_weights(result):
    return result.scores.set_index(["feature", "family"])["weight"]


def test_predict_returns_quantiles_and_mean_on_original_scale(select_families, positive_matrix, sample_table):
    result = select_families(positive_matrix, sample_table, "~ group", families="LOGNO", shrinkage=0, offset=None)
    table = result.predict(pd.DataFrame({"group": ["b"]}, ["new"]), quantiles=[0.001, 0.9])
    assert list(table.columns) == ["median", "q0.001", "q0.9", "mean"]
    for feature, log_values in np.log(positive_matrix).iterrows():
        by_group = log_values.groupby(sample_table["group"])
        distribution = stats.lognorm(
            (log_values - by_group.transform("mean")).std(ddof=0), scale=np.exp(by_group.mean()["b"])
        )
        expected = [*distribution.ppf([0.5, 0.001, 0.9]), distribution.mean()]
        np.testing.assert_allclose(table.loc[feature, "new"], expected, rtol=1e-5)


def test_predicted_counts_scale_with_offset(select_families, count_matrix):
    size_factors = pd.Series(np.linspace(0.5, 2, 40), count_matrix.columns)
    table = select_families(count_matrix, families="PO", offset=np.log(size_factors), shrinkage=0).predict(
        features=["g7", "g2"]
    )
    means = np.outer(count_matrix.loc[["g7", "g2"]].sum(axis=1) / size_factors.sum(), size_factors).ravel()
    np.testing.assert_allclose(table["mean"], means, rtol=1e-6)
    np.testing.assert_array_equal(table["q0.975"], stats.poisson.ppf(0.975, means))
    assert table.index[0] == ("g7", "s00")


def test_predict_estimates_size_factors_of_new_samples_from_matrix(select_families, count_matrix):
    result = select_families(count_matrix, families="NBI")
    deep_prediction = result.predict(matrix=(3 * count_matrix[["s05"]]).set_axis(["deep"], axis=1))
    np.testing.assert_allclose(
        deep_prediction["mean"], 3 * result.predict().xs("s05", level="sample")["mean"], rtol=0.01
    )


@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_mixture_quantiles_invert_the_mixture_cdf(select_families, positive_matrix, unit):
    positive_matrix.iloc[:, :4] = 0.0
    positive_matrix *= unit
    result = select_families(positive_matrix, families=["LOGNO+0", "GA+0"], kind="positive", shrinkage=0, offset=None)
    table, weights = result.predict(quantiles=[0.001, 0.9], mixture=True), get_candidate_weights(result)
    for feature, y in positive_matrix.iloc[:, 4:].iterrows():
        distributions = {
            name: distribution(*distribution.fit(y / unit, floc=0))
            for name, distribution in (("LOGNO+0", stats.lognorm), ("GA+0", stats.gamma))
        }
        row = table.loc[feature, "s00"] / unit
        assert row["q0.001"] == 0
        cdf = sum(
            weights[feature, name] * distribution.cdf(row[["median", "q0.9"]])
            for name, distribution in distributions.items()
        )
        np.testing.assert_allclose(0.1 + 0.9 * cdf, [0.5, 0.9], rtol=1e-5)
        mean = sum(weights[feature, name] * distribution.mean() for name, distribution in distributions.items())
        assert row["mean"] == pytest.approx(0.9 * mean, rel=1e-5)


def test_mixture_quantile_of_counts_is_smallest_count_whose_cdf_reaches_probability(select_families):
    rng = np.random.default_rng(3)
    counts = pd.DataFrame(rng.negative_binomial(3, 3 / (3 + np.geomspace(0.7, 30, 40)[:, None]), (40, 12)))
    result = select_families(counts, families=["PO", "GEOM"], offset=None, shrinkage=0)
    table, weights = result.predict(quantiles=[0.001, 0.9], mixture=True), get_candidate_weights(result)
    assert weights.between(0.1, 0.9).sum() > 10
    for feature, mean in counts.mean(axis=1).items():
        feature_weights, grid = weights[str(feature)], np.arange(1000)
        cdf = feature_weights["PO"] * stats.poisson.cdf(grid, mean) + feature_weights["GEOM"] * stats.nbinom.cdf(
            grid, 1, 1 / (1 + mean)
        )
        assert (
            table.loc[(str(feature), "0"), list(QUANTILE_PROBABILITIES)].tolist()
            == np.searchsorted(cdf, [*QUANTILE_PROBABILITIES.values()]).tolist()
        )


def test_mixture_quantiles_invert_the_mixture_cdf_for_negative_values(select_families, positive_matrix):
    values = np.log(positive_matrix) - 5
    result = select_families(values, families=["NO", "LO"], shrinkage=0)
    table, weights = result.predict(quantiles=[0.001, 0.9], mixture=True), get_candidate_weights(result)
    for feature, y in values.iterrows():
        quantiles, distributions = (
            table.loc[(feature, "s00"), list(QUANTILE_PROBABILITIES)],
            {"NO": stats.norm, "LO": stats.logistic},
        )
        cdf = sum(
            weights[feature, name] * distribution.cdf(quantiles, *distribution.fit(y))
            for name, distribution in distributions.items()
        )
        np.testing.assert_allclose(cdf, list(QUANTILE_PROBABILITIES.values()), rtol=1e-4)


def test_non_estimable_predictions_are_nan(select_families, positive_matrix, sample_table):
    positive_matrix.loc["m0", sample_table["group"] == "b"], positive_matrix.loc["m1"] = np.nan, 5.0
    medians = select_families(positive_matrix, sample_table, "~ group").predict()["median"].unstack()
    assert medians.loc["m0"].isna().tolist() == (sample_table["group"] == "b").tolist()
    assert medians.loc["m1"].isna().all()
    assert medians.drop(["m0", "m1"]).notna().all(axis=None)


def test_log_t_family_predicts_infinite_mean_and_finite_quantiles(select_families, positive_matrix):
    table = select_families(positive_matrix, families="logTF").predict()
    assert np.isposinf(table["mean"]).all()
    assert np.isfinite(table.drop(columns="mean")).all(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantiles": [5, 95]}, "between 0 and 1"),
        ({"quantiles": 1.0}, "between 0 and 1"),
        ({"features": "m99"}, "Unknown feature"),
        ({"trials": 5}, "new samples"),
        ({"samples": pd.DataFrame({"group": ["c"]}, ["new"])}, "group"),
    ],
)
def test_invalid_predict_arguments_raise_input_error(select_families, positive_matrix, sample_table, options, message):
    with pytest.raises(pc.InputError, match=message):
        select_families(positive_matrix, sample_table, "~ group", families="LOGNO").predict(**options)


def test_mixture_quantiles_keep_precision_under_large_location_shift(select_families, positive_matrix):
    unshifted, shifted = (
        select_families(np.log(positive_matrix) + origin, families=["NO", "LO"], kind="real").predict(mixture=True)
        - origin
        for origin in (0.0, 1e9)
    )
    np.testing.assert_allclose(shifted, unshifted, atol=1e-4)


@pytest.mark.parametrize("mixture", [False, True])
def test_count_quantiles_do_not_depend_on_number_of_samples_predicted(
    select_families, sample_table, count_matrix, mixture
):
    matrix = count_matrix.mul(np.resize([0.01, 1, 1, 100], 60), axis=0).round()
    result = select_families(matrix, sample_table, "~ group", cv=2)
    joint_table = result.predict(sample_table, matrix=matrix, mixture=mixture)
    for start in range(0, 40, 10):
        subset_table = result.predict(sample_table, matrix=matrix.iloc[:, start : start + 10], mixture=mixture)
        np.testing.assert_allclose(subset_table, joint_table.loc[subset_table.index], rtol=1e-9)
