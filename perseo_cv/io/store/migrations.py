"""In-memory migration of results in earlier format versions to the current one. The saved files are not modified."""

from typing import Any

import numpy as np
import pyarrow as pa

from perseo_cv.io.store import parquet, states
from perseo_cv.io.store.directory import TableLoader

_POINT_ESTIMATES_NOTE = (
    "This result was saved by perseo-cv 0.1. Its scores, validations and predictions rest on that version's point "
    "estimates. Pointwise scores and residuals fit the folds again, under this version's fixed priors, and so differ. "
    "Run the selection again to learn priors."
)


def migrate_result(manifest: dict[str, Any], load_table: TableLoader) -> tuple[dict[str, Any], TableLoader]:
    """Return equivalents of `manifest` and `load_table` in the current format version."""
    return _migrate_version_1(manifest, load_table) if manifest["format_version"] == 1 else (manifest, load_table)


def _migrate_version_1(manifest: dict[str, Any], load_table: TableLoader) -> tuple[dict[str, Any], TableLoader]:
    """Add what version 1 lacks: learned priors, marginal likelihoods and posteriors. Its fits are point estimates."""

    def load_migrated_table(name: str) -> pa.Table:
        if name == "priors":
            return states.PRIORS_SCHEMA.empty_table()
        table = load_table(name)
        if name == "fits":
            table = table.append_column("log_marginal", pa.array(np.full(len(table), np.nan)))
            table = table.append_column("random_df", pa.array(np.zeros(len(table))))
            empty_lists = parquet.split_into_lists(np.empty(0), np.zeros(len(table), np.int64))
            table = table.append_column("posterior", empty_lists)
        return table

    notes = list(manifest["notes"])
    if manifest["settings"]["shrinkage"] > 0:
        notes.append(_POINT_ESTIMATES_NOTE)
    designs = {parameter: design | {"absorbed": None} for parameter, design in manifest["designs"].items()}
    return manifest | {
        "notes": notes,
        "designs": designs,
        "settings": manifest["settings"] | {"hidden": 0},
        "detection": {"learned": False, "limits": False},
        "input": manifest["input"] | {"zero_is_missing": False, "source": ""},
    }, load_migrated_table
