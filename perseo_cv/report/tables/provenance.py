"""Check that a table of tests comes from this run, even if it has since been filtered, sorted or saved."""

import numpy as np

from perseo_cv.errors import InputError, format_list
from perseo_cv.inference.family_substitution import choose_test_candidates
from perseo_cv.numerics.arrays import Bools, Ints
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.contrasts import ContrastResult
from perseo_cv.selection.analysis import Analysis
from perseo_cv.study.study import Study

# Tolerance for baseMean, relative to the feature's mean absolute value. Rounding error in sums depends on the chunking.
_MEAN_TOLERANCE = 1e-7


def reject_tests_of_another_run(contents: ReportContents) -> None:
    """Raise `InputError` unless every contrast matches this run's means, families, design variables and run id."""
    analysis = contents.analysis
    for contrast in contents.contrasts:
        table, feature_indices = contrast.table, analysis.features.get_indexer(contrast.table.index)
        expected = contents.feature_statistics.iloc[feature_indices]
        tolerance = _MEAN_TOLERANCE * expected["mean_absolute"].fillna(0).to_numpy()
        is_close = np.isclose(table["baseMean"], expected["mean"], rtol=0, atol=tolerance)
        both_missing = (table["baseMean"].isna() & expected["mean"].isna()).to_numpy()
        if (differs := ~(is_close | both_missing)).any():
            reason = f"its baseMean differs from this run's for {format_list(table.index[differs], 3)}"
        elif (differs := ~_has_expected_family(analysis, contrast, feature_indices)).any():
            reason = f"this run would not test {format_list(table.index[differs], 3)} under the family in the table"
        elif _is_outside_design(analysis.study, contrast):
            reason = "this run's design does not have that column"
        elif contrast.run_id not in (None, analysis.run_id):
            reason = "that run had different scores"
        else:
            continue
        raise InputError(
            f"The test of “{contrast.name}” comes from another run: {reason}. "
            "Test this result again, and pass the new table."
        )


def _is_outside_design(study: Study, contrast: ContrastResult) -> bool:
    """Return whether the contrast's name starts with a column of the sample table that no design uses.

    A name that starts with no column may be user-defined, and is accepted.
    """
    return contrast.name.partition(": ")[0] in study.dataset.samples.columns and contrast.find_variable(study) is None


def _has_expected_family(analysis: Analysis, contrast: ContrastResult, feature_indices: Ints) -> Bools:
    """Return, by row of the table, whether this run could have tested the feature under that family.

    A test uses the winner or a substitute, which for counts depends on whether many are small. Both cases are accepted.
    """
    table_families = contrast.table["family"].fillna("").to_numpy(object)
    matches = np.zeros(len(feature_indices), bool)
    for has_small_counts in (False, True):
        candidates, candidate_indices = choose_test_candidates(
            analysis, contrast.parameter, np.full(len(analysis.features), has_small_counts)
        )
        names = np.array([*(candidate.name for candidate in candidates), ""], object)
        matches |= table_families == names[candidate_indices[feature_indices]]
    return matches
