"""Feature and sample ids. They are unique strings, and the only key by which two tables are joined."""

from collections import Counter

import numpy as np
import pandas as pd

from perseo_cv.errors import InputError, format_list, inflect


def as_ids(labels: pd.Index) -> pd.Index:
    """Return `labels` as strings. The components of a MultiIndex label are joined by "|"."""
    if isinstance(labels, pd.MultiIndex):
        return pd.Index(["|".join(map(str, label)) for label in labels.tolist()])
    if labels.dtype.kind == "f" and (labels % 1 == 0).all():  # An empty row makes pandas read integer ids as floats.
        return pd.Index([f"{label:.0f}" for label in labels.tolist()], name=labels.name)
    return pd.Index([str(label) for label in labels.tolist()], name=labels.name)


def is_default_index(labels: pd.Index) -> bool:
    """Return whether `labels` is the RangeIndex 0, 1, 2, ... that pandas creates in the absence of ids."""
    return isinstance(labels, pd.RangeIndex) and labels.start == 0 and labels.step == 1


def find_duplicates(ids: pd.Index) -> list[str]:
    """Return the ids that occur more than once."""
    return [] if ids.is_unique else list(ids[ids.duplicated()].unique())


def make_unique(ids: pd.Index) -> pd.Index:
    """Keep the first occurrence of each duplicated id, and rename the later ones to id#2, id#3, ..."""
    if ids.is_unique:
        return ids
    unique_ids, used_ids = ids.tolist(), set(ids)
    suffix_counts: Counter[str] = Counter()
    for index in np.flatnonzero(ids.duplicated()):
        original_id = unique_ids[index]
        while unique_ids[index] in used_ids:
            suffix_counts[original_id] += 1
            unique_ids[index] = f"{original_id}#{suffix_counts[original_id] + 1}"
        used_ids.add(unique_ids[index])
    return pd.Index(unique_ids, name=ids.name)


def locate_ids(
    matrix_ids: pd.Index, source_ids: pd.Index, source: str, axis_name: str = "samples", advice: str = ""
) -> np.ndarray:
    """Return the index in `source_ids` of each of `matrix_ids`. Raise InputError if one is absent or duplicated.

    In the messages, `source` names the table that has `source_ids`, `axis_name` is "samples" or "features", and
    `advice` is appended if only some ids are absent.
    """
    if not source_ids.is_unique:
        if duplicates := find_duplicates(source_ids[source_ids.isin(matrix_ids)]):
            raise InputError(
                f"Some {axis_name} occur more than once in {source}: {format_list(duplicates)}. Keep one entry for "
                "each."
            )
        first_indices = np.flatnonzero(~source_ids.duplicated())
        return first_indices[locate_ids(matrix_ids, source_ids[first_indices], source, axis_name, advice)]
    indices = source_ids.get_indexer(matrix_ids)
    absent_ids = matrix_ids[indices < 0]
    if len(absent_ids) == len(matrix_ids):
        raise InputError(
            f"None of the {axis_name} in the matrix is in {source}. The matrix has "
            f"{format_list(map(repr, matrix_ids))}; {source} has {format_list(map(repr, source_ids)) or 'none'}. Ids "
            "are compared as text, so '007' is not '7': index both by the same ids."
        )
    if n_absent := len(absent_ids):
        unused_ids = source_ids[~source_ids.isin(matrix_ids)]
        hint = f" Ids found only in {source}: {format_list(unused_ids)}." if len(unused_ids) else ""
        pronoun = inflect(n_absent, "it", "them")
        raise InputError(
            f"{n_absent} of {len(matrix_ids)} {axis_name} in the matrix {inflect(n_absent, 'is', 'are')} missing from "
            f"{source}: {format_list(absent_ids)}. Add {pronoun} there or drop {pronoun} from the matrix.{hint}{advice}"
        )
    return indices


def argsort_ids(ids: pd.Index) -> np.ndarray:
    """Return the indices that sort `ids`. Sums and shuffles use this order, so results do not depend on input order."""
    return np.argsort(ids.to_numpy(dtype=str), kind="stable")
