import numpy as np
import pandas as pd
import pytest

from tests.helpers import run_selection
from tests.report.helpers import (
    LONG_TAXON_IDS,
    MARKUP_FEATURE_IDS,
    MARKUP_LEVELS,
    MARKUP_SAMPLE_ID,
    SPREADSHEET_FORMULAS,
    parse_page,
    stub_static_plots,
)


@pytest.fixture(scope="session")
def cohorts():
    """Counts of 40 training and 12 new samples. Half the features have heavy tails, and one sample is an outlier."""
    rng = np.random.default_rng(0)
    ids = [MARKUP_SAMPLE_ID, *(f"s{i}" for i in range(1, 52))]
    samples = pd.DataFrame({"group": np.resize(MARKUP_LEVELS, 52), "donor": np.arange(52) // 2}, ids)
    means = np.geomspace(5, 5000, 80)[:, None] * np.ones(52)
    means[:8, 1::2] *= 8
    means[::2] *= np.exp(0.3 * rng.standard_t(3, (40, 52)).clip(-9, 9))
    means[:, 0] *= np.exp(rng.normal(0, 1.5, 80))
    values = rng.negative_binomial(20, 20 / (20 + means))
    values[10] = 0
    matrix = pd.DataFrame(values, [*MARKUP_FEATURE_IDS, *(f"g{i}" for i in range(len(MARKUP_FEATURE_IDS), 80))], ids)
    return [(matrix.iloc[:, sample_slice], samples.iloc[sample_slice]) for sample_slice in (slice(40), slice(40, None))]


@pytest.fixture(scope="session")
def result(cohorts):
    return run_selection(*cohorts[0], "~ group", families=["NBI", "PO", "logLO"], crps=True)


@pytest.fixture(scope="session")
def contrast_table(result):
    return result.test(["group", *MARKUP_LEVELS[::-1]])


@pytest.fixture(scope="session")
def validation_table(result, cohorts):
    return result.validate(*cohorts[1])


@pytest.fixture(scope="session")
def report_path(result, contrast_table, validation_table, tmp_path_factory):
    return result.report(
        tmp_path_factory.mktemp("page") / "report.html", tests=contrast_table, validation=validation_table
    )


@pytest.fixture(scope="session")
def three_group_result():
    """Counts with symbols, in three groups and two batches. Half have heavy tails, and `absent` has no reads in a."""
    rng = np.random.default_rng(1)
    ids = [MARKUP_SAMPLE_ID, *(f"sample{i}" for i in range(1, 90))]
    samples = pd.DataFrame({"group": np.resize([*"abc"], 90), "<b>batch": np.repeat(["x", "=y"], 45)}, ids)
    samples["age"] = rng.uniform(20, 80, 90).round(3)
    special_ids = [*LONG_TAXON_IDS, "absent", "empty", *MARKUP_FEATURE_IDS, *SPREADSHEET_FORMULAS, "citric acid"]
    features = [*special_ids, *(f"g{i}" for i in range(len(special_ids), 120))]
    means = rng.permutation(np.geomspace(30, 3000, 120))[:, None] * rng.uniform(0.5, 2, 90)
    means[:2, 1::3] *= 40
    means[14:26, 1::3] *= 3
    means[20:34, 2::3] /= 3
    means[40:60, 45:] *= 2.5
    means[1::2] *= np.exp(0.6 * rng.logistic(size=(60, 90)))
    means[2, ::3] = means[3] = 0
    means[:, 0] *= np.exp(rng.normal(0, 1.5, 120))
    matrix = pd.DataFrame(rng.negative_binomial(20, 20 / (20 + means)), features, ids)
    matrix["gene_name"] = [None, None, "=cmd|x", *(f"SYM{i}" for i in range(3, 120))]
    return run_selection(matrix, samples, "~ group", families=["NBI", "PO", "logLO"])


@pytest.fixture(scope="session")
def pairwise_table(three_group_result):
    """The tests of b against a, c against a, and c against b."""
    return three_group_result.test("group")


@pytest.fixture
def write_report(tmp_path):
    with stub_static_plots():
        yield lambda result, **options: result.report(tmp_path / "report.html", **options)


@pytest.fixture
def render_page(write_report):
    return lambda result, **options: parse_page(write_report(result, **options))
