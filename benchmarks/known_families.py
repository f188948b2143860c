"""Matrices simulated from known families, in unequal proportions. The generators are NumPy's, not perseo-cv's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

# By kind of data: the expected fraction of the features from each family.
FAMILY_FRACTIONS = {
    "count": {"NBI": 0.6, "logLO": 0.15, "PIG": 0.1, "PO": 0.05, "ZINBI": 0.05, "LOGNO": 0.05},
    "positive": {"LOGNO": 0.65, "GA": 0.2, "logTF": 0.1, "logLO": 0.05},
    "unit": {"BE": 0.65, "logitNO": 0.2, "logitTF": 0.1, "logitLO": 0.05},
    "real": {"NO": 0.8, "TF": 0.15, "LO": 0.05},
}


@dataclass(frozen=True, eq=False)
class SimulatedDataset:
    matrix: pd.DataFrame
    samples: pd.DataFrame
    truth: pd.Series  # By feature: the code of the generating family.


def simulate_dataset(
    kind: str,
    family_fractions: dict[str, float],
    n_features: int,
    n_samples: int,
    rng: np.random.Generator,
    spreads: tuple[float, float] = (0.2, 1.0),
    t_df: tuple[float, float] = (3.0, 6.0),
) -> SimulatedDataset:
    """Simulate two groups that differ in every feature. Counts also vary in sequencing depth.

    `spreads` and `t_df` are the ranges of the features' spreads and of the t families' degrees of freedom.
    """
    true_families = rng.choice(list(family_fractions), n_features, p=list(family_fractions.values()))
    group = np.arange(n_samples) % 2
    intercept = rng.normal(0, 1, (n_features, 1)) if kind == "unit" else rng.uniform(1, 7, (n_features, 1))
    location = intercept + rng.normal(0, 0.5, (n_features, 1)) * group
    if kind == "count":
        location += rng.normal(0, 0.3, n_samples)
    spread = np.exp(rng.uniform(*np.log(spreads), (n_features, 1)))
    values = np.empty((n_features, n_samples))
    for family in family_fractions:
        in_family = true_families == family
        values[in_family] = _draw_values(family, location[in_family], spread[in_family], t_df, rng)
    feature_ids, sample_ids = [f"f{i}" for i in range(n_features)], [f"s{i}" for i in range(n_samples)]
    return SimulatedDataset(
        pd.DataFrame(np.rint(values) if kind == "count" else values, feature_ids, sample_ids),
        pd.DataFrame({"group": np.array(["a", "b"])[group]}, sample_ids),
        pd.Series(true_families, feature_ids),
    )


def _draw_values(
    family: str, location: np.ndarray, spread: np.ndarray, t_df: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """`location` is on the link scale, and `spread` is approximately the standard deviation on that scale."""
    shape, mean, size = location.shape, np.exp(location), spread**-2
    if family.endswith(("NO", "LO", "TF")):
        noise = {
            "NO": rng.standard_normal(shape),
            "LO": rng.logistic(0, np.sqrt(3) / np.pi, shape),
            "TF": 0.7 * rng.standard_t(rng.uniform(*t_df, spread.shape), shape),
        }[family[-2:]]
        inverse_link = {"LOG": np.exp, "log": np.exp, "logit": special.expit, "": np.asarray}[family[:-2]]
        return inverse_link(location + spread * noise)
    match family:
        case "PO":
            return rng.poisson(mean)
        case "NBI":
            return rng.poisson(rng.gamma(size, mean / size))
        case "PIG":
            return rng.poisson(mean * rng.wald(1, size, shape))
        case "ZINBI":
            counts = _draw_values("NBI", location, spread, t_df, rng)
            return counts * (rng.random(shape) > rng.uniform(0.1, 0.4, spread.shape))
        case "GA":
            return rng.gamma(size, mean / size)
        case "BE":
            beta_mean = special.expit(location)
            precision = size / (beta_mean * (1 - beta_mean)).mean(axis=1, keepdims=True)
            return rng.beta(beta_mean * precision, (1 - beta_mean) * precision)
    raise ValueError(f"No generator for {family}.")
