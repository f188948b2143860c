from functools import partial

import numpy as np
import pandas as pd
import pytest

from tests.helpers import run_selection

SAMPLE_IDS = [f"s{i}" for i in range(24)]


@pytest.fixture(autouse=True, scope="session")
def deprecation_errors_in_subprocesses(pytestconfig):
    """Apply the warning filters of pyproject.toml to the commands, examples and notebooks that tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONWARNINGS", ",".join(pytestconfig.getini("filterwarnings")))
        yield


@pytest.fixture(scope="module")
def select_families(request):
    """`run_selection`, with the test module's `SELECTION_DEFAULTS` as its default arguments."""
    return partial(run_selection, defaults=getattr(request.module, "SELECTION_DEFAULTS", {}))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def count_matrix():
    counts = np.random.default_rng(0).negative_binomial(5, 0.1, (60, 24))
    return pd.DataFrame(counts, index=[f"g{i}" for i in range(60)], columns=SAMPLE_IDS)


@pytest.fixture
def sample_table():
    return pd.DataFrame(
        {
            "group": ["a"] * 12 + ["b"] * 12,
            "age": np.random.default_rng(1).uniform(20, 80, 24),
            "donor": [f"d{i // 2}" for i in range(24)],
        },
        index=SAMPLE_IDS,
    )
