"""Cheap summary statistics of each feature's least-squares residuals, from which screening predicts its family."""

import numpy as np

from perseo_cv.data.chunks import Chunk
from perseo_cv.data.kinds import COUNT, REAL, Kind
from perseo_cv.design.basis import Basis, MissingnessPatterns
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.fitting.observations import Observations
from perseo_cv.learning.state import FoldState
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.selection.workers import Workers
from perseo_cv.study.study import Study

# In the order of the coefficients of a saved `ScreeningModel`. `_summarise_chunk` defines each.
SUMMARY_NAMES = (
    "level",
    "spread",
    "dispersion",
    "zeros",
    "skew",
    "bulk_skew",
    "tails",
    "bulk_tails",
    "low",
    "high",
    "n",
)

# A residual standard deviation below this fraction of the absolute mean is rounding error.
_MIN_RELATIVE_SD = 1e-10
# A negative binomial with this dispersion (squared coefficient of variation) is practically Poisson.
_MIN_SIGMA = 1e-3


def summarise_features(study: Study, full_state: FoldState, workers: Workers) -> Floats:
    """Return the summaries, (n_features, n_summaries). All are NaN if any is undefined, as for a constant feature."""
    summaries = np.empty((len(study.dataset.features), len(SUMMARY_NAMES)))
    chunks = workers.split_features(np.arange(len(summaries)), len(study.clusters))
    results = workers.map_chunks(
        _summarise_chunk, lambda indices: (study.get_chunk(indices), full_state, study.kind), chunks, "Summarising"
    )
    for feature_indices, chunk_summaries in results:
        summaries[feature_indices] = chunk_summaries
    return summaries


@np.errstate(all="ignore")
def _summarise_chunk(chunk: Chunk, state: FoldState, kind: Kind) -> Floats:
    data = state.build_observations(chunk).select_samples(state.train)
    z = _transform_to_link_scale(data, kind)
    is_finite = np.isfinite(z)
    z[~is_finite] = 0.0
    n_finite = is_finite.sum(axis=1)

    def compute_mean(values: Floats) -> Floats:
        return values.sum(axis=1) / n_finite

    patterns = MissingnessPatterns.from_observed(is_finite)
    basis = Basis.from_model_matrix(ModelMatrix(data.designs["mu"].values), patterns)
    fitted = basis.compute_predictor(basis.project_predictor(z))
    residuals = (z - fitted) * is_finite
    mean_abundance, residual_sd = compute_mean(z), np.sqrt(compute_mean(residuals * residuals))
    standardised = residuals / residual_sd[:, None]
    squared, absolute = standardised * standardised, np.abs(standardised)
    dispersion, zeros = _compute_dispersion_and_zeros(data, kind, fitted, residual_sd)
    columns = {
        # Where the unit of the values is arbitrary, no summary may depend on it.
        "level": np.zeros(len(z)) if kind.has_arbitrary_unit else mean_abundance,
        "spread": np.zeros(len(z)) if kind is REAL else np.log(residual_sd),
        "dispersion": dispersion,
        "zeros": zeros,
        "skew": np.arcsinh(compute_mean(squared * standardised)),
        "bulk_skew": compute_mean(absolute * standardised),
        "tails": np.log(compute_mean(squared * squared)),
        "bulk_tails": np.log(compute_mean(absolute)),
        "low": np.arcsinh(standardised.min(axis=1)),
        "high": np.arcsinh(standardised.max(axis=1)),
        "n": np.log(n_finite / z.shape[1]),
    }
    summaries = np.column_stack([columns[name] for name in SUMMARY_NAMES])
    has_residuals = residual_sd > _MIN_RELATIVE_SD * np.abs(mean_abundance)
    is_defined = _has_variation(data) & has_residuals & np.isfinite(summaries).all(axis=1)
    summaries[~is_defined] = np.nan
    return summaries


def _transform_to_link_scale(data: Observations, kind: Kind) -> Floats:
    """Return the values on the link scale, net of the offset. They are not finite where missing or at a point mass."""
    y, offset = data.y, 0.0 if data.offset is None else data.offset
    if data.trials is not None:
        return np.log((y + 0.5) / (data.trials - y + 0.5)) - offset
    if kind is COUNT:
        return np.log(y + 0.5) - offset
    if kind is REAL:
        return y * np.exp(-offset)
    return kind.support.link.forward(y) - offset


def _has_variation(data: Observations) -> Bools:
    """Flag the features with two non-zero and two distinct values. Offsets alone would give any feature residuals."""
    values = data.y if data.trials is None else data.y / data.trials
    is_non_constant = np.fmin.reduce(values, axis=1) < np.fmax.reduce(values, axis=1)
    return is_non_constant & (np.count_nonzero(np.abs(values) > 0, axis=1) > 1)


def _compute_dispersion_and_zeros(
    data: Observations, kind: Kind, fitted: Floats, residual_sd: Floats
) -> tuple[Floats, Floats]:
    """Return the log ratio of the variance to the sampling variance, and the frequency of values at a boundary."""
    y, is_observed = data.y, ~np.isnan(data.y)
    n_observed = is_observed.sum(axis=1)
    if kind is COUNT:
        geometric_mean = np.exp(fitted if data.offset is None else fitted + data.offset)
        return _compare_with_count_models(y, is_observed, geometric_mean)
    if data.trials is not None:
        sampling_variance = np.nansum(1 / (y + 0.5) + 1 / (data.trials - y + 0.5), axis=1) / n_observed
        return np.log(residual_sd**2 / sampling_variance), ((y == 0) | (y == data.trials)).sum(axis=1) / n_observed
    is_at_boundary = (y <= 0) | np.isin(y, kind.atoms)
    return np.zeros(len(y)), is_at_boundary.sum(axis=1) / n_observed


def _compare_with_count_models(y: Floats, is_observed: Bools, geometric_mean: Floats) -> tuple[Floats, Floats]:
    """Return the log Pearson dispersion under a Poisson, and log(observed / expected zeros) for a negative binomial."""

    def sum_observed(values: np.ndarray) -> Floats:
        return np.where(is_observed, values, 0.0).sum(axis=1, keepdims=True)

    n_observed, total_count = is_observed.sum(axis=1, keepdims=True), sum_observed(y)
    mu = geometric_mean * (total_count / sum_observed(geometric_mean))
    pearson_statistic = sum_observed((y - mu) ** 2 / mu) + 0.5
    sigma = np.maximum((pearson_statistic - n_observed) / total_count, _MIN_SIGMA)
    expected_zeros = sum_observed(np.exp(-np.log1p(sigma * mu) / sigma))
    zero_ratio = (sum_observed(y == 0) + 0.5) / (expected_zeros + 0.5)
    return np.log(pearson_statistic / n_observed)[:, 0], np.log(zero_ratio)[:, 0]
