import pickle

import numpy as np
import pandas as pd
import patsy
import pytest

from perseo_cv.errors import InputError, InputWarning
from perseo_cv.study.study import prepare_study
from tests.helpers import compute_offset, learn_fixed_prior_states


def build_mu_design(count_matrix, sample_table, formula):
    return prepare_study(count_matrix, sample_table, formula, cv=None, offset=None).designs["mu"]


def compute_projection_matrix(matrix):
    return matrix @ np.linalg.pinv(matrix)


@pytest.mark.parametrize(
    "formula",
    [
        "~ 1",
        "~ group + age",
        "group * age",
        "~ 0 + group",
        "~ group:age - 1",
        "~ group / C(batch)",
        "~ (group + C(batch) + age)**2",
        "~ C(group, Treatment('b')) + C(batch, Sum)",
        "~ C(batch, Helmert) + C(group, levels=['b', 'a'])",
        "~ np.log(age) + I(age**2 / 100)",
        "~ I(age > 50) + I(group == 'a')",
        "~ center(age) - 1",
        "~ group + bs(age, df=5)",
        "~ bs(age, knots=[40, 60], degree=2):group",
        "~ cr(age, df=3, constraints='center')",
        "~ cr(age, df=3) - 1",
        "~ cr(age, df=4) + group",
        "~ cr(age, df=3):group",
        "~ cc(age, df=4, lower_bound=0, upper_bound=100)",
        "~ bs(age, df=5, include_intercept=True)",
        "~ I((age > 50) & (batch == 1)) + I((age > 70) | (batch == 2))",
        "~ Q('age')",
    ],
)
def test_design_matrix_spans_the_same_column_space_as_patsy(count_matrix, sample_table, formula):
    sample_table["batch"] = [1, 2, 3] * 8
    design = build_mu_design(count_matrix, sample_table, formula)
    np.testing.assert_allclose(
        compute_projection_matrix(design.matrix),
        compute_projection_matrix(np.array(patsy.dmatrix(formula, sample_table))),
        atol=1e-9,
    )
    restored = pickle.loads(pickle.dumps(design))
    np.testing.assert_allclose(restored.encode_samples(sample_table.iloc[[20, 3]]), design.matrix[[20, 3]], atol=1e-12)
    assert sorted(column_index for term in design.terms for column_index in term.columns) == list(
        range(len(design.columns))
    )


def test_r_formula_syntax_gives_the_same_design_as_python_syntax(count_matrix, sample_table):
    sample_table["batch"] = [1, 2, 3] * 8
    python_design = build_mu_design(
        count_matrix, sample_table, "~ C(batch) + I(2 * age**2 + 1) + C(group, Treatment('b'))"
    )
    r_design = build_mu_design(
        count_matrix, sample_table, "~ as.factor(batch) + I(2 * age^2 + 1) + relevel(factor(group), ref='b')"
    )
    np.testing.assert_array_equal(r_design.matrix, python_design.matrix)
    assert r_design.levels == python_design.levels


def test_datetime_and_iso_string_encode_to_the_same_level(count_matrix, sample_table):
    samples_with_dates = sample_table.assign(day=["2020-01-01", "2021-06-30"] * 12)
    design = build_mu_design(count_matrix, samples_with_dates.astype({"day": "datetime64[ns]"}), "~ day")
    np.testing.assert_array_equal(design.encode_samples(samples_with_dates), design.matrix)


def test_poly_spans_the_powers_and_scale_standardises(count_matrix, sample_table):
    powers = np.vander(sample_table["age"] / 50, 4)
    np.testing.assert_allclose(
        compute_projection_matrix(build_mu_design(count_matrix, sample_table, "~ poly(age, 3)").matrix),
        compute_projection_matrix(powers),
        atol=1e-9,
    )
    np.testing.assert_allclose(
        build_mu_design(count_matrix, sample_table, "~ scale(age)").matrix[:, 1],
        (sample_table.age - sample_table.age.mean()) / sample_table.age.std(),
    )


def test_special_characters_in_levels_and_column_names_are_preserved(count_matrix, sample_table):
    levels = ["CD4+ [x]-1", "KO_vs_WT", "f0[T.1]", "non responder"]
    sample_table = pd.DataFrame(
        {
            "cell-type": levels * 6,
            "age at dx": sample_table.age,
            "class": sample_table.group,
            "dose.µg": sample_table.age**2,
        }
    )
    design = build_mu_design(
        count_matrix,
        sample_table,
        "~ C(`cell-type`, contr.treatment('KO_vs_WT')) + log(`age at dx`) + C(class) + I(dose.µg)",
    )
    assert design.levels == {"cell-type": ("KO_vs_WT", "CD4+ [x]-1", "f0[T.1]", "non responder"), "class": ("a", "b")}
    assert design.columns[1].endswith("[T.CD4+ [x]-1]")
    new_samples = sample_table.iloc[[0, 0]].assign(**{"cell-type": ["KO_vs_WT", "non responder"]})
    np.testing.assert_array_equal(np.diff(design.encode_samples(new_samples), axis=0), [[0, 0, 0, 1, 0, 0, 0]])


def test_column_name_that_resembles_code_is_not_evaluated(count_matrix, sample_table, tmp_path):
    name = f"open({str(tmp_path / 'created')!r}, 'w')"
    design = build_mu_design(count_matrix, sample_table.rename(columns={"age": name}), f"~ `{name}` + log(`{name}`)")
    np.testing.assert_array_equal(design.matrix[:, 1], sample_table.age)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ cell-type", "`cell-type`"),
        ("~ group + age at dx", "`age at dx`"),
        ("~ grup", "Did you mean 'group'"),
        ("y ~ group", "left side"),
        ("~ group + (age | donor)", "random slope"),
        ("~ offset(age)", "as offset"),
        ("~ group +", "cannot be parsed"),
        ("~ log(age", "cannot be parsed"),
        ("~ age + age^2", "For a square"),
        ("~ 0", "no terms"),
        ("~ print(age)", "Unknown function 'print'"),
        ("~ I(age + (age).mean())", "Unknown function"),
        ("~ I(age[0])", "only columns"),
        ("~ I((age).real)", "only columns"),
        ("~ I(age + 9**9**9)", "not finite"),
        ("~ I('a' * 99999999999 + age)", "cannot be computed"),
        ("~ (age + group)**999999999", "expands"),
        ("~ " + "*".join(f"I(age + {i})" for i in range(40)), "expands"),
        ("~ " + ":".join(f"I(age > {i})" for i in range(30, 40)), "interaction"),
        ("~ bs(age, df=10**9)", "from 1 to 50"),
        ("~ poly(age, 30)", "distinct values"),
        ("~ bs(age, knots=[5])", "inside the range"),
        ("~ log(age - 30)", "not finite for these samples: s16, s2, s9"),
        ("~ log(group)", "'group' must be numeric"),
        ("~ C(group, Treatment('c'))", "Choose from: a, b"),
        ("~ C(group, levels=['B', 'a'])", "leave out b"),
        ("~ bs(age, df=4, extrapolation='zero')", "'clip' or 'extend'"),
        ("~ group + g3", "'g3' was read as a feature"),
        ("~ group + donor", "confounded terms: group, donor"),
        ("~ age + I(2 * age)", r"confounded terms: age, I\(2 \* age\)"),
        ("~ C(age)", "24 columns.*24 samples"),
        ("~ site", "'x' in every sample"),
        ("~ weight", "'unknown'"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_formula_raises_an_error_that_names_the_cause(count_matrix, sample_table, formula, message):
    sample_table = sample_table.assign(**{"cell-type": sample_table.group, "age at dx": sample_table.age, "site": "x"})
    sample_table["weight"] = ["unknown", *map(str, np.arange(23) // 2 + 60)]
    with pytest.raises(InputError, match=message):
        build_mu_design(count_matrix, sample_table, formula)


def test_unused_levels_are_dropped_and_level_order_is_preserved(count_matrix, sample_table):
    sample_table["group"] = pd.Categorical(sample_table.group, ["c", "b", "a"])
    assert build_mu_design(count_matrix, sample_table, "~ group").columns == ("Intercept", "group[T.a]")


def test_integer_coded_groups_are_numeric_and_a_note_suggests_a_factor(count_matrix, sample_table):
    sample_table["group"] = [1, 2, 3] * 8
    study = prepare_study(count_matrix, sample_table, "~ group + age")
    assert study.designs["mu"].levels == {}
    assert "C(group)" in " ".join(study.notes)
    assert "C(age)" not in " ".join(study.notes)
    design = build_mu_design(count_matrix, sample_table.astype({"group": float}), "~ C(group)")
    assert design.levels == {"group": ("1", "2", "3")}
    np.testing.assert_array_equal(design.encode_samples(pd.DataFrame({"group": ["3"]})), [[1, 0, 1]])


def test_missing_covariate_drops_its_sample_only_if_the_design_uses_it(count_matrix, sample_table):
    sample_table.loc["s3", "age"], sample_table.loc["s5", "group"], sample_table.loc["s7", "donor"] = np.nan, " ", None
    with pytest.warns(InputWarning, match="group for s5; age for s3"):
        study = prepare_study(count_matrix, sample_table, "~ group", sigma_design="~ age", offset=np.arange(24.0))
    assert list(study.dataset.sample_ids) == list(sample_table.index.drop(["s3", "s5"]))
    np.testing.assert_array_equal(
        compute_offset(study.get_chunk([0]), learn_fixed_prior_states(study)[0]), [np.delete(np.arange(24), [3, 5])]
    )
    assert "age for s3" in study.notes[-1]


def test_explicit_design_matrix_is_joined_by_sample_id(count_matrix, sample_table):
    formula_study = prepare_study(count_matrix, sample_table, "~ group + age")
    design_table = pd.DataFrame({"one": 1, "b": sample_table.group == "b", "age": sample_table.age})
    for design_matrix in (design_table.iloc[::-1], design_table.to_numpy(dtype=float)):
        study = prepare_study(count_matrix, design=design_matrix)
        np.testing.assert_array_equal(study.designs["mu"].matrix, formula_study.designs["mu"].matrix)
        np.testing.assert_equal(study.splits, formula_study.splits)


@pytest.mark.parametrize(
    "term", ["bs(age, df=4)", "ns(age, 3)", "cr(age, 4)", "cc(age, 4)", "poly(age, 2)", "scale(age)"]
)
def test_held_out_covariate_does_not_affect_the_training_design(count_matrix, sample_table, term):
    fold_labels = np.arange(24) % 4
    original_state = learn_fixed_prior_states(prepare_study(count_matrix, sample_table, f"~ {term}", cv=fold_labels))[1]
    sample_table.loc["s0", "age"] = 100
    perturbed_state = learn_fixed_prior_states(prepare_study(count_matrix, sample_table, f"~ {term}", cv=fold_labels))[
        1
    ]
    np.testing.assert_array_equal(original_state.designs["mu"].values[1:], perturbed_state.designs["mu"].values[1:])
    assert np.isfinite(perturbed_state.designs["mu"].values).all()


def test_fold_with_too_few_distinct_values_for_poly_leaves_a_sample_unscored(count_matrix, sample_table):
    sample_table["dose"] = [0, 1] * 11 + [0, 5]
    assert any("unscored: s23" in note for note in prepare_study(count_matrix, sample_table, "~ poly(dose, 2)").notes)


def test_fold_states_share_stateless_and_identical_design_matrices(count_matrix, sample_table):
    study = prepare_study(
        count_matrix, sample_table, "~ group", sigma_design="~ bs(age, df=3)", nu_design="~ bs(age, df=3)"
    )
    full_state, fold_state, *_ = learn_fixed_prior_states(study)
    assert fold_state.designs["mu"].values is full_state.designs["mu"].values
    assert fold_state.designs["sigma"] is fold_state.designs["nu"]
    assert fold_state.designs["nu"].values is not full_state.designs["nu"].values
