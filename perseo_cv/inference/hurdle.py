"""The hurdle (two-part) test, which tests for a difference with zeros included.

Its components are a test of the location of the values off the point masses, and a logistic regression for each point
mass and for zero inflation. Lancaster's method combines their p-values. Without masses only the location is tested.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.kinds import BINOMIAL
from perseo_cv.fitting.candidate import Candidate, parse_candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.inference.depth import add_depth_covariate, build_presence_data
from perseo_cv.inference.effects import get_effect_scale
from perseo_cv.inference.family_substitution import has_hurdle_component
from perseo_cv.inference.pvalues import combine_lancaster, compute_f_log_pvalue, invert_f_log_pvalue
from perseo_cv.inference.statistics import Comparison, RegressionTest
from perseo_cv.numerics.arrays import Floats
from perseo_cv.status import Status

# A sample dominates a feature if it contributes more than this fraction of the squared scores.
_DOMINANT_SCORE_FRACTION = 0.75
# Outliers and opposing components are reported only below this p-value, since a larger one leads to no discovery.
_CAVEAT_ALPHA = 0.05


class HurdleMass(NamedTuple):
    """A point mass, or the excess zeros of a zero-inflated family."""

    point: float
    membership: Floats
    """(n_features, n_samples): the probability of belonging to this mass. NaN for a value at another mass."""


@np.errstate(all="ignore")  # Untestable features give NaN, which their status explains.
def run_hurdle_test(data: Observations, candidate: Candidate, comparison: Comparison) -> pd.DataFrame:
    """Test a chunk of features under `candidate`, and return one row per feature.

    The columns are those of `RegressionTest.build_table`, `log_pvalue`, and `outlier`: the index of an excluded sample,
    or -1. Compressed `data` also gets `needs_uncompressed_test`, which marks the features with a dominant sample.
    """
    parameter = comparison.parameter
    off_mass_data = replace(data, y=np.where(np.isin(data.y, candidate.mass_points), np.nan, data.y))
    if parameter != "mu" and not _is_presence_test(candidate, comparison):
        return _add_log_pvalues(RegressionTest.from_data(off_mass_data, candidate, comparison, parameter).build_table())
    location_test = RegressionTest.from_data(off_mass_data, candidate, comparison, "mu") if parameter == "mu" else None
    masses = [HurdleMass(point, np.where(data.y == point, 1.0, 0 * off_mass_data.y)) for point in candidate.mass_points]
    if candidate.family.get_parameter_names("inflation"):
        mu_test = location_test or RegressionTest.from_data(off_mass_data, candidate, comparison, "mu")
        masses.append(HurdleMass(0.0, mu_test.compute_excess_zero_posterior()))
    if location_test is None:
        mass_names = list(candidate.mass_design_names)
        mass = masses[mass_names.index(parameter) if parameter in mass_names else 0]
        return _test_presence(mass, data, comparison).assign(scale=f"log2 odds ratio of {parameter}")
    table = _test_location(location_test)
    if not masses:
        return table
    # If depth determines which values are zero, it also selects the non-zero values, and so shifts their location.
    feature_indices = np.flatnonzero(np.isin(data.y, candidate.mass_points).any(axis=1))
    if comparison.is_depth_confounded and len(feature_indices):
        adjusted_data, adjusted_comparison = add_depth_covariate(off_mass_data, comparison, comparison.log_size_factors)
        adjusted_data = adjusted_data.select_features(feature_indices)
        adjusted_test = RegressionTest.from_data(adjusted_data, candidate, adjusted_comparison, "mu")
        table.loc[feature_indices] = _test_location(adjusted_test).set_axis(feature_indices)
    observed_masses = [mass for mass in masses if np.nansum(mass.membership) > 0]
    return _combine_hurdle_components(table, observed_masses, data, comparison) if observed_masses else table


def _is_presence_test(candidate: Candidate, comparison: Comparison) -> bool:
    """Return whether a parameter other than mu is tested by membership of a mass, instead of within the family."""
    parameter = comparison.parameter
    if parameter != comparison.design_name:
        return True
    return parameter not in candidate.family.get_parameter_names("inflation") and (
        parameter in candidate.mass_design_names or (parameter == "nu" and has_hurdle_component(candidate))
    )


def _add_log_pvalues(table: pd.DataFrame) -> pd.DataFrame:
    """Add the column `log_pvalue`, which is NaN for untested features, and the default `outlier` of -1."""
    log_pvalues = compute_f_log_pvalue(*(table[name].to_numpy(float) for name in ("f", "rank", "df")))
    return table.assign(log_pvalue=np.where(table["is_tested"].to_numpy(bool), log_pvalues, np.nan), outlier=-1)


def _test_location(location_test: RegressionTest) -> pd.DataFrame:
    """Return the table of `location_test`, guarded against outliers: one value is not a difference between groups.

    A significant feature with a dominant sample is tested again without that sample, and keeps the larger p-value.
    """
    data, comparison = location_test.data, location_test.comparison
    table = _add_log_pvalues(location_test.build_table())
    if data.compressed:
        table["needs_uncompressed_test"] = False
    if comparison.clusters is not None:  # The sandwich variance already accounts for an outlier.
        return table
    dominant_samples, score_fractions = location_test.find_dominant_samples()
    is_significant = table["log_pvalue"] < np.log(_CAVEAT_ALPHA)
    feature_indices = np.flatnonzero((score_fractions > _DOMINANT_SCORE_FRACTION) & is_significant)
    if data.compressed:  # A compressed row is not a single sample, so it cannot be excluded.
        table.loc[feature_indices, "needs_uncompressed_test"] = True
    elif len(feature_indices):
        is_included = np.arange(data.y.shape[1]) != dominant_samples[feature_indices, None]
        reduced_data = data.select_features(feature_indices).select_entries(is_included)
        retest = RegressionTest.from_data(reduced_data, location_test.candidate, comparison, "mu")
        retested = _add_log_pvalues(retest.build_table()).set_axis(feature_indices)
        retested = retested.assign(status=Status.OUTLIER_EXCLUDED.value, outlier=dominant_samples[feature_indices])
        less_significant = retested[retested["log_pvalue"] > table["log_pvalue"][feature_indices]]
        table.loc[less_significant.index] = less_significant
    return table


def _test_presence(mass: HurdleMass, data: Observations, comparison: Comparison) -> pd.DataFrame:
    """Test membership of `mass` by logistic regression."""
    binary, comparison = build_presence_data(mass.membership, data, comparison)
    comparison = replace(comparison, kind=BINOMIAL)
    presence_test = RegressionTest.from_data(binary, parse_candidate("BI", BINOMIAL), comparison, "mu")
    table = presence_test.build_table(is_binary=True)
    membership = np.where(data.compressed.weight > 0, mass.membership, np.nan) if data.compressed else mass.membership
    is_constant = ~(np.fmax.reduce(membership, axis=1) > np.fmin.reduce(membership, axis=1))
    table.loc[is_constant, "status"] = Status.CONSTANT_PRESENCE.value
    table.loc[is_constant, "is_tested"] = False
    return _add_log_pvalues(table)


def _combine_hurdle_components(
    location: pd.DataFrame, masses: list[HurdleMass], data: Observations, comparison: Comparison
) -> pd.DataFrame:
    """Test each of `masses`, and combine their p-values and effects with those in the table `location`.

    A component's weight is the fraction of the pairs of samples that it can distinguish: for the location the pairs
    with both values off the masses, and for a mass the pairs with exactly one value at it.
    """
    components = [location, *(_test_presence(mass, data, comparison) for mass in masses)]
    n_observed = data.count_samples(~np.isnan(data.y))
    mass_fractions = [np.nansum(data.apply_weights(mass.membership), axis=1) / n_observed for mass in masses]
    pair_fractions = [
        np.square(1 - sum(mass_fractions)),
        *(2 * fraction * (1 - fraction) for fraction in mass_fractions),
    ]
    weights = np.array(pair_fractions) * np.array([component["is_tested"].to_numpy(bool) for component in components])
    log_pvalues = np.array([component["log_pvalue"] for component in components])
    # If a group is entirely at a mass, the location is untested, and the row is that of the first tested mass.
    table = location.mask(pd.Series(weights[0] == 0), components[1], axis=0)
    for component, weight in zip(components[2:], weights[2:], strict=True):
        table = table.mask(pd.Series(~table["is_tested"].to_numpy(bool) & (weight > 0)), component, axis=0)
    table["status"] = np.where(weights[0] > 0, location["status"], Status.POINT_MASS_ONLY)
    if comparison.hypothesis.is_joint:
        table["log_pvalue"] = combine_lancaster(log_pvalues, weights)
    else:
        # Combine the one-sided p-values in each direction, and double the smaller result.
        mass_signs = (
            component["sign"] * (2 * mass.point - 1) for mass, component in zip(masses, components[1:], strict=True)
        )
        signs = np.array([location["sign"], *mass_signs])
        log_same_side, log_opposite_side = log_pvalues - np.log(2), np.log1p(-np.exp(log_pvalues) / 2)
        log_increase, log_decrease = (
            combine_lancaster(np.where(signs == sign, log_same_side, log_opposite_side), weights) for sign in (1, -1)
        )
        table["log_pvalue"] = np.minimum(np.log(2) + np.minimum(log_increase, log_decrease), 0.0)
        direction = np.where(log_increase < log_decrease, 1.0, -1.0)
        table = table.assign(**_compute_hurdle_effect(components, masses, weights, direction, data, comparison))
        table["status"] = table["status"].mask(
            table.pop("is_opposed") & (table["log_pvalue"] < np.log(_CAVEAT_ALPHA)), Status.OPPOSING_COMPONENTS.value
        )
    table["f"] = invert_f_log_pvalue(*(table[name].to_numpy(float) for name in ("log_pvalue", "rank", "df")))
    location_columns = location.columns.intersection(["scale", "min_pvalue", "needs_uncompressed_test"])
    table[location_columns] = location[location_columns]
    return table.where(pd.Series(weights[1:].any(axis=0)), location, axis=0)


def _compute_hurdle_effect(
    components: list[pd.DataFrame],
    masses: list[HurdleMass],
    weights: Floats,
    direction: Floats,
    data: Observations,
    comparison: Comparison,
) -> dict[str, np.ndarray]:
    """Return the columns of the effect on the probability-weighted mean of the location and the point masses.

    If the sign of that effect contradicts the test's `direction`, the components with the opposite sign are excluded
    from it, and `is_opposed` is True.
    """
    scale, location = get_effect_scale(comparison.kind), components[0]
    all_samples = np.ones(data.y.shape[1], bool)
    mean_abundance = scale.link.inverse(data.compute_mean_abundance(comparison.kind.support, all_samples))
    has_location = (weights[0] > 0) & location["effect"].notna().to_numpy()
    # The mean is weighted_sum / total_odds. The first axis of both is (tested, reference).
    weighted_sum = np.where(has_location, location[["tested", "reference"]].T, mean_abundance)
    total_odds = np.ones((2, 1))
    effects = [np.where(has_location, location["effect"], 0.0)]
    variance = np.where(has_location, location["standard_error"], 0.0) ** 2
    for mass, component, weight in zip(masses, components[1:], weights[1:], strict=True):
        previous_mean = weighted_sum / total_odds
        probability = np.where(weight > 0, component[["tested", "reference"]].T, 0.0)
        odds = np.exp(special.logit(probability))
        weighted_sum, total_odds = weighted_sum + mass.point * odds, total_odds + odds
        change = scale.link.forward(weighted_sum / total_odds) - scale.link.forward(previous_mean)
        effects.append(np.nan_to_num([1, -1] @ change) / scale.unit)
        standard_error = np.where(weight > 0, component["standard_error"], 0.0)
        variance = variance + np.square(standard_error * probability.mean(axis=0))
    is_opposed = np.sum(effects, axis=0) * direction < 0
    tested, reference = weighted_sum / total_odds
    return {
        "effect": np.sum(effects, axis=0, where=~is_opposed | (np.array(effects) * direction > 0)),
        "standard_error": np.sqrt(variance),
        "tested": tested,
        "reference": reference,
        "sign": direction,
        "is_opposed": is_opposed,
    }
