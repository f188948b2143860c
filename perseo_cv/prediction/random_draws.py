"""Random draws keyed by feature and sample id, and therefore independent of order, chunking and other draws.

Simulation also uses them for the random intercepts of new groups and the hidden factors of new samples.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.sample_table import flag_missing_entries
from perseo_cv.design.expressions import as_labels
from perseo_cv.design.terms import RandomTerm
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.mixed.random_effects import format_variance_name
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.frozen import FrozenModel


def draw_uniform_by_id(feature_ids: pd.Index, sample_ids: pd.Index, seed: int) -> Floats:
    """Return uniform draws in (0, 1) with shape (n_features, n_samples), each a hash of `seed` and its two ids."""
    feature_hashes, sample_hashes = (pd.util.hash_array(ids.to_numpy(object)) for ids in (feature_ids, sample_ids))
    keys = feature_hashes[:, None] ^ pd.util.hash_array(sample_hashes + np.uint64(seed % 2**64))
    bits = pd.util.hash_array(keys.ravel()).reshape(keys.shape) >> np.uint64(12)
    return (bits + 0.5) / 2.0**52


def draw_latent_terms(model: FrozenModel, feature_ids: pd.Index, samples: pd.DataFrame, seed: int) -> FrozenModel:
    """Return `model` with a random intercept drawn for each new group, and hidden factors drawn for `samples`.

    Groups that occur in the training samples keep their estimated effects.
    """
    design, fits, random_terms = model.new_state.designs["mu"], model.fits, []
    for term in design.random_terms:
        if term.role == "intercept" and (is_new := term.level_indices == term.n_levels - 1).any():
            level_indices = term.level_indices.copy()
            group_codes, group_ids = pd.factorize(_build_group_ids(term, samples[is_new]))
            level_indices[is_new] = term.n_levels + group_codes
            standard_effects = special.ndtri(draw_uniform_by_id(feature_ids, group_ids, seed))
            variance_name = format_variance_name(term, "mu")
            fits = tuple(_append_random_effects(fit, variance_name, standard_effects) for fit in fits)
            term = replace(term, level_indices=level_indices, n_levels=term.n_levels + len(group_ids))
        random_terms.append(term)
    if factors := design.hidden_factors:
        factor_ids = pd.Index([f"hidden factor {k}" for k in range(factors.values.shape[2])], dtype=object)
        draws = special.ndtri(draw_uniform_by_id(factor_ids, samples.index, seed)).T
        factors = replace(factors, values=np.array([draws, draws]), is_estimated=True)
    mu_design = replace(design, random_terms=tuple(random_terms), hidden_factors=factors)
    designs = model.new_state.designs | {"mu": mu_design}
    return replace(model, fits=fits, new_state=replace(model.new_state, designs=designs))


def _build_group_ids(term: RandomTerm, samples: pd.DataFrame) -> pd.Index:
    """Return the id of each sample's group in `term`. A sample with a missing label forms a singleton group."""
    table = samples.reindex(columns=sorted(term.variables))
    has_label = ~flag_missing_entries(table).any(axis=1)
    group_ids = np.array([repr((term.name, sample_id, None)) for sample_id in table.index], object)
    labels = zip(*(as_labels(column).values for _, column in table[has_label].items()), strict=True)
    group_ids[has_label] = [repr((term.name, label)) for label in labels]
    return pd.Index(group_ids, dtype=object)


def _append_random_effects(fit: Fit, name: str, standard_effects: Floats) -> Fit:
    """Return `fit` with `standard_effects`, scaled to the fitted standard deviation, appended to the effects `name`."""
    effects = np.hstack([fit.random_effects[name], np.exp(fit.coefficients[name] / 2) * standard_effects])
    return replace(fit, random_effects=fit.random_effects | {name: effects})
