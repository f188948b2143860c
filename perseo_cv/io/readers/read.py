"""The entry points for reading a matrix and its sample table, from input files or from the bundled examples."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from perseo_cv.data.dataset import Dataset
from perseo_cv.data.names import DETECTION_LIMIT
from perseo_cv.data.numerals import MISSING_NUMBER_SPELLINGS
from perseo_cv.data.outlier_columns import reject_outlier_columns
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.sample_table import as_sample_table
from perseo_cv.data.validation import join_sample_table
from perseo_cv.errors import InputError, build_choice_error, format_list, format_option
from perseo_cv.io.readers.biom import read_biom
from perseo_cv.io.readers.files import detect_file_type, unpack_archive
from perseo_cv.io.readers.format_detection import are_array_probes
from perseo_cv.io.readers.layout import MatrixOptions
from perseo_cv.io.readers.matrix import read_matrix
from perseo_cv.io.readers.per_sample import PathName, expand_paths, join_files
from perseo_cv.io.readers.samples import SampleTable, read_samples
from perseo_cv.io.readers.single_cell import is_10x_directory, read_10x_directory, read_hdf5, read_zarr

__all__ = ["read", "read_samples"]

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"  # Real data sets, credited in its README.md.


def read(
    path: PathName | Iterable[PathName],
    samples: PathName | pd.DataFrame | None = None,
    *,
    samples_in_rows: bool = False,
    samples_in_columns: bool = False,
    kind: str = "auto",
    layer: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    id_column: str | None = None,
    annotation: Sequence[str] = (),
    missing: Sequence[str] = (),
) -> Dataset:
    """Read a matrix from delimited text, a workbook, Parquet, RDS, BIOM, AnnData or 10x files, detected by content.

    Rows and columns that are excluded from the matrix are recorded in the dataset's `annotation` and `notes`. If a
    file is ambiguous, an InputError names the option that resolves it. Options other than `encoding` apply only to
    the matrix; to set them for the sample table, pass `samples=read_samples(path, ...)`.

    Args:
        path: A file, optionally compressed, or a 10x or zarr directory. Or single-sample files: a list, a directory
            or a glob.
        samples: The sample table, as a file or a DataFrame. It is joined by id.
        samples_in_rows: The table has one row per sample; its text columns become covariates.
        samples_in_columns: The table has one column per sample. By default the orientation is inferred.
        kind: The kind of the values. By default it is inferred from the values or the format.
        layer: The quantity to read: an h5ad layer, a 10x feature type, or one of several quantities in a table.
        sheet: The workbook's sheet, by name or by zero-based index.
        encoding: The text encoding, if not UTF-8, UTF-16 or Windows-1252.
        separator: The character between fields.
        decimal: The decimal mark, "." or ",". The other one is the thousands separator.
        header_line: The one-based number of the line with the column names; 0 if there is none.
        id_column: The name of the column of ids; in a long table, of feature ids.
        annotation: Names of additional columns that are not measurements.
        missing: Additional tokens for a missing value, such as "Filtered". Cells such as "<LOD" are read as
            undetected, unless they are listed here.
    """
    if samples_in_rows and samples_in_columns:
        raise InputError(f"Omit either {format_option('samples_in_rows')} or {format_option('samples_in_columns')}.")
    paths, sample_table = expand_paths(path), SampleTable(samples, encoding)
    missing_tokens = (*MISSING_NUMBER_SPELLINGS, *(token.strip().lower() for token in _as_string_list(missing)))
    options = MatrixOptions(
        sheet=sheet,
        encoding=encoding,
        separator=separator,
        header_line=header_line,
        decimal=decimal,
        missing_tokens=missing_tokens,
        text_columns=[*_as_string_list(annotation), *filter(None, [id_column])],
        samples_in_rows=samples_in_rows,
        samples_in_columns=samples_in_columns,
        kind=kind,
        layer=layer,
        id_column=id_column,
        annotation=_as_string_list(annotation),
    )
    with unpack_archive(paths[0]) if len(paths) == 1 else nullcontext(paths[0]) as first_path:
        file_type, is_validated = detect_file_type(first_path), False
        if len(paths) > 1 or (file_type == "directory" and not is_10x_directory(first_path)):
            file_type = "files"
        if file_type in ("hdf5", "zarr", "json", "directory", "mtx"):
            is_anndata = file_type in ("hdf5", "zarr")
            _reject_table_options(
                first_path,
                sheet=sheet,
                separator=separator,
                decimal=decimal,
                header_line=header_line,
                id_column=id_column,
                annotation=annotation or None,
                missing=missing or None,
                layer=layer if file_type == "json" else None,
                samples_in_rows=(samples_in_rows and not is_anndata) or None,
            )
        match file_type:
            case "hdf5":
                dataset, is_validated = read_hdf5(first_path, layer, kind)
            case "zarr":
                dataset, is_validated = read_zarr(first_path, layer, kind), True
            case "json":
                dataset = read_biom(first_path)
            case "directory" | "mtx":
                dataset = read_10x_directory(first_path, layer, encoding)
            case _:
                dataset = _read_tables([first_path, *paths[1:]], options, sample_table)
                pa.default_memory_pool().release_unused()  # The table's cells took as much memory as the matrix.
                # With undetected values, the format alone does not establish that the values are counts.
                if dataset.kind == "count" and DETECTION_LIMIT in dataset.annotation:
                    dataset = replace(dataset, kind="auto")
    dataset = replace(dataset, source=format_list((source_path.name for source_path in paths), 3))
    sample_frame = as_sample_table(sample_table.to_frame(dataset.sample_ids))
    if not is_validated:
        dataset = as_dataset(dataset, sample_frame, kind=kind)
    elif sample_frame is not None:
        dataset = join_sample_table(dataset, sample_frame)
    if kind == "auto" and are_array_probes(dataset.features):
        return dataset.as_intensities("The features are microarray probes")
    return dataset


def example(name: str = "geuvadis") -> Dataset:
    """Load RNA-seq counts ("geuvadis"), log2 microarray values ("leukaemia") or 16S counts ("mouse_gut")."""
    names = sorted(path.parent.name for path in EXAMPLES_DIRECTORY.glob("*/matrix.tsv.gz"))
    if name not in names:
        raise build_choice_error("example", name, names)
    return read(EXAMPLES_DIRECTORY / name / "matrix.tsv.gz", samples=EXAMPLES_DIRECTORY / name / "samples.tsv")


def _read_tables(paths: list[Path], options: MatrixOptions, sample_table: SampleTable) -> Dataset:
    """Read one table, or join several single-sample tables."""
    if len(paths) > 1 or paths[0].is_dir():
        return join_files(paths, replace(options, is_per_sample_file=True), sample_table)
    dataset, layout = read_matrix(paths[0], options, sample_table)
    # The file itself identifies its samples if it has them in rows, or has a covariate for each.
    has_covariates = dataset.samples.notna().any(axis=1).all()
    if not (sample_table.is_provided or dataset.transposed or layout.sample_id_columns or has_covariates):
        reject_outlier_columns(dataset.values, dataset.sample_ids)
    return dataset


def _reject_table_options(path: Path, **options: object) -> None:
    if option_names := [format_option(name) for name, value in options.items() if value is not None]:
        raise InputError(f"{path.name} is not a table, so {format_list(option_names)} cannot apply to it. Omit that.")


def _as_string_list(values: Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(map(str, values))
