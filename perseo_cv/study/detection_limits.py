"""Conversion of the `detection` option to one validated detection limit per feature."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import as_ids, locate_ids
from perseo_cv.data.names import DETECTION_LIMIT
from perseo_cv.errors import InputError, format_count, format_list, format_option
from perseo_cv.numerics.arrays import Floats

CENSORABLE_KINDS = ("positive", "real")  # The kinds whose values can be left-censored at a detection limit.


def is_auto_detection(detection: Any) -> bool:
    return isinstance(detection, str) and detection == "auto"


def resolve_detection_limits(detection: Any, dataset: Dataset) -> Floats | None:
    """Return each feature's limit, from `detection` or, for "auto", from cells such as <0.05. Return None if none."""
    if is_auto_detection(detection):
        annotated_limits = dataset.annotation.get(DETECTION_LIMIT) if dataset.kind in CENSORABLE_KINDS else None
        if annotated_limits is None or annotated_limits.dtype.kind != "f" or annotated_limits.isna().all():
            return None
        limits = annotated_limits.to_numpy(float)
        return np.where((limits <= 0) & (dataset.kind == "positive"), np.inf, limits)
    if detection is None:
        return None
    if dataset.kind not in CENSORABLE_KINDS:
        raise InputError(
            f"A limit of detection applies to positive and real values, but the matrix is of kind {dataset.kind!r}. "
            f"Omit detection, or pass {format_option('kind', 'positive')}."
        )
    limits = _align_limits(detection, dataset)
    if len(invalid_features := dataset.features[np.isinf(limits) | ((limits <= 0) & (dataset.kind == "positive"))]):
        raise InputError(
            "A limit of detection must be finite, and above zero for kind 'positive', but is not for "
            f"{format_list(invalid_features)}. Pass the lowest detectable value, or NaN for a feature without a limit."
        )
    return limits


def _align_limits(detection: Any, dataset: Dataset) -> Floats:
    """Return `detection` as an (n_features,) array in the order of `dataset.features`."""
    if isinstance(detection, str) and detection in dataset.annotation:
        detection = dataset.annotation[detection]
    if isinstance(detection, pd.DataFrame) and detection.shape[1] == 1:
        detection = detection.iloc[:, 0]
    if isinstance(detection, Mapping | pd.Series):
        limits_by_id = pd.Series(detection)
        indices = locate_ids(dataset.features, as_ids(limits_by_id.index), "the limits of detection", "features")
        detection = limits_by_id.iloc[indices]
    try:
        if isinstance(detection, str | bool):
            raise TypeError
        return np.broadcast_to(np.asarray(detection, float), len(dataset.features)).copy()
    except TypeError, ValueError:
        actual = repr(detection) if np.ndim(detection) == 0 else format_count(len(detection), "value")
        raise InputError(
            "detection must be 'auto', None, or a known limit (a number, one number per feature, or the name of an "
            f"annotation column), got {actual}."
        ) from None
