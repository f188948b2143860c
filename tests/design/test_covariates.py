"""Ordered categories, dates and codes for a missing value in the sample table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import perseo_cv as pc
from perseo_cv.design.contrasts import parse_hypotheses
from perseo_cv.errors import InputError, InputWarning
from perseo_cv.study.cohorts import build_cohort
from perseo_cv.study.study import prepare_study

SELECTION_DEFAULTS = {"families": "NBI", "cv": None, "criterion": "aic"}
STAGES = ["low", "mid", "high"]
AGES = np.arange(20, 80, 2.5)
DATES = pd.date_range("2021-01-01", periods=24, freq="10D")


@pytest.fixture
def prepare(count_matrix, sample_table):
    """`prepare_study` for a formula, with each keyword argument as a further column of the sample table."""
    return lambda formula, **columns: prepare_study(count_matrix, sample_table.assign(**columns), formula, cv=None)


def make_ordered(values, categories):
    return pd.Categorical(np.resize(values, 24), categories, ordered=True)


def encode_new_samples(study, **columns):
    """Return the last design column of new samples that have the covariates `columns`."""
    return build_cohort(study, None, pd.DataFrame(columns).rename("new{}".format)).designs["mu"].values[:, -1].tolist()


@pytest.mark.parametrize(
    ("comparison", "expected"),
    [
        ('stage > "low"', [0, 1, 1]),
        ('stage >= "high"', [0, 0, 1]),
        ('stage < "high"', [1, 1, 0]),
        ('"mid" <= stage', [0, 1, 1]),
        ('stage != "mid"', [1, 0, 1]),
        ('(stage > "none") & (stage <= "low")', [1, 0, 0]),
    ],
)
def test_comparison_uses_the_category_order_of_training(prepare, comparison, expected):
    study = prepare(f"~ I({comparison})", stage=make_ordered(STAGES, ["none", *STAGES]))
    assert study.designs["mu"].matrix[:, 1].tolist() == expected * 8
    for new_stages in (STAGES, pd.Categorical(STAGES, STAGES[::-1], ordered=True)):
        assert encode_new_samples(study, stage=new_stages) == expected


def test_numeric_categories_are_compared_in_their_declared_order(prepare):
    reversed_grades = prepare("~ I(grade > 2)", grade=make_ordered([1, 2, 3], [3, 2, 1]))
    assert encode_new_samples(reversed_grades, grade=[1, 2, 3]) == [1, 0, 0]
    doses = prepare("~ I(dose > 7)", dose=make_ordered([0, 5, 10], [0, 5, 10]))
    assert encode_new_samples(doses, dose=[5, 8, 10]) == [0, 1, 1]
    assert encode_new_samples(prepare('~ I(age > "50")'), age=[9, 100]) == [0, 1]


def test_two_ordered_columns_are_compared_only_if_they_share_their_categories(prepare):
    before, after = make_ordered(["mid"], STAGES), make_ordered(STAGES, STAGES)
    assert prepare("~ I(after > before)", before=before, after=after).designs["mu"].matrix[:3, 1].tolist() == [0, 0, 1]
    with pytest.raises(InputError, match="'after', 'before' have different categories"):
        prepare("~ I(after > before)", before=make_ordered(["mid"], STAGES[::-1]), after=after)


@pytest.mark.parametrize("dtype", [str, object, "category"])
def test_unordered_text_rejects_an_order_comparison(prepare, dtype):
    with pytest.raises(InputError, match=r"'stage' have no order.*I\(stage != 'low'\).*ordered"):
        prepare('~ I(stage > "low")', stage=pd.array(STAGES * 8, dtype=dtype))


def test_level_outside_the_categories_is_rejected(prepare):
    with pytest.raises(InputError, match=r"Unknown level 'hihg'.*Choose from: low, mid, high"):
        prepare('~ I(stage < "hihg")', stage=make_ordered(STAGES, STAGES))
    with pytest.raises(InputError, match="Unknown level of stage 'severe'"):
        encode_new_samples(prepare('~ I(stage > "low")', stage=make_ordered(STAGES, STAGES)), stage=["severe"])


def test_levels_that_a_comparison_merges_are_not_contrasted(prepare):
    design = prepare('~ I(stage > "low")', stage=make_ordered(STAGES, STAGES)).designs["mu"]
    assert [hypothesis.label for hypothesis in parse_hypotheses(design, "stage", None)] == ['I(stage > "low")[T.True]']
    assert parse_hypotheses(design, ["stage", "high", "low"], None)[0].label == "stage: high vs low"
    with pytest.raises(InputError, match="gives 'high' and 'mid' the same effect"):
        parse_hypotheses(design, ["stage", "high", "mid"], None)


def test_category_order_persists_after_loading(select_families, count_matrix, sample_table, tmp_path):
    sample_table["stage"] = make_ordered(STAGES, STAGES)
    select_families(count_matrix, sample_table, '~ I(stage > "low")').save(tmp_path)
    assert encode_new_samples(pc.load(tmp_path, progress=False).study, stage=STAGES) == [0, 1, 1]


@pytest.mark.parametrize("stages", [make_ordered(STAGES, STAGES), STAGES * 8], ids=["ordered", "text"])
def test_saved_alphabetical_comparison_loads_with_its_own_order(
    select_families, count_matrix, sample_table, tmp_path, stages
):
    """Alphabetically only mid is above low, so an earlier version saved the design of `stage == "mid"`."""
    result = select_families(count_matrix, sample_table.assign(stage=stages), "~ I(stage == 'mid')")
    result.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace("stage == 'mid'", "stage > 'low'"))
    with pytest.warns(InputWarning, match="alphabetically"):
        loaded = pc.load(tmp_path, progress=False)
    assert encode_new_samples(loaded.study, stage=STAGES) == [0, 1, 0]
    np.testing.assert_array_equal(loaded.test()["pvalue"], result.test()["pvalue"])


@pytest.mark.parametrize("dates", [DATES, DATES.astype(str), DATES.date], ids=["datetime", "text", "date"])
def test_dates_give_a_trend_and_compare_chronologically(prepare, dates):
    trend = prepare("~ group + days(collected)", collected=dates)
    assert trend.designs["mu"].matrix[:, 2].tolist() == list(range(18628, 18868, 10))
    assert encode_new_samples(trend, group=["a"], collected=["2021-01-02 12:00"]) == [18629.5]
    assert [test.label for test in parse_hypotheses(trend.designs["mu"], "collected", None)] == ["days(collected)"]
    later = prepare('~ I(collected > "2021-01-11")', collected=dates)
    assert later.designs["mu"].matrix[:4, 1].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("formula", "dates", "cause"),
    [
        ("~ group + collected", DATES.astype(str), "25 columns.*dates, which are a factor"),
        ("~ group + collected", DATES.strftime("%d/%m/%Y"), "25 columns.*dates, which are a factor"),
        ("~ group + collected", DATES[:6].repeat(4), "confounded.*dates, which are a factor"),
        ("~ ns(collected, df=3)", DATES.date, "must be numeric here, but has dates"),
        ("~ pb(collected)", DATES.astype(str), "must be numeric here, but has dates"),
    ],
)
def test_error_about_dates_says_how_to_fit_a_trend(prepare, formula, dates, cause):
    with pytest.raises(InputError, match=rf"{cause}.*write days\(collected\)"):
        prepare(formula, collected=dates)


def test_datetimes_used_as_numbers_keep_the_resolution_of_training(prepare):
    study = prepare("~ scale(collected)", collected=DATES.as_unit("s"))
    assert encode_new_samples(study, collected=DATES.as_unit("ns")) == study.designs["mu"].matrix[:, 1].tolist()


def test_summary_suggests_a_trend_for_dates_that_fit_as_a_factor(prepare):
    assert "write days(collected)" in " ".join(prepare("~ collected", collected=DATES[:6].repeat(4)).notes)


@pytest.mark.parametrize("formula", ["~ days(collected)", '~ I(collected > "2021-03-01")'])
def test_dates_that_are_not_iso_8601_are_not_guessed(prepare, formula):
    with pytest.raises(InputError, match="YYYY-MM-DD, but the column 'collected' has 01/01/2021"):
        prepare(formula, collected=DATES.strftime("%d/%m/%Y"))


@pytest.mark.parametrize(
    ("values", "code"),
    [
        *((AGES, code) for code in (-999, -99, -9, -1, -666, -1000, 999, 998, 999.9, 8888, 9999)),
        (AGES / 3 + 12, 99),
        (AGES - 50, -999),
        ([1, 2], 9),
        ([0, 500, 50_000], -999),
    ],
)
def test_code_for_a_missing_value_is_rejected(prepare, values, code):
    with pytest.raises(InputError, match=rf"'x' has {code} in s0, far from.*empty.*write I\(x\)"):
        prepare("~ x", x=[code, *np.resize(values, 23)])


@pytest.mark.parametrize("formula", ["~ log(age)", "~ pb(age)", "~ I(age > 50)", "~ group:age"])
def test_codes_are_rejected_in_any_numeric_term(prepare, formula):
    with pytest.raises(InputError, match=r"-999 in s0, 999 in s1, far from its other values \(25 to 77.5\)"):
        prepare(formula, age=[-999, 999, *AGES[2:]])


@pytest.mark.parametrize("formula", ["~ I(x)", "~ poly(I(x), 2)", "~ C(x)", "~ I(x == 1)", "~ label", "~ (1 | x)"])
def test_code_is_accepted_if_declared_real_or_used_as_a_category(prepare, formula):
    values = [1, 2, -999] * 8
    assert len(prepare(formula, x=values, label=pd.Categorical(values)).dataset.sample_ids) == 24


@pytest.mark.parametrize(
    "values",
    [
        [0, 0.1, 1, 10, 100, 10_000],
        [1, 3, 9],
        [0, 111, 333, 999],
        [0, 999],
        [95, 96, 97, 98, 99],
        [98.2, 98.4, 98.6, 99.9],
        [0, 1, 2, 9],
        [-1, 1, 2, 3, 4, 5, 6, 7],
        [-10, 0, 5, 10, 15, 20, 25, 30],
        [-1, 1],
        [-1, 0, 1],
        [-10, 0, 15, 30, 60, 90, 120, 180],
        [-1, 1, 2, 3, 7, 14, 21, 28],
        [*AGES[1:], 99],
        *(np.random.default_rng(seed).lognormal(2, 3, 24).round() for seed in range(5)),
    ],
)
def test_skewed_and_coded_covariates_are_accepted(prepare, values):
    assert prepare("~ x", x=np.resize(values, 24)).designs["mu"].columns == ("Intercept", "x")


def test_code_is_rejected_in_new_samples_unless_declared_real(prepare):
    with pytest.raises(InputError, match=r"-999 in new0.*of the training run"):
        encode_new_samples(prepare("~ age"), age=[-999])
    assert encode_new_samples(prepare("~ age"), age=["99"]) == [99]
    assert encode_new_samples(prepare("~ I(age)"), age=[-999]) == [-999]


@pytest.mark.parametrize("formula", ["~ age", "~ group + bs(age, df=3)"])
def test_summary_gives_the_range_of_a_numeric_covariate(prepare, formula):
    assert "age ranges from 20 to 77.5" in " ".join(prepare(formula, age=AGES).notes)


@pytest.mark.parametrize(
    "dates",
    [
        DATES.tz_localize("Europe/Berlin"),
        DATES.tz_localize("America/New_York").astype(str),
        DATES.strftime("%Y/%m/%d"),
        pd.array(DATES.date, dtype=pd.ArrowDtype(pa.date32())),
    ],
    ids=["time zone", "text with offsets", "slashes", "arrow"],
)
def test_dates_of_any_type_give_their_local_day(prepare, dates):
    later = prepare('~ I(collected >= "2021-01-11") + I(collected <= "2021-01-21")', collected=dates)
    assert later.designs["mu"].matrix[:4, 1:].tolist() == [[0, 1], [1, 1], [1, 1], [1, 0]]
    trend = prepare("~ days(collected)", collected=dates)
    assert trend.designs["mu"].matrix[:, 1].tolist() == list(range(18628, 18868, 10))
    assert encode_new_samples(trend, collected=dates[:2]) == encode_new_samples(trend, collected=DATES[:2])


def test_new_datetimes_are_converted_to_the_time_zone_of_training(prepare):
    dates = DATES.tz_localize("Asia/Tokyo")
    study = prepare("~ days(collected)", collected=dates)
    assert encode_new_samples(study, collected=dates[:1].tz_convert("UTC")) == [18628]


@pytest.mark.parametrize("dates", [DATES, DATES.strftime("%Y-%m")], ids=["days", "months"])
def test_dates_are_compared_with_a_month(prepare, dates):
    study = prepare('~ I(collected >= "2021-02")', collected=dates)
    assert study.designs["mu"].matrix[:, 1].tolist() == [0] * 4 + [1] * 20
