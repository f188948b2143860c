import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def sample_table():
    """Overrides the shared fixture: 40 samples in alternating groups, with two per donor."""
    rng = np.random.default_rng(0)
    columns = {"group": ["a", "b"] * 20, "age": rng.uniform(20, 80, 40), "donor": [f"d{i // 2}" for i in range(40)]}
    return pd.DataFrame(columns, [f"s{i:02}" for i in range(40)])


@pytest.fixture
def count_matrix(sample_table):
    """Overrides the shared fixture: negative binomial counts whose depth varies between the 40 samples."""
    rng = np.random.default_rng(1)
    means = np.exp(rng.uniform(1, 6, (60, 1)) + rng.normal(0, 0.3, 40))
    return pd.DataFrame(rng.poisson(rng.gamma(4, means / 4)), [f"g{i}" for i in range(60)], sample_table.index)


@pytest.fixture
def positive_matrix(sample_table):
    values = np.random.default_rng(2).lognormal(5, 0.5, (12, 40))
    return pd.DataFrame(values, [f"m{i}" for i in range(12)], sample_table.index)
