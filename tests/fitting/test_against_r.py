"""Maximum-likelihood fits against R gamlss. tests/reference/gamlss_fits.R generates the reference values."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perseo_cv as pc

SELECTION_DEFAULTS = {"design": "~ x", "criterion": "bic", "shrinkage": 0, "offset": None}

REFERENCE = pd.read_csv(Path(__file__).parents[1] / "reference" / "gamlss_fits.csv")
# In one fold sigma goes to zero, where R's PIG density suffers from cancellation: its log-likelihood exceeds
# the maximum of the Poisson limit by 29.
_IS_INVALID_REFERENCE = (REFERENCE["family"] == "PIG") & (REFERENCE["feature"] == "Clostridiales:766")
REFERENCE.loc[_IS_INVALID_REFERENCE, ["training_loglik", "log_score"]] = np.nan

# Of 12 features (3 for ZIPIG), the number for which R converged to the same optimum in all five folds. For the others,
# R did not converge or reached a lower likelihood, or a factor level has only zeros.
EXPECTED_SAME_OPTIMUM_COUNTS = {
    "counts": {"PO": 12, "NBI": 11, "NBII": 11, "PIG": 11, "GEOM": 12, "ZINBI": 12},
    "counts_sigma": {"NBI": 11},
    "sparse": {"NBI": 11, "PIG": 10, "ZIP": 10, "ZIP2": 9, "ZINBI": 4, "ZIPIG": 1},
    "binomial": {"BI": 11, "BB": 9},
    "real": {"NO": 12, "TF": 9, "LO": 12, "GU": 12, "RG": 12, "SHASHo": 12},
    "real_sigma": {"NO": 12, "LO": 12},
    "positive": {"GA": 12, "IG": 12, "LOGNO": 12, "WEI": 12, "GG": 12, "BCCG": 10},
    "with_zeros": {"ZAGA": 11, "ZAIG": 11},
    "unit": {"BE": 12, "BEo": 12},
    "unit_zeros": {"BEZI": 11, "BEINF0": 11},
}


@functools.cache
def load_cases():
    """Return the matrix, the factor and the options of each case, as the R script derives them."""
    geuvadis, mouse, leukaemia = map(pc.example, ("geuvadis", "mouse_gut", "leukaemia"))
    sex, diet, lineage = geuvadis.samples["sex"], mouse.samples["diet"], leukaemia.samples["lineage"]
    depth = mouse.samples["total_reads"]
    return {
        "counts": (geuvadis.matrix, sex, {"offset": np.log(geuvadis.samples["lib_size"] / 1e7)}),
        "counts_sigma": (geuvadis.matrix, sex, {"offset": None, "sigma_design": "~ x"}),
        "sparse": (mouse.matrix, diet, {"offset": np.log(depth / 1e3)}),
        "binomial": (mouse.matrix, diet, {"trials": depth}),
        "real": (leukaemia.matrix, lineage, {"kind": "real"}),
        "real_sigma": (leukaemia.matrix, lineage, {"kind": "real", "sigma_design": "~ x"}),
        "positive": (2**leukaemia.matrix, lineage, {"kind": "positive"}),
        "with_zeros": (mouse.matrix / (depth / 1e3), diet, {"kind": "positive"}),
        "unit": (leukaemia.matrix / 16, lineage, {"kind": "unit"}),
        "unit_zeros": (mouse.matrix / depth, diet, {"kind": "unit"}),
    }


@pytest.mark.parametrize(("case", "family"), REFERENCE[["case", "family"]].drop_duplicates().to_numpy().tolist())
def test_maximum_likelihood_fits_match_gamlss(select_families, case, family):
    expected = REFERENCE.query("case == @case and family == @family").set_index("feature")
    matrix, factor, options = load_cases()[case]
    values, fold = matrix.loc[expected.index], pd.Series(np.arange(len(factor)) % 5, factor.index)
    samples = factor.to_frame("x")
    actual = select_families(values, samples, families=family, cv=fold, **options).scores.set_index("feature")

    assert (actual["df"] == expected["df"]).all()
    assert (actual["loglik"] > expected["loglik"] - 0.01).all()

    training_loglik, has_finite_estimate = 0, True
    for k in range(5):
        train_ids = fold.index[fold != k]
        train_options = {
            name: value[train_ids] if isinstance(value, pd.Series) else value for name, value in options.items()
        }
        train_result = select_families(
            values[train_ids], samples.loc[train_ids], families=family, cv=None, **train_options
        )
        training_loglik += train_result.scores.set_index("feature")["loglik"]
        # A factor level with only zeros has no finite estimate, so each solver stops at a different value.
        has_finite_estimate &= (values[train_ids] != 0).T.groupby(factor).any().all()
    loglik_difference = training_loglik - expected["training_loglik"]
    has_same_optimum = has_finite_estimate & (loglik_difference.abs() < 1e-3)
    assert not (loglik_difference < -0.01).any()
    assert has_same_optimum.sum() == EXPECTED_SAME_OPTIMUM_COUNTS[case][family]
    np.testing.assert_allclose(
        actual["log_score"][has_same_optimum], expected["log_score"][has_same_optimum], atol=0.01
    )
