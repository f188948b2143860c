"""The numeric columns of the results table: effects, confidence limits, and raw and adjusted p-values."""

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.inference.pvalues import adjust_pvalues, invert_f_log_pvalue
from perseo_cv.learning.mixture_weights import fit_mixture_weights
from perseo_cv.numerics.arrays import Floats

_N_SHRINKAGE_COMPONENTS = 12


@np.errstate(all="ignore")
def build_results_table(
    statistics: pd.DataFrame,
    is_joint: bool,
    is_moderated: bool,
    adjustment_method: str | None,
    confidence_level: float,
    threshold: float,
) -> pd.DataFrame:
    """Return the numeric columns of `Result.test`. All are NaN for a feature without a p-value in `statistics`.

    The t statistic of a true effect x is (effect - x) / se(x). The standard error se(x) is linear in x, from Wald's at
    the estimate to the one implied by the test at zero. So the confidence interval contains zero exactly where the
    p-value exceeds 1 - `confidence_level`.
    """
    names = ("effect", "standard_error", "sign", "f", "rank", "df", "log_pvalue", "min_pvalue")
    effect, wald_se, sign, f, rank, df, log_pvalues, min_pvalues = (
        statistics[name].where(statistics["log_pvalue"].notna()).to_numpy(float) for name in names
    )
    magnitude = np.abs(effect)
    implied_se = np.where((f > 1e-6) & (magnitude > 0), magnitude / np.sqrt(f), wald_se)
    critical_t = special.stdtrit(df, 0.5 + confidence_level / 2)
    margin_towards_zero = np.where(
        critical_t * implied_se < magnitude,
        critical_t * wald_se / (1 + critical_t * (wald_se - implied_se) / magnitude),
        critical_t * implied_se,
    )
    margin_away_from_zero = critical_t * wald_se
    if threshold:  # The TREAT test of McCarthy and Smyth (2009), Bioinformatics 25:765.
        threshold_se = wald_se + (implied_se - wald_se) * np.maximum(1 - threshold / magnitude, 0.0)
        near_tail = special.stdtr(df, (threshold - magnitude) / threshold_se)
        far_tail = special.stdtr(df, -(threshold + magnitude) / implied_se)
        log_pvalues = np.clip(np.log(near_tail + far_tail), log_pvalues, 0.0)
        f = invert_f_log_pvalue(log_pvalues, rank, df)
    shrunk_effect = _shrink_effects(effect, wald_se * np.sqrt((df + 3) / (df + 1)))
    pvalues = np.exp(log_pvalues)
    if is_moderated:
        # Moderated degrees of freedom differ between features, so `stat` can rank them only after conversion to df=inf.
        z_squared = np.square(special.ndtri_exp(log_pvalues - np.log(2)))
        f, df = np.where(is_joint & (pvalues > 0), special.chdtri(rank, pvalues), z_squared) / rank, df + np.inf
    return pd.DataFrame(
        {
            "log2FoldChange": effect,
            "lfcSE": wald_se,
            "stat": f if is_joint else sign * np.sqrt(f),
            "pvalue": pvalues,
            "padj": adjust_pvalues(pvalues, min_pvalues, adjustment_method),
            "lfcLow": effect - np.where(sign > 0, margin_towards_zero, margin_away_from_zero),
            "lfcHigh": effect + np.where(sign > 0, margin_away_from_zero, margin_towards_zero),
            "lfcShrunk": shrunk_effect,
            "df": df,
        }
    )


def _shrink_effects(effect: Floats, standard_error: Floats) -> Floats:
    """Return the posterior mean of each `effect` by adaptive shrinkage (Stephens 2017, Biostatistics 18:275).

    The prior is a mixture of zero-centred normals, fitted to all features.
    """
    is_valid, shrunk = np.isfinite(effect) & np.isfinite(standard_error) & (standard_error > 0), effect.copy()
    if is_valid.any():
        estimates, error_variances = effect[is_valid, None], np.square(standard_error[is_valid, None])
        min_sd = np.sqrt(np.median(error_variances)) / 8
        max_sd = max(2 * np.abs(estimates).max(), 8 * min_sd)
        prior_variances = np.square(np.geomspace(min_sd, max_sd, _N_SHRINKAGE_COMPONENTS))
        marginal_variances = prior_variances + error_variances
        log_likelihoods = -0.5 * (np.log(marginal_variances) + np.square(estimates) / marginal_variances)
        posterior = special.softmax(log_likelihoods + np.log(fit_mixture_weights(log_likelihoods)), axis=1)
        shrunk[is_valid] = (posterior * estimates * prior_variances / marginal_variances).sum(axis=1)
    return shrunk
