"""Simulated matrices, with the winners' fitted distributions as marginals and a Gaussian copula between features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.alignment import align_per_sample, reject_ambiguous_order
from perseo_cv.errors import InputError, format_list, format_option
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.copula import Copula
from perseo_cv.prediction.frozen import (
    FrozenModel,
    build_matrix_frame,
    get_sample_ids,
    make_model_factory,
    resolve_cohort,
    resolve_feature_indices,
)
from perseo_cv.prediction.random_draws import draw_latent_terms, draw_uniform_by_id
from perseo_cv.selection.analysis import Analysis
from perseo_cv.study.cohorts import Cohort
from perseo_cv.study.folds import as_seed
from perseo_cv.study.study import Study

# The normal cdf rounds to 1 above 8.2.
_MAX_LATENT_SCORE = 8.0


def simulate_matrix(
    analysis: Analysis,
    get_copula: Callable[[], Copula],
    samples: pd.DataFrame | None,
    rng: int | np.random.Generator | None,
    size_factors: Any,
    features: str | Sequence[str] | None,
    **options: Any,
) -> pd.DataFrame:
    """Return the table of `Result.simulate`. `get_copula` is called only after the input has been validated."""
    study, feature_indices = analysis.study, resolve_feature_indices(analysis, features)
    cohort = resolve_cohort(study, None, samples, **options)
    sample_ids, offset = get_sample_ids(study, cohort), _convert_size_factors_to_offset(size_factors, study, cohort)
    # These seeds must differ from the run's seed, which randomises the residuals of a run on the simulated matrix.
    seed_sequence = np.random.SeedSequence(as_seed(rng) % 2**64)
    factor_seed, noise_seed, latent_seed = seed_sequence.generate_state(3, np.uint64).tolist()
    copula, build_model = get_copula(), make_model_factory(analysis, cohort)
    factor_ids = pd.Index([f"factor {k}" for k in range(copula.loadings.shape[1])], dtype=object)
    factors = special.ndtri(draw_uniform_by_id(factor_ids, sample_ids, factor_seed))

    def build_arguments(chunk_indices: Ints) -> tuple[FrozenModel, Copula, Floats, Floats | None]:
        model, feature_ids = build_model(chunk_indices), analysis.features[chunk_indices]
        model = model if cohort is None else draw_latent_terms(model, feature_ids, cohort.dataset.samples, latent_seed)
        detection_uniform = (
            draw_uniform_by_id(feature_ids, sample_ids, latent_seed) if analysis.plan.full_state.detection else None
        )
        noise_uniform = draw_uniform_by_id(feature_ids, sample_ids, noise_seed)
        return model, copula.select_features(chunk_indices), noise_uniform, detection_uniform

    task = partial(_simulate_chunk, factors=factors, offset=offset)
    index_chunks = analysis.workers.split_features(feature_indices, max(len(sample_ids), len(study.sample_indices)))
    results = analysis.workers.map_chunks(task, build_arguments, index_chunks, "Simulating")
    values = np.vstack([chunk_values for _, chunk_values in results])
    return build_matrix_frame(values, analysis.features[feature_indices], sample_ids, discrete=study.kind.discrete)


def _convert_size_factors_to_offset(size_factors: Any, study: Study, cohort: Cohort | None) -> Floats | None:
    """Validate `size_factors`, and return their logarithms with shape (1, n_samples)."""
    if size_factors is None:
        return None
    if not study.has_size_factors:
        raise InputError(
            f"This run estimated no size factors, so it cannot use any. Omit {format_option('size_factors')}."
        )
    reject_ambiguous_order((cohort or study).dataset, {}, {"size_factors": size_factors})
    aligned = align_per_sample(size_factors, (cohort or study).dataset.samples, "size_factors")
    values = pd.to_numeric(aligned, errors="coerce").to_numpy(float)
    if not (is_valid := np.isfinite(values) & (values > 0)).all():
        raise InputError(
            f"size_factors must be finite numbers > 0, got {format_list(aligned[~is_valid])}. "
            "Pass one per sample, with 1 for a typical sample."
        )
    return np.log(values)[None]


def _simulate_chunk(
    model: FrozenModel,
    copula: Copula,
    noise_uniform: Floats,
    detection_uniform: Floats | None,
    factors: Floats,
    offset: Floats | None,
) -> Floats:
    data = model.get_new_observations() if offset is None else replace(model.get_new_observations(), offset=offset)
    latent_scores = copula.compute_latent_scores(factors, special.ndtri(noise_uniform))
    p = special.ndtr(np.clip(latent_scores, -_MAX_LATENT_SCORE, _MAX_LATENT_SCORE))
    values = np.empty(p.shape)
    for feature_indices, fit in model.iter_winning_fits():
        distribution = model.build_plug_in_distribution(fit, data.select_features(feature_indices))
        values[feature_indices] = distribution.ppf(p[feature_indices])
    values[~model.is_estimable()] = np.nan
    if detection_uniform is not None and (undetected := model.get_training_observations().undetected):
        with np.errstate(all="ignore"):
            x, mechanism = model.fits[0].candidate.transform.data_support.link.forward(values), undetected.mechanism
            if isinstance(mechanism, DetectionCurve):
                is_undetected = np.isfinite(x) & (detection_uniform > mechanism.compute_detection_probability(x))
            else:
                is_undetected = values <= mechanism
            values[is_undetected] = np.nan
    if len(unfitted_indices := np.flatnonzero(~model.has_winner)):
        values[unfitted_indices] = _resample_training_values(
            model.get_training_observations().select_features(unfitted_indices),
            data.select_features(unfitted_indices),
            p[unfitted_indices],
        )
    return values if data.trials is None else np.where(data.trials > 0, values, np.nan)


@np.errstate(invalid="ignore")
def _resample_training_values(training: Observations, data: Observations, p: Floats) -> Floats:
    """Return the empirical quantiles at `p` of the training values, or for binomial data of their proportions."""
    sorted_values = np.sort(training.y if training.trials is None else training.y / training.trials, axis=1)
    ranks = (p * (~np.isnan(sorted_values)).sum(axis=1, keepdims=True)).astype(np.intp)
    draws = np.take_along_axis(sorted_values, ranks, axis=1)
    return draws if data.trials is None else np.rint(draws * data.trials)
