"""Parsing and validation of random intercepts and smoothers, and their handling in cross-validation folds."""

import numpy as np
import pandas as pd
import pytest

import perseo_cv as pc
from perseo_cv.design.contrasts import parse_hypotheses
from perseo_cv.design.formulas import parse_formula
from perseo_cv.study.study import prepare_study

SAMPLE_INDICES = np.arange(48)
SAMPLES = pd.DataFrame(
    {
        "donor": SAMPLE_INDICES // 4,
        "site name": np.where(SAMPLE_INDICES < 16, "north", np.where(SAMPLE_INDICES < 32, "south", "west")),
        "arm": np.resize(["a", "b"], 48),
        "batch": SAMPLE_INDICES % 5,
        "age": SAMPLE_INDICES * 7 % 48,
        "id": SAMPLE_INDICES,
        "twin": SAMPLE_INDICES // 4 + 100,
    }
)
VALUES = np.random.default_rng(0).normal(size=(3, 48))


@pytest.mark.parametrize(
    ("formula_text", "expected_groupings", "expected_term_count"),
    [
        ("~ arm + (1 | donor)", [("donor",)], 2),
        ("random(donor) + arm", [("donor",)], 2),
        ("~ (1|factor(donor))", [("donor",)], 1),
        ("~ arm + (1 | donor) - 1", [("donor",)], 1),
        ("~ (1 | `site name`/donor) + (1|donor:arm)", [("site name",), ("site name", "donor"), ("donor", "arm")], 1),
        ("~ I((age > 9) | (age < 2)) + (1 | donor) + I(age > 20)", [("donor",)], 3),
    ],
)
def test_parse_formula_accepts_every_random_intercept_syntax(formula_text, expected_groupings, expected_term_count):
    formula = parse_formula(formula_text, list(SAMPLES))
    assert (list(formula.groupings), len(formula.terms)) == (expected_groupings, expected_term_count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "~ (age | donor)"}, r"\(age \| donor\) has a random slope"),
        ({"design": "~ (1 + arm || donor)"}, "random slope"),
        ({"design": "~ arm * (1 | donor)"}, "must be a separate term"),
        ({"design": "~ arm + 1 | donor"}, "must be a separate term"),
        ({"design": "~ arm:random(donor)"}, "must be a separate term"),
        ({"design": "~ (1 | log(donor))"}, "must be a column"),
        ({"design": "~ (1 | id)"}, "Every sample has a different id"),
        ({"design": "~ C(donor) + (1 | donor)"}, "already fit a separate mean for every donor"),
        ({"design": "~ (1 | donor) + (1 | twin)"}, "the same groups"),
        ({"sigma_design": "~ (1 | donor)"}, "only the design of mu"),
        ({"design": "~ log(pb(age))"}, "pb is inside"),
        ({"design": "~ pb(age):pb(id)"}, "Two smoothers"),
        ({"design": "~ pb(age):id"}, "factors only"),
        ({"design": "~ pb(arm)"}, "must be numeric"),
        ({"design": "~ pb(age > 9)"}, "three distinct values"),
        ({"design": "~ pb(age, df=3)"}, "cannot be computed"),
    ],
)
def test_invalid_random_terms_and_smoothers_are_rejected(options, message):
    with pytest.raises(pc.InputError, match=message):
        prepare_study(VALUES, SAMPLES, **options)


def is_group_split(study, column):
    groups = SAMPLES[column].to_numpy()
    return any(np.isin(groups[test], groups[train]).any() for train, test in study.splits)


@pytest.mark.parametrize(
    ("design", "outermost_column"),
    [
        ("~ (1 | donor:arm) + (1 | donor)", "donor"),
        ("~ (1 | batch) + (1 | donor)", "donor"),
        ("~ (1 | donor) + (1 | `site name`)", "site name"),
    ],
)
def test_folds_do_not_split_the_outermost_groups(design, outermost_column):
    study = prepare_study(VALUES, SAMPLES, design)
    assert (
        study.groups == outermost_column
        and not is_group_split(study, outermost_column)
        and not study.has_unmodelled_groups
    )


@pytest.mark.parametrize("options", [{"groups": False}, {"groups": "batch"}, {"cv": "batch"}])
def test_groups_and_cv_options_override_grouping_by_the_random_intercept(options):
    study = prepare_study(VALUES, SAMPLES, "~ (1 | donor)", **options)
    assert is_group_split(study, "donor") and "never splitting a donor" not in study.cv_description


def test_random_intercept_is_rejected_as_a_contrast(select_families):
    result = select_families(VALUES, SAMPLES, "~ arm + (1 | donor)", groups="donor", families=["NO"])
    assert result.test()["contrast"].iloc[0] == "arm: b vs a"
    with pytest.raises(pc.InputError, match="is a random intercept"):
        result.test("donor")


def test_interaction_with_a_smoother_can_be_named_by_its_variables():
    design = prepare_study(VALUES, SAMPLES, "~ arm * pb(age) + (1 | donor) + (1 | donor:arm)").designs["mu"]
    for name in ("arm:age", "age:arm", "arm:pb(age)"):
        assert parse_hypotheses(design, None, name)[0].label == "arm:pb(age)"
    with pytest.raises(pc.InputError, match="is a random intercept"):
        parse_hypotheses(design, None, "donor:arm")


def test_numeric_group_id_is_recognised_in_a_column_of_mixed_types():
    design = prepare_study(VALUES, SAMPLES, "~ (1 | donor)").designs["mu"]
    (donor_term,) = design.build_model_matrix(pd.DataFrame({"donor": [3.0, 3, "3", "new", None]})).random_terms
    assert (
        donor_term.level_indices[0]
        == donor_term.level_indices[1]
        == donor_term.level_indices[2]
        < donor_term.level_indices[3]
        == donor_term.level_indices[4]
        == 12
    )


@pytest.mark.parametrize("family", ["NO", "LO", "GA"])
def test_variance_fractions_use_the_mean_of_unequal_residual_variances(select_families, family):
    samples = pd.DataFrame({"arm": np.resize(["a", "b"], 2000), "side": np.repeat(["x", "y"], 1000)})
    sd, rng = np.where(samples["arm"] == "a", 0.02, 0.2), np.random.default_rng(1)
    noise = rng.logistic(0, sd / np.sqrt(3), (4, 2000)) if family == "LO" else rng.normal(0, sd, (4, 2000))
    values = noise + 0.2 * (samples["side"] == "y").to_numpy()
    values, kind = (np.exp(values), "positive") if family == "GA" else (values, "real")
    options = {"kind": kind, "families": [family], "offset": None}
    variance_fractions = select_families(values, samples, "~ side", sigma_design="~ arm", **options).variance()
    np.testing.assert_allclose(variance_fractions["side"], 0.01 / (0.01 + np.mean(sd**2)), atol=0.04)


def test_fold_smoother_basis_depends_only_on_training_samples():
    design = prepare_study(VALUES, SAMPLES, "~ pb(age)").designs["mu"]
    train = np.flatnonzero(SAMPLES["age"] < 30)
    (smoother,) = design.build_fold_model_matrix(train).random_terms
    linear_basis = np.vander(SAMPLES["age"].to_numpy(float), 2)
    np.testing.assert_allclose(linear_basis[train].T @ smoother.columns[train], 0, atol=1e-8)
    extrapolated_indices = np.argsort(SAMPLES["age"].to_numpy())[30:]
    np.testing.assert_allclose(np.diff(smoother.columns[extrapolated_indices], 2, axis=0), 0, atol=1e-10)
