"""The contrasts of a report: the results table and the test settings of each."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from perseo_cv.errors import InputError
from perseo_cv.report.formatting import deduplicate_names
from perseo_cv.report.input_checks import split_by_contrast
from perseo_cv.study.study import Study

_N_TOP_FEATURES = 30
_UNKNOWN_ADJUSTMENT = "a method that the table does not record"


@dataclass(frozen=True, eq=False)
class ContrastResult:
    """One contrast of a table from `Result.test`."""

    name: str
    table: pd.DataFrame
    """The rows that the user passed, which may be a subset of the features in any order."""
    parameter: str
    adjustment: str | None
    """The multiple-testing method behind the column padj, or None if padj is the unadjusted p-value."""
    threshold: float
    confidence_level: float | None
    run_id: str | None
    """That of the run which was tested, or None if the table has lost its `attrs`."""

    @classmethod
    def from_table(cls, name: str, table: pd.DataFrame, settings: Mapping[Hashable, Any]) -> Self:
        """`settings` is the table's `attrs`, which pandas drops when it concatenates tables whose `attrs` differ."""
        parameters = table["parameter"].dropna() if "parameter" in table else ()
        parameter, threshold = next(iter(parameters), "mu"), settings.get("threshold", 0.0)
        # Without these suffixes, the name would equal that of the default test of mu.
        if parameter != "mu":
            name += f", in {parameter}"
        if threshold:
            name += f", beyond ±{threshold:g}"
        adjustment = _describe_adjustment(table, settings)
        table = table.copy(deep=False)
        table.attrs = {"adjust": adjustment}  # Read by `report.plots.contrasts`.
        return cls(name, table, parameter, adjustment, threshold, settings.get("level"), settings.get("run"))

    @property
    def has_effect(self) -> bool:
        """Whether the table has effect estimates. A joint test has none."""
        return bool(self.table["log2FoldChange"].notna().any())

    @property
    def compares_levels(self) -> bool:
        """Whether `name` has the form "factor: b vs a", which `test` gives to a comparison of two levels."""
        return bool(re.fullmatch(r".+: .+ vs .+", self.name, re.DOTALL))

    @property
    def padj_label(self) -> str:
        """The description of the column padj."""
        return "adjusted p-value" if self.adjustment else "unadjusted p-value"

    @property
    def top_features(self) -> pd.Index:
        """The tested features with the smallest p-values, in order. Ties are broken by larger effect, then by id."""
        sort_keys = self.table[["pvalue"]].assign(size=-self.table["log2FoldChange"].abs()).dropna(subset="pvalue")
        return sort_keys.sort_index().sort_values(["pvalue", "size"]).index[:_N_TOP_FEATURES]

    def find_variable(self, study: Study) -> str | None:
        """Return the longest design variable that is a prefix of the contrast's name, or None if there is none."""
        variables = {name for design in study.designs.values() for name in design.variables}
        prefixes = [
            name for name in variables if f"{self.name}:".startswith(tuple(name + delimiter for delimiter in ":,[ "))
        ]
        return max(prefixes, key=len, default=None)


def parse_contrasts(tests: pd.DataFrame | Sequence[pd.DataFrame], features: pd.Index) -> list[ContrastResult]:
    """Return the contrasts in the user's tables, with unique names."""
    contrasts, tables = [], list[Any](tests if isinstance(tests, list | tuple) else [tests])
    for table in tables:
        if not (subtables := split_by_contrast(table, features)):
            raise InputError("A table of tests has no rows. Pass the whole table, or leave it out.")
        contrasts += [ContrastResult.from_table(name, subtable, table.attrs) for name, subtable in subtables]
    unique_names = deduplicate_names([contrast.name for contrast in contrasts])
    return [
        replace(contrast, name=name, table=contrast.table.assign(contrast=name))
        for contrast, name in zip(contrasts, unique_names, strict=True)
    ]


def _describe_adjustment(table: pd.DataFrame, settings: Mapping[Hashable, Any]) -> str | None:
    """Return a phrase such as "the Holm method", or None if the p-values were not adjusted."""
    from statsmodels.stats.multitest import multitest_alias, multitest_methods_names

    if "adjust" not in settings:
        return None if np.array_equal(table["padj"], table["pvalue"], equal_nan=True) else _UNKNOWN_ADJUSTMENT
    if settings["adjust"] is None:
        return None
    name = multitest_methods_names.get(multitest_alias.get(settings["adjust"]), settings["adjust"])
    return f"the {name.removeprefix('FDR ')} method"
