"""The status codes of a feature, or of one of its candidates, in a selection, a test or a validation."""

from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray


class Status(IntEnum):
    """A status code and its user-facing `text`. Saved results store the codes, so append new ones at the end."""

    text: str

    def __new__(cls, code: int, text: str = "") -> Self:
        status = int.__new__(cls, code)
        status._value_, status.text = code, text
        return status

    OK = 0, "ok"
    ALL_MISSING = 1, "skipped: all values are missing"
    ALL_ZERO = 2, "skipped: all values are zero"
    CONSTANT = 3, "skipped: constant values"
    SINGLE_NON_ZERO = 4, "skipped: a single non-zero value"
    TOO_FEW_VALUES = 5, "skipped: too few values for the design"
    NO_POINT_MASS = 6, "ineligible: no point mass for an exact 0 or 1"
    OUTSIDE_SUPPORT = 7, "ineligible: a value is outside the support"
    FIT_FAILED = 8, "failed: the fit to all samples did not converge"
    UNPENALISED_FIT_FAILED = 9, "failed: the unpenalised fit did not converge"
    FOLD_FAILED = 10, "failed: a training fold could not be fitted"
    HELD_OUT_NOT_ESTIMABLE = 11, "unscored: no held-out sample can be predicted from its training fold"
    HELD_OUT_OUTSIDE_SUPPORT = 12, "lost: a held-out value is outside the support"
    SCREENED_OUT = 13, "screened out"
    NO_FINITE_SCORE = 14, "no candidate has a finite {criterion}"

    SEPARATION = 15, "ok: a group is all at a limit, such as zero or undetected, so the size of the effect is arbitrary"
    UNDEFINED_EFFECT = 16, "ok: a fitted location is outside the range of the scale, so there is no effect"
    POINT_MASS_ONLY = 17, "ok: too few values are off the point mass, so the test is of how often values are there"
    OUTLIER_EXCLUDED = 18, "ok: the sample in the column outlier is left out, as the difference rested on it"
    NO_PARAMETER = 19, "untested: no eligible family has {parameter}"
    NOT_ESTIMABLE = 20, "untested: the values present cannot estimate the contrast"
    NO_RESIDUAL_DF = 21, "untested: too few values for the design"
    TOO_FEW_CLUSTERS = 22, "untested: too few groups for the contrast"
    TEST_FAILED = 23, "failed: a fit of the test did not converge"

    NEW_LEVELS_NOT_ESTIMABLE = 24, "unscored: training cannot estimate these samples' levels"
    NO_NEW_VALUES = 25, "unscored: no new values"
    NEW_VALUE_OUTSIDE_SUPPORT = 26, "lost: a new value is outside the winner's support"
    SCORE_FAILED = 27, "failed: the score could not be computed"

    OPPOSING_COMPONENTS = (
        28,
        "ok: presence and level move in opposite directions, so the effect is that of the surer one",
    )
    CONSTANT_PRESENCE = 29, "untested: the feature is present in all samples, or in none"


FITTED_STATUSES = (Status.OK, Status.UNPENALISED_FIT_FAILED)
"""A candidate with one of these has a fit to all samples for prediction, and proceeds to cross-validation."""


def select_first_status(
    conditions: dict[Status, NDArray[np.bool_]], default: Status | NDArray[np.integer] = Status.OK
) -> NDArray[np.integer]:
    """Return, elementwise, the first status in `conditions` whose mask is True, or `default` if none is."""
    return np.select(list(conditions.values()), list(conditions), default)


def format_statuses(
    codes: NDArray[np.integer], criterion: str = "score", parameter: str = "the parameter"
) -> np.ndarray:
    """Return the text of each of `codes`, with `criterion` and `parameter` substituted for their placeholders."""
    texts = [status.text.format(criterion=criterion, parameter=parameter) for status in Status]
    return np.array(texts, object)[codes]
