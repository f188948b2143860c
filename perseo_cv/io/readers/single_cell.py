"""Single-cell formats: 10x Genomics directories and HDF5 files, and AnnData in h5ad or zarr."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from scipy import sparse

from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.layers import select_feature_type
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.validation import assemble_dataset
from perseo_cv.errors import InputError, format_count, format_list, format_option
from perseo_cv.io.readers.biom import read_biom
from perseo_cv.io.readers.files import (
    import_optional_dependency,
    open_decompressed,
    read_text_chunks,
    strip_compression_suffix,
    translate_read_errors,
)

MAX_ENTRIES = 4_000_000_000


def is_10x_directory(directory: Path) -> bool:
    """Return whether `directory` contains a Matrix Market file or a barcodes file."""
    return any(strip_compression_suffix(path).endswith((".mtx", "barcodes.tsv")) for path in directory.iterdir())


def read_10x_directory(path: Path, layer: str | None, encoding: str | None) -> Dataset:
    """Read the output of Cell Ranger or STARsolo. `path` is the directory, or the Matrix Market file in it."""
    from scipy.io import mminfo, mmread

    matrix_path = _find_10x_file(path, None, ".mtx") if path.is_dir() else path
    prefix = strip_compression_suffix(matrix_path).removesuffix(".mtx").removesuffix("matrix")
    barcodes_path = _find_10x_file(matrix_path.parent, prefix, "barcodes.tsv")
    barcodes = [fields[0] for fields in _read_tsv_rows(barcodes_path, encoding)]
    features_path = _find_10x_file(matrix_path.parent, prefix, "features.tsv", "genes.tsv")
    features = pd.DataFrame(_read_tsv_rows(features_path, encoding))
    features = features.rename(columns=dict(enumerate(("id", "name", "feature_type", "chromosome", "start", "end"))))
    with translate_read_errors(matrix_path, ValueError, OverflowError):
        # Expose only `read`: with `seek`, SciPy would later seek in the closed file, and abort the interpreter.
        with open_decompressed(matrix_path) as stream:
            n_features, n_samples, n_entries, *_ = mminfo(SimpleNamespace(read=stream.read))
        validate_matrix_size((n_features, n_samples))
        if n_entries > min(MAX_ENTRIES, n_features * n_samples):
            raise InputError(
                f"{matrix_path} declares {n_entries:,} entries: more than its shape allows, or than {MAX_ENTRIES:,}."
            )
        with open_decompressed(matrix_path) as stream:
            values = mmread(SimpleNamespace(read=stream.read), spmatrix=False)
    return _build_10x_dataset(values, features, barcodes, layer)


def read_hdf5(path: Path, layer: str | None, kind: str) -> tuple[Dataset, bool]:
    """Read an h5ad, BIOM or Cell Ranger HDF5 file. Return the dataset, and whether `as_dataset` has validated it.

    That is true for h5ad, whose AnnData `as_dataset` must convert while the file is open.
    """
    h5py = import_optional_dependency("h5py", "anndata", "an HDF5 file")
    with translate_read_errors(path, KeyError, ValueError), h5py.File(path, "r") as file:
        if "obs" in file and "var" in file:
            return as_dataset(_open_h5ad(path, file), kind=kind, layer=layer), True
        if "observation" in file and "sample" in file and layer is None:
            return read_biom(path), False
        groups = {name: group for name, group in file.items() if isinstance(group, h5py.Group) and "barcodes" in group}
        if not groups:
            raise InputError(f"{path} is HDF5, but neither h5ad nor a 10x matrix. Export it as h5ad or as a table.")
        if len(groups) == 1:
            return _read_10x_group(next(iter(groups.values())), layer), False
        if layer not in groups:
            raise InputError(
                f"{path.name} has several genomes: {format_list(groups)}. Choose one with {format_option('layer')}."
            )
        return _read_10x_group(groups[layer], None), False


def read_zarr(path: Path, layer: str | None, kind: str) -> Dataset:
    """Read an AnnData from a zarr store, and validate it."""
    anndata = import_optional_dependency("anndata", "anndata", "a zarr store")
    with translate_read_errors(path, KeyError, ValueError, TypeError):
        return as_dataset(anndata.read_zarr(path), kind=kind, layer=layer)


def _find_10x_file(directory: Path, prefix: str | None, *suffixes: str) -> Path:
    """Return the file named `prefix` plus one of `suffixes`. If `prefix` is None, any prefix that is unique matches.

    GEO prefixes each of the three file names with the sample's accession.
    """
    matching_paths = [
        path
        for suffix in suffixes
        for path in sorted(directory.iterdir())
        if (name := strip_compression_suffix(path)).endswith(suffix) and prefix in (None, name.removesuffix(suffix))
    ]
    if not matching_paths:
        raise InputError(
            f"{directory} has no {prefix or ''}{suffixes[0]}. A 10x directory contains matrix.mtx, features.tsv and "
            "barcodes.tsv, gzipped or not; for any other format, pass the file itself."
        )
    if len({strip_compression_suffix(path) for path in matching_paths}) > 1 and prefix is None:
        raise InputError(
            f"{directory} has several matrices: {format_list(path.name for path in matching_paths)}. Pass one of them."
        )
    return matching_paths[0]


def _read_tsv_rows(path: Path, encoding: str | None) -> list[list[str]]:
    return [line.split("\t") for line in "".join(read_text_chunks(path, encoding)).splitlines() if line.strip()]


def _read_10x_group(group: Any, layer: str | None) -> Dataset:
    shape = tuple(map(int, group["shape"][:]))
    validate_matrix_size(shape)
    if "features" in group:
        hdf5_keys = {name: f"features/{name}" for name in ("id", "name", "feature_type")}
    else:  # Cell Ranger 2.
        hdf5_keys = {"id": "genes", "name": "gene_names"}
    features = pd.DataFrame({name: group[key].asstr("utf-8")[:] for name, key in hdf5_keys.items()})
    values = sparse.csc_array((group["data"][:], group["indices"][:], group["indptr"][:]), shape=shape)
    values.check_format()
    return _build_10x_dataset(values, features, list(group["barcodes"].asstr("utf-8")[:]), layer)


def _build_10x_dataset(values: Any, features: pd.DataFrame, barcodes: list[str], layer: str | None) -> Dataset:
    """Build the dataset of the feature type `layer`. Cell Ranger stacks genes, antibodies and peaks in one matrix."""
    if values.shape != (len(features), len(barcodes)):
        raise InputError(
            f"The matrix is {values.shape[0]} by {values.shape[1]}, but comes with "
            f"{format_count(len(features), 'feature')} and {format_count(len(barcodes), 'barcode')}. Use the files of "
            "one run, with features in rows and no header lines."
        )
    values, notes = sparse.csr_array(values), ["Read as 10x Genomics."]
    values.sum_duplicates()
    features = features.set_index("id")
    values, features, selection_notes = select_feature_type(values, features, layer)
    return assemble_dataset(values, features.index, pd.DataFrame(index=barcodes), features, notes + selection_notes)


def _open_h5ad(path: Path, file: Any) -> Any:
    """Return an AnnData-like object whose matrices stay on disk. Files from before anndata 0.8 are read in full."""
    anndata = import_optional_dependency("anndata", "anndata", "an h5ad file")
    if "encoding-type" not in file.attrs:
        return anndata.read_h5ad(path)

    def open_matrix(element: Any) -> Any:
        return anndata.io.sparse_dataset(element) if element is not None and "shape" in element.attrs else element

    obs, var = anndata.io.read_elem(file["obs"]), anndata.io.read_elem(file["var"])
    raw = None
    if "raw/X" in file:
        raw = SimpleNamespace(X=open_matrix(file["raw/X"]), var=anndata.io.read_elem(file["raw/var"]))
    layers = {name: open_matrix(element) for name, element in file.get("layers", {}).items()}
    matrix, uns = open_matrix(file.get("X")), list(file.get("uns", ()))
    return SimpleNamespace(X=matrix, layers=layers, raw=raw, obs=obs, var=var, uns=uns, shape=(len(obs), len(var)))
