"""BIOM tables, in JSON or HDF5."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from perseo_cv.data.dataset import Dataset
from perseo_cv.data.validation import assemble_dataset
from perseo_cv.errors import InputError
from perseo_cv.io.readers.files import import_optional_dependency
from perseo_cv.io.readers.samples import parse_covariate


def read_biom(path: Path) -> Dataset:
    """Read a BIOM table, with its metadata as covariates and annotation."""
    biom = import_optional_dependency("biom", "biom", "a BIOM table")
    try:
        table = biom.load_table(str(path))
    except (TypeError, KeyError, ValueError, biom.exception.BiomException) as error:
        raise InputError(f"{path.name} is not a complete BIOM table ({error}). Export it as BIOM or TSV.") from error
    samples, annotation = (_parse_metadata(table, axis) for axis in ("sample", "observation"))
    return assemble_dataset(table.matrix_data, annotation.index, samples, annotation, ["Read as BIOM."])


def _parse_metadata(table: Any, axis: str) -> pd.DataFrame:
    """Infer the type of each field, since BIOM often stores numbers as strings. A lineage is joined by "; "."""
    fields = pd.DataFrame(map(dict, table.metadata(axis=axis) or ()), dtype=object).fillna("")
    cells = fields.map(lambda value: "; ".join(map(str, value)) if isinstance(value, list) else str(value))
    return pd.DataFrame({name: parse_covariate(pa.array(cells[name].tolist())) for name in cells}, table.ids(axis))
