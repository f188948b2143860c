"""Simulated inputs, a quiet `select_families`, and exact comparison of results."""

import ast
import dataclasses

import numpy as np
import pandas as pd
from scipy import sparse

import perseo_cv as pc
from perseo_cv.families.record import Family
from perseo_cv.fitting.priors import FIXED_PRIORS
from perseo_cv.learning.state import learn_fold_states

# The source of a user's module, which registers the Poisson family under the code OWN.
USER_FAMILY_SOURCE = """
import math
from scipy import special
import perseo_cv as pc
from perseo_cv.families.kernel import MU, Kernel, Y, store
from perseo_cv.families.builtin.po import COUNT_MEAN
from perseo_cv.families.record import Family

RATE = 1.0

@Kernel
def kernel(block, n):
    for i in range(n):
        y, mu = block[Y + i], RATE * math.exp(block[MU + i])
        store(block, i, (y * math.log(mu) - mu - math.lgamma(y + 1.0), y - mu, -mu))

pc.register_family(Family(
    code="OWN", title="my own", support="count", parameters=(COUNT_MEAN,), kernel=kernel,
    start=lambda pilot: (pilot.log_mean,), mean=lambda mu: mu, examples=((3.0,),),
    tails=lambda y, mu: (special.gammaincc(y + 1, mu), special.gammainc(y + 1, mu)),
))
"""


def run_selection(*arguments, defaults=None, **options):
    """Call `pc.select_families` with one worker and no progress bar. Explicit arguments override `defaults`."""
    positional = dict(zip(("matrix", "samples", "design")[: len(arguments)], arguments, strict=True))
    return pc.select_families(**{"n_jobs": 1, "progress": False} | (defaults or {}) | positional | options)


def simulate_counts(n_features=60, n_samples=24, prefix="s", seed=0):
    """Return a negative binomial count matrix, and a sample table with the columns `group` and `age`."""
    rng = np.random.default_rng(seed)
    ids = [f"{prefix}{i}" for i in range(n_samples)]
    values = rng.negative_binomial(5, 0.1, (n_features, n_samples))
    samples = pd.DataFrame({"group": np.resize(["a", "b"], n_samples), "age": rng.uniform(20, 80, n_samples)}, ids)
    return pd.DataFrame(values, [f"g{i}" for i in range(n_features)], ids), samples


def learn_fixed_prior_states(study):
    """Return the `FoldState` of all samples and then that of each fold, under fixed priors."""
    return learn_fold_states(study, FIXED_PRIORS)


def compute_offset(chunk, state):
    return state.build_observations(chunk).offset


def assert_results_equal(first, second):
    """Compare every field, so that one which is added to a class but not to the saved format fails the test."""
    for name in ("study", "plan", "score_arrays", "rule", "pooling_weight", "notes", "choice", "best", "scores"):
        assert_deep_equal(getattr(first, name), getattr(second, name), name)
    assert first.summary() == second.summary()


def assert_deep_equal(first, second, path):
    if isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_exact=True, check_column_type=first.size > 0, obj=path)
    elif isinstance(first, pd.Index):
        pd.testing.assert_index_equal(first, second, obj=path)
    elif sparse.issparse(first):
        assert sparse.issparse(second), path
        assert_deep_equal(first.toarray(), second.toarray(), path)
    elif isinstance(first, np.ndarray):
        np.testing.assert_array_equal(first, second, path, strict=True)
    elif isinstance(first, ast.AST):
        assert ast.dump(first) == ast.dump(second), path
    elif dataclasses.is_dataclass(first) and not isinstance(first, Family):
        assert type(first) is type(second), path
        for field in dataclasses.fields(first):
            assert_deep_equal(getattr(first, field.name), getattr(second, field.name), f"{path}.{field.name}")
    elif isinstance(first, dict):
        assert first.keys() == second.keys(), path
        for key in first:
            assert_deep_equal(first[key], second[key], f"{path}[{key}]")
    elif isinstance(first, tuple | list):
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_deep_equal(*pair, f"{path}[{index}]")
    else:
        assert first == second, path
