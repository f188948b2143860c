"""P-values: of the F distribution, of combined tests, and adjusted for multiple testing."""

import numpy as np
from scipy import special

from perseo_cv.errors import build_choice_error
from perseo_cv.numerics.arrays import Floats

# From the method names of R's p.adjust to those of statsmodels.
_R_METHOD_ALIASES = {"bh": "fdr_bh", "fdr": "fdr_bh", "by": "fdr_by", "hochberg": "simes-hochberg"}
_MIN_PVALUE = 1e-300  # Smaller p-values are close to underflow.


def compute_f_log_pvalue(f: Floats, rank: Floats, df: Floats) -> Floats:
    """Return the log upper tail of F(`rank`, `df`) at `f`. Where the tail underflows, use its leading term."""
    with np.errstate(all="ignore"):
        pvalue, a, b = special.fdtrc(rank, df, f), df / 2, rank / 2
        leading = -a * np.log1p(rank * f / df) - (b - 1) * np.log1p(df / (rank * f)) - np.log(a) - special.betaln(a, b)
        return np.where(pvalue < _MIN_PVALUE, leading, np.log(pvalue))


def invert_f_log_pvalue(log_pvalues: Floats, rank: Floats, df: Floats) -> Floats:
    """Return the F(`rank`, `df`) statistics that have these `log_pvalues`, with p-values clipped at `_MIN_PVALUE`."""
    pvalue = np.maximum(np.exp(log_pvalues), _MIN_PVALUE)
    with np.errstate(all="ignore"):
        return df / rank * special.betainccinv(rank / 2, df / 2, pvalue) / special.betaincinv(df / 2, rank / 2, pvalue)


def combine_lancaster(log_pvalues: Floats, weights: Floats) -> Floats:
    """Combine independent tests along the first axis into one log p-value (Lancaster 1961, Aust J Stat 3:20).

    Each p-value is mapped to a quantile of the gamma distribution whose shape is its normalised weight. Under the null
    their sum is exponential. In the far tail this divides a p-value by its normalised weight, like Bonferroni's rule.
    """
    with np.errstate(all="ignore"):
        clipped = np.maximum(log_pvalues, np.log(_MIN_PVALUE))
        quantiles = special.gammainccinv(weights / weights.sum(axis=0), np.exp(clipped)) + clipped - log_pvalues
        return -np.where(weights > 0, quantiles, 0.0).sum(axis=0)


def combine_simes(log_pvalues: Floats) -> Floats:
    """Combine correlated tests along the first axis into one log p-value (Simes 1986, Biometrika 73:751)."""
    n_tests, ranks = (~np.isnan(log_pvalues)).sum(axis=0), np.arange(1, len(log_pvalues) + 1)[:, None]
    return np.fmin.reduce(np.sort(log_pvalues, axis=0) + np.log(np.maximum(n_tests, 1) / ranks), axis=0)


def resolve_adjustment_method(adjust: str | None) -> str | None:
    """Return the statsmodels name of the multiple-testing method `adjust`, or None for no adjustment."""
    from statsmodels.stats.multitest import multitest_alias

    name = str(adjust).lower()
    if name not in (choices := [*multitest_alias, *_R_METHOD_ALIASES, "none"]):
        listed_choices = [choice for choice in choices if len(choice) > 2 or choice in _R_METHOD_ALIASES]
        raise build_choice_error("adjustment", adjust, listed_choices)
    return None if name == "none" else _R_METHOD_ALIASES.get(name, name)


def adjust_pvalues(pvalues: Floats, min_pvalues: Floats, method: str | None) -> Floats:
    """Adjust each p-value by `method`, counting only the features that could attain it.

    This is Tarone's correction (1990, Biometrics 46:515). `min_pvalues` is each feature's smallest attainable p-value.
    """
    from statsmodels.stats.multitest import multipletests

    is_tested, padj = ~np.isnan(pvalues), pvalues.copy()
    if method and is_tested.any():
        tested_pvalues = pvalues[is_tested]
        sorted_minima = np.sort(np.fmin(min_pvalues[is_tested], tested_pvalues))
        attainable_fraction = np.searchsorted(sorted_minima, tested_pvalues, side="right") / len(tested_pvalues)
        adjusted = multipletests(tested_pvalues * attainable_fraction, method=method)[1]
        padj[is_tested] = np.maximum(adjusted, tested_pvalues)
    return padj
