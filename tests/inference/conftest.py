import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def label_matrix():
    """A function that converts an array to a DataFrame with the features g0, g1, ... and the samples s0, s1, ..."""
    return lambda values: pd.DataFrame(values).add_prefix("s").add_prefix("g", axis=0)


@pytest.fixture
def count_matrix(rng, label_matrix):
    """The shared `count_matrix`, drawn from `rng` so that a test's later draws from `rng` are independent of it."""
    return label_matrix(rng.negative_binomial(5, 0.1, (60, 24)))


@pytest.fixture
def sample_table(sample_table):
    """The shared `sample_table`, with donors of unequal sizes and a factor `arm` whose levels need quoting."""
    return sample_table[["group", "age"]].assign(
        arm=["non responder", "KO_vs_WT", "CD4+ [x]-1"] * 8,
        donor=np.repeat(list("ABCDEFGH"), [2, 3, 3, 4, 2, 2, 3, 5]),
    )
