"""The message helpers `inflect` and `format_count`, and number agreement in `Result.summary`."""

from dataclasses import replace

import numpy as np
import pytest

from perseo_cv.errors import format_count, inflect
from perseo_cv.status import Status

SELECTION_DEFAULTS = {"families": ["NBI", "PO"]}


def get_unwrapped_summary(result):
    return " ".join(result.summary().split())


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "are"), (1, "is"), (np.int64(1), "is"), (2, "are"), (11, "are"), (2001, "are")]
)
def test_inflect_returns_singular_only_for_count_of_one(count, expected):
    assert inflect(count, "is", "are") == expected


@pytest.mark.parametrize(
    ("count", "expected"),
    [(0, "0 samples"), (1, "1 sample"), (np.float64(1), "1 sample"), (11, "11 samples"), (2001, "2,001 samples")],
)
def test_format_count_pluralises_noun_and_separates_thousands(count, expected):
    assert format_count(count, "sample") == expected


@pytest.mark.parametrize(
    ("n_nbi_failures", "n_po_failures", "expected"),
    [(21, 1, "NBI on 21, PO on 1 feature."), (1, 21, "NBI on 1, PO on 21 features.")],
)
def test_failure_caveat_agrees_with_last_count(n_nbi_failures, n_po_failures, expected, count_matrix, select_families):
    result = select_families(count_matrix)
    # No feature fails for both candidates, because a feature without a winner gets a different caveat.
    statuses = result.score_arrays.status.copy()
    statuses[:n_nbi_failures, 0] = statuses[-n_po_failures:, 1] = Status.FOLD_FAILED
    result = replace(result, score_arrays=replace(result.score_arrays, status=statuses))
    assert f"{Status.FOLD_FAILED.text.capitalize()}: {expected}" in get_unwrapped_summary(result)


@pytest.mark.parametrize(
    ("n_samples", "expected"),
    [
        (1, "1 sample has a level that its training samples lack, and is unscored: s0."),
        (2, "2 samples have a level that their training samples lack, and are unscored: s0, s1."),
    ],
)
def test_inestimable_level_note_agrees_with_count(n_samples, expected, count_matrix, sample_table, select_families):
    sample_table.loc[sample_table.index[:n_samples], "group"] = ["c", "d"][:n_samples]
    assert expected in get_unwrapped_summary(select_families(count_matrix, sample_table, "~ group"))


@pytest.mark.parametrize(
    ("n_missing", "expected"), [(1, "1 of 1,440 values is missing"), (2, "2 of 1,440 values are missing")]
)
def test_missing_value_note_agrees_with_count(n_missing, expected, count_matrix, select_families):
    matrix = count_matrix.astype(float)
    matrix.iloc[:n_missing, 0] = np.nan
    assert expected in get_unwrapped_summary(select_families(matrix))


@pytest.mark.parametrize(
    ("n_unused", "expected"),
    [
        (1, "1 sample of the sample table is not in the matrix: s0."),
        (2, "2 samples of the sample table are not in the matrix: s0, s1."),
    ],
)
def test_unused_sample_note_agrees_with_count(n_unused, expected, count_matrix, sample_table, select_families):
    assert expected in get_unwrapped_summary(select_families(count_matrix.iloc[:, n_unused:], sample_table))
