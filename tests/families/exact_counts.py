"""Reference values for the discrete families: textbook formulas in 80-digit arithmetic, and direct summation."""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 80


def compute_po_logpdf(y, mu):
    return y * mp.log(mu) - mu - mp.loggamma(y + 1)


def compute_nbi_logpdf(y, mu, sigma):
    log_gamma_terms = mp.loggamma(y + 1 / sigma) - mp.loggamma(1 / sigma) - mp.loggamma(y + 1)
    return log_gamma_terms + y * mp.log(sigma * mu) - (y + 1 / sigma) * mp.log1p(sigma * mu)


def compute_pig_logpdf(y, mu, sigma):
    """For `y` > 300, Bessel K is computed as an integral over the log of the rate, by the trapezoid rule."""
    s = mp.sqrt(1 + 2 * sigma * mu)
    if y <= 300:
        previous_bessel, scaled_bessel = 1, 1
        for k in range(1, int(y)):
            previous_bessel, scaled_bessel = scaled_bessel, previous_bessel + (2 * k - 1) * sigma / s * scaled_bessel
        return compute_po_logpdf(y, mu / s) + mu / s + (1 - s) / sigma + mp.log(scaled_bessel)
    order, alpha = y - 0.5, s / sigma
    mode, step = mp.asinh(order / alpha), 0.5 / mp.sqrt(mp.hypot(order, alpha))
    bessel = (
        step / 2 * mp.fsum(mp.exp(order * u - alpha * mp.cosh(u)) for u in (mode + step * j for j in range(-30, 31)))
    )
    return compute_po_logpdf(y, mu / s) + mu / s + 1 / sigma + mp.log(mp.sqrt(2 * alpha / mp.pi) * bessel)


def compute_bi_logpdf(y, mu, n):
    return mp.log(mp.binomial(n, y)) + y * mp.log(mu) + (n - y) * mp.log1p(-mu)


def compute_bb_logpdf(y, mu, sigma, n):
    a, b = mu / sigma, (1 - mu) / sigma
    return mp.log(mp.binomial(n, y) * mp.rf(a, y) * mp.rf(b, n - y) / mp.rf(a + b, n))


def compute_zero_inflated_logpdf(y, base_logpdf, zero_probability):
    return mp.log((1 - zero_probability) * mp.exp(base_logpdf) + (zero_probability if y == 0 else 0))


def compute_zanbi_logpdf(y, mu, sigma, nu):
    return (
        mp.log(nu)
        if y == 0
        else mp.log1p(-nu) + compute_nbi_logpdf(y, mu, sigma) - mp.log(-mp.expm1(compute_nbi_logpdf(0, mu, sigma)))
    )


LOGPDF_BY_CODE = {
    "PO": compute_po_logpdf,
    "NBI": compute_nbi_logpdf,
    "NBII": lambda y, mu, sigma: compute_nbi_logpdf(y, mu, sigma / mu),
    "PIG": compute_pig_logpdf,
    "GEOM": lambda y, mu: compute_nbi_logpdf(y, mu, mp.one),
    "ZIP": lambda y, mu, sigma: compute_zero_inflated_logpdf(y, compute_po_logpdf(y, mu), sigma),
    "ZIP2": lambda y, mu, sigma: compute_zero_inflated_logpdf(y, compute_po_logpdf(y, mu / (1 - sigma)), sigma),
    "ZINBI": lambda y, mu, sigma, nu: compute_zero_inflated_logpdf(y, compute_nbi_logpdf(y, mu, sigma), nu),
    "ZIPIG": lambda y, mu, sigma, nu: compute_zero_inflated_logpdf(y, compute_pig_logpdf(y, mu, sigma), nu),
    "ZANBI": compute_zanbi_logpdf,
    "BI": compute_bi_logpdf,
    "BB": compute_bb_logpdf,
}


def build_pmf_from_ratios(ratios):
    log_weights = np.concatenate([[0], np.cumsum(np.log(ratios))])
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _build_count_grid(mu, sigma):
    return np.arange(int(300 + mu + 40 * np.sqrt(mu + sigma * mu * mu) + 120 * sigma * mu), dtype=np.longdouble)


def tabulate_nbi(mu, sigma):
    k = _build_count_grid(mu, sigma)
    return build_pmf_from_ratios(mu * (1 + sigma * k) / ((k + 1) * (1 + np.longdouble(sigma) * mu)))


def tabulate_pig(mu, sigma):
    s_squared = 1 + 2 * sigma * mu
    ratios = [mu / s_squared**0.5]
    for k in range(2, len(_build_count_grid(mu, sigma))):
        ratios.append((sigma * mu * (2 - 3 / k) + mu * mu / (k * (k - 1) * ratios[-1])) / s_squared)
    return build_pmf_from_ratios(np.array(ratios, dtype=np.longdouble))


def tabulate_bb(mu, sigma, n):
    k = np.arange(n, dtype=np.longdouble)
    return build_pmf_from_ratios((n - k) * (mu + sigma * k) / ((k + 1) * (1 - mu + sigma * (n - k - 1))))


def add_zero_mass(pmf, zero_probability):
    return np.concatenate([[zero_probability + (1 - zero_probability) * pmf[0]], (1 - zero_probability) * pmf[1:]])


def truncate_at_zero(pmf):
    return np.concatenate([[0], pmf[1:] / pmf[1:].sum()])


PMF_TABLE_BY_CODE = {
    "PO": lambda mu: tabulate_nbi(mu, 0.0),
    "NBI": tabulate_nbi,
    "NBII": lambda mu, sigma: tabulate_nbi(mu, sigma / mu),
    "PIG": tabulate_pig,
    "GEOM": lambda mu: tabulate_nbi(mu, 1.0),
    "ZIP": lambda mu, sigma: add_zero_mass(tabulate_nbi(mu, 0.0), sigma),
    "ZIP2": lambda mu, sigma: add_zero_mass(tabulate_nbi(mu / (1 - sigma), 0.0), sigma),
    "ZINBI": lambda mu, sigma, nu: add_zero_mass(tabulate_nbi(mu, sigma), nu),
    "ZIPIG": lambda mu, sigma, nu: add_zero_mass(tabulate_pig(mu, sigma), nu),
    "ZANBI": lambda mu, sigma, nu: add_zero_mass(truncate_at_zero(tabulate_nbi(mu, sigma)), nu),
    "BI": lambda mu, n: tabulate_bb(mu, 0.0, n),
    "BB": tabulate_bb,
}


def compute_tails_and_crps(pmf):
    """Return (cdf, sf, crps) at every count, from the probabilities `pmf` of the counts 0, 1, 2, ..."""
    cdf = np.cumsum(pmf)
    sf = np.append(np.cumsum(pmf[:0:-1])[::-1], 0)
    crps = np.append(0, np.cumsum(cdf[:-1] ** 2)) + np.cumsum(sf[::-1] ** 2)[::-1]
    return cdf.astype(float), sf.astype(float), crps.astype(float)
