"""The screening model: logistic regressions that predict a feature's near-best candidates from its summaries."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.kinds import BINOMIAL
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import InputError, format_count, format_list, format_option
from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.priors import FIXED_PRIORS, build_default_penalties
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.state import learn_fold_states
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.screening.feature_summaries import SUMMARY_NAMES, summarise_features
from perseo_cv.selection.workers import Workers
from perseo_cv.study.study import prepare_study

# Change this whenever a summary or a regressor changes, since saved coefficients would then have another meaning.
_FILE_FORMAT = "perseo-cv screening model 1"
_N_REGRESSORS = 1 + 2 * len(SUMMARY_NAMES)
# A summary with a smaller standard deviation is constant, and standardising it would amplify rounding error.
_MIN_SCALE = 1e-6
# Standardised summaries saturate at this value, so that one extreme summary cannot dominate the others.
_SATURATION_LIMIT = 4.0


@dataclass(frozen=True, eq=False, repr=False)
class ScreeningModel:
    """An ensemble of one-vs-rest logistic regressions, for matrices of one kind."""

    kind: str
    candidates: tuple[str, ...]
    centre: Floats  # (n_summaries,), as is the next.
    scale: Floats
    coefficients: Floats  # (n_members, n_candidates, n_regressors)

    @classmethod
    def train(
        cls, kind: str, candidates: tuple[str, ...], summaries: Floats, labels: Bools, subsamples: Sequence[Ints]
    ) -> Self:
        """Train one member on each array of feature indices in `subsamples`. `labels` is (n_features, n_candidates)."""
        sd = summaries.std(axis=0)
        centre, scale = summaries.mean(axis=0), np.where(sd > _MIN_SCALE, sd, 1.0)
        regressors = _build_regressors((summaries - centre) / scale)
        coefficients = np.array([_fit_logistic(regressors, labels, feature_indices) for feature_indices in subsamples])
        return cls(kind, candidates, centre, scale, coefficients)

    def predict_by_member(self, summaries: Floats) -> Floats:
        """Return each member's probability that a candidate is near-best, as (n_members, n_features, n_candidates)."""
        regressors = _build_regressors((summaries - self.centre) / self.scale)
        return special.expit(regressors @ self.coefficients.swapaxes(1, 2))

    def predict_probabilities(self, summaries: Floats) -> Floats:
        """Return the members' mean probability, as (n_features, n_candidates)."""
        return np.concatenate([self.predict_by_member(block).mean(axis=0) for block in split_into_blocks(summaries)])

    def select_candidates(self, kind: str, candidates: tuple[str, ...]) -> Self:
        """Return the model for `candidates` only. Raise `InputError` unless it was trained on them and on `kind`."""
        if kind != self.kind:
            raise InputError(f"The screening model is for {self.kind} data, and this is {kind} data. Train a new one.")
        if untrained_names := [name for name in candidates if name not in self.candidates]:
            raise InputError(
                f"The screening model was not trained on {format_list(untrained_names)}. It was trained on "
                f"{format_list(self.candidates, 50)}: pass families among those, or train a new one."
            )
        candidate_indices = [self.candidates.index(name) for name in candidates]
        return replace(self, candidates=candidates, coefficients=self.coefficients[:, candidate_indices])

    def predict(
        self, matrix: Any, samples: pd.DataFrame | None = None, design: Any = "~ 1", **options: Any
    ) -> pd.DataFrame:
        """Return the probability that a candidate is near-best, as features x candidates, without fitting any.

        `options` are `trials`, `offset` and `layer`, as in `select_families`. A feature whose summaries are undefined,
        such as a constant one, gets NaN.
        """
        study = prepare_study(matrix, samples, design, cv=None, kind=self.kind, **options)
        full_state = learn_fold_states(study, FIXED_PRIORS)[0]
        probabilities = self.predict_probabilities(summarise_features(study, full_state, Workers(progress=False)))
        return pd.DataFrame(probabilities, study.dataset.features.rename("feature"), list(self.candidates))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to `path` as JSON. The file contains no ids and no values of the matrix."""
        arrays = {
            "centre": self.centre.tolist(),
            "scale": self.scale.tolist(),
            "coefficients": self.coefficients.tolist(),
        }
        text = json.dumps({"format": _FILE_FORMAT, "kind": self.kind, "candidates": self.candidates, **arrays})
        try:
            with Path(path).expanduser().open("w" if overwrite else "x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            raise InputError(
                f"{path} exists. Choose another name, or replace it with {format_option('overwrite', True)}."
            ) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote to `path`."""
        try:
            document = json.loads(Path(path).expanduser().read_bytes())
            if document["format"] != _FILE_FORMAT:
                raise ValueError(f"its format is {document['format']!r}")
            arrays = (np.array(document[name], float) for name in ("centre", "scale", "coefficients"))
            model = cls(str(document["kind"]), tuple(map(str, document["candidates"])), *arrays)
            if not model._has_valid_arrays():
                raise ValueError("its arrays have invalid shapes or values")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} cannot be read as a screening model of this version ({error}). Check the name, or train "
                "and save the model again."
            ) from error
        return model

    def _has_valid_arrays(self) -> bool:
        return bool(
            self.centre.shape == self.scale.shape == (len(SUMMARY_NAMES),)
            and self.coefficients.shape[1:] == (len(self.candidates), _N_REGRESSORS)
            and all(np.isfinite(array).all() for array in (self.centre, self.scale, self.coefficients))
            and (self.scale > 0).all()
        )

    def __repr__(self) -> str:
        size_text = format_count(len(self.coefficients), "member")
        return f"<ScreeningModel of {size_text} for {self.kind} data: {format_list(self.candidates, 10)}>"


def split_into_blocks(summaries: Floats, block_size: int = 20_000) -> list[Floats]:
    """Split `summaries` by feature, since every member's predictions for a million features would exhaust memory."""
    return np.split(summaries, range(block_size, len(summaries), block_size))


def _build_regressors(standardised_summaries: Floats) -> Floats:
    """Return an intercept, the summaries, and their interactions with mean abundance, which changes their meaning."""
    saturated = _SATURATION_LIMIT * np.tanh(standardised_summaries / _SATURATION_LIMIT)
    return np.hstack([np.ones((len(saturated), 1)), saturated, saturated * saturated[:, :1]])


def _fit_logistic(regressors: Floats, labels: Bools, feature_indices: Ints) -> Floats:
    """Fit one logistic regression per candidate to `feature_indices`, and return (n_candidates, n_regressors).

    This reuses the family BI, with the labels as its features and the features as its samples. The weak penalty keeps
    the coefficients finite where a label is separable or never occurs.
    """
    data = Observations(
        labels.T.astype(np.float64),
        np.ones(labels.T.shape),
        None,
        {"mu": ModelMatrix(regressors), "sigma": ModelMatrix.create_intercept_only(len(regressors))},
    )
    (regression,) = TrainingSet(data, feature_indices).build_regressions(parse_candidate("BI", BINOMIAL))
    solution = regression.solve_from_cold_start(regression.expand_penalties(build_default_penalties(regression)))
    return regression.to_design_coefficients(solution.theta)["mu"]
