"""Joining of single-sample files, specified as a list, a directory or a glob, into one matrix."""

import glob
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.names import DETECTION_LIMIT, LINEAGE_PATTERN
from perseo_cv.data.undetected import UNDETECTED_NOTE_SUFFIX, UndetectedCells
from perseo_cv.data.validation import assemble_dataset
from perseo_cv.errors import InputError, format_list, format_option, inflect
from perseo_cv.io.readers.files import require_existing_path, strip_compression_suffix
from perseo_cv.io.readers.layout import Layout, MatrixOptions
from perseo_cv.io.readers.matrix import read_matrix
from perseo_cv.io.readers.sample_names import derive_name_variants
from perseo_cv.io.readers.samples import SampleTable

PathName = str | os.PathLike[str]

# Tools write these beside logs and other output. Only the first pattern with a match in the directory is read.
_QUANTIFICATION_GLOBS = (
    "*quant.sf",
    "*abundance.tsv",
    "*.genes.results",
    "*ReadsPerGene.out.tab",
    "*.isoforms.results",
)


def expand_paths(patterns: PathName | Iterable[PathName]) -> list[Path]:
    """Expand a path, a glob or an iterable of these to a list of existing files and directories."""
    names = [patterns] if isinstance(patterns, str | os.PathLike) or not isinstance(patterns, Iterable) else patterns
    if isinstance(patterns, pd.DataFrame | np.ndarray) and patterns.ndim == 2:
        raise InputError(f"Expected a file path, got a {type(patterns).__name__}.")
    paths = []
    for name in names:
        is_glob = isinstance(name, str | os.PathLike) and not Path(name).expanduser().exists()
        matched = sorted(glob.glob(str(Path(name).expanduser()), recursive=True)) if is_glob else []  # noqa: PTH207
        paths += [Path(path) for path in matched] or [require_existing_path(name)]
    if not paths:
        raise InputError("The list of files is empty. Check the directory or the pattern that it was made from.")
    return paths


def join_files(paths: list[Path], options: MatrixOptions, sample_table: SampleTable) -> Dataset:
    """Join the files in `paths`, and the files in its directories, by feature id."""
    files = [file for path in paths for file in (_list_sample_files(path) if path.is_dir() else [path])]
    files = [file for file in files if not (sample_table.path and file.samefile(sample_table.path))] or files
    modal_extension, _ = Counter(map(_get_extension, files)).most_common(1)[0]
    # A directory may also contain logs and notes, so a file with another extension is skipped if it fails to read.
    optional_files = [file for file in files if _get_extension(file) != modal_extension and file not in paths]
    accumulator, skipped_names = _SampleAccumulator(), []
    for file in sorted(files, key=optional_files.__contains__):
        try:
            accumulator.add_sample(
                file, *read_matrix(file, options, SampleTable(None)), is_optional=file in optional_files
            )
        except InputError as error:
            if file in optional_files:
                skipped_names.append(file.name)
            elif str(file) in str(error):
                raise
            else:
                raise InputError(f"In {file.parent}: {error}") from error
    name_variants = derive_name_variants(accumulator.files)
    if not name_variants:
        duplicates = [file for file, count in Counter(accumulator.files).items() if count > 1] or accumulator.files
        raise InputError(f"These files do not have distinct names: {format_list(duplicates)}. Pass each sample once.")
    header_names = [dataset.sample_ids[0] for dataset in accumulator.datasets]
    names = sample_table.select_name_variant([*name_variants, header_names])
    notes = [
        f"Joined {len(names)} {inflect(len(names), 'file of one sample,', 'files of one sample each, such as')} "
        f"{accumulator.files[0]}, whose sample is {names[0]}."
    ]
    if skipped_names:
        notes.append(f"Files left out, which do not read as the others do: {format_list(skipped_names, 10)}.")
    return accumulator.build_dataset(names, notes, options.kind)


def _list_sample_files(directory: Path) -> list[Path]:
    """List the non-hidden files below `directory`, or only a tool's quantification files if it has any."""
    files = []
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [Path(parent, name) for name in file_names if not name.startswith(".")]
    for pattern in _QUANTIFICATION_GLOBS:
        if matching_files := [file for file in files if file.with_name(strip_compression_suffix(file)).match(pattern)]:
            return sorted(matching_files)
    if matrix_directories := sorted({file.parent for file in files if _get_extension(file) == ".mtx"}):
        raise InputError(
            f"{directory} has 10x matrices in subdirectories: {format_list(matrix_directories)}. Pass one of those."
        )
    if not files:
        raise InputError(
            f"The directory {directory} has no files. Pass the matrix, or a directory of per-sample files."
        )
    return sorted(files)


def _get_extension(file: Path) -> str:
    return Path(strip_compression_suffix(file)).suffix


class _SampleAccumulator:
    """Collects single-sample datasets. The first sets the format and the features that the others must match."""

    def __init__(self) -> None:
        self.files: list[Path] = []
        self.datasets: list[Dataset] = []
        self.detection_limits: dict[int, pd.Series] = {}  # By sample index, the limits of its undetected features.
        self.layout = Layout()

    def add_sample(self, file: Path, dataset: Dataset, layout: Layout, *, is_optional: bool) -> None:
        if len(dataset.sample_ids) != 1:
            raise InputError(
                f"{file} has {len(dataset.sample_ids)} samples, and only single-sample files are joined. Pass that "
                "file alone, or a list or glob without it."
            )
        limits = dataset.annotation.get(DETECTION_LIMIT)
        if limits is not None:  # The limits and their note are recomputed over all files.
            notes = tuple(note for note in dataset.notes if not note.endswith(UNDETECTED_NOTE_SUFFIX))
            dataset = replace(dataset, annotation=dataset.annotation.drop(columns=DETECTION_LIMIT), notes=notes)
        if not self.datasets:
            self.layout = layout
        elif (layout.format, layout.quantity) != (self.layout.format, self.layout.quantity):
            tool, first_tool = (name or "a plain table" for name in (layout.tool, self.layout.tool))
            raise InputError(f"{file} is {tool}, but {self.files[0]} is {first_tool}. Pass files of one format.")
        elif dataset.features.equals(self.datasets[0].features):  # Keep one copy of the ids and the annotation.
            dataset = replace(dataset, features=self.datasets[0].features, annotation=self.datasets[0].annotation)
        elif is_optional and layout.format.fill_value is None and (mismatch := self._describe_mismatch(file, dataset)):
            raise InputError(mismatch)
        if limits is not None:
            self.detection_limits[len(self.datasets)] = limits.dropna()
        self.files.append(file)
        self.datasets.append(dataset)

    def build_dataset(self, sample_names: list[str], notes: list[str], kind: str) -> Dataset:
        """Return the outer join of the samples, in which a feature that a file omits is zero or missing."""
        first_dataset = self.datasets[0]
        annotation = first_dataset.annotation
        for dataset in self.datasets:
            if not dataset.features.equals(annotation.index):
                annotation = pd.concat([annotation, dataset.annotation[~dataset.features.isin(annotation.index)]])
        validate_matrix_size((len(annotation), len(sample_names)))
        fill_value = self._infer_fill_value(annotation.index, kind)
        values = np.full((len(annotation), len(sample_names)), fill_value, dtype=np.float64)
        for sample_index, dataset in enumerate(self.datasets):
            values[annotation.index.get_indexer(dataset.features), sample_index] = dataset.values[:, 0]
        notes = [*notes, *(f"{self.files[0].name}: {note}" for note in first_dataset.notes)]
        if n_filled := values.size - sum(len(dataset.features) for dataset in self.datasets):
            meaning = "missing" if fill_value else inflect(n_filled, "zero", "zeros")
            notes.append(
                f"{n_filled} {inflect(n_filled, 'value is', 'values are')} {meaning}, as "
                f"{inflect(n_filled, 'its file does', 'their files do')} not list the feature."
            )
        if len(annotation.columns):
            notes.append("A feature's annotation is that of the first file that lists it.")
        undetected = self._collect_undetected(annotation.index)
        joined = assemble_dataset(
            values, annotation.index, pd.DataFrame(index=sample_names), annotation, notes, undetected=undetected
        )
        return replace(joined, kind=first_dataset.kind)

    def _infer_fill_value(self, features: pd.Index, kind: str) -> float | None:
        """Return the value of a feature that a file omits. Files that list only what was found contain no zeros."""
        mismatch = next(filter(None, map(self._describe_mismatch, self.files, self.datasets, strict=True)), None)
        if self.layout.format.fill_value is not None or not mismatch:
            return self.layout.format.fill_value
        advice = "Check that both are complete, and were made with the same annotation."
        if self.layout.tool or any((dataset.values <= 0).any() for dataset in self.datasets):
            raise InputError(f"{mismatch} {advice}")
        if kind == "count" or features.str.match(LINEAGE_PATTERN).mean() > 0.5:
            return 0
        if kind != "auto":
            return np.nan
        raise InputError(
            f"{mismatch} {advice} If each lists only the features that were found, specify "
            f"{format_option('kind', 'count')} if the others are zeros, or {format_option('kind', 'positive')} if they "
            "are missing."
        )

    def _describe_mismatch(self, file: Path, dataset: Dataset) -> str | None:
        """Describe how the features of `file` differ from those of the first file, if they do."""
        first_features = self.datasets[0].features
        if dataset.features is first_features or not len(ids := dataset.features.symmetric_difference(first_features)):
            return None
        return (
            f"{file} and {self.files[0]} list different features: {format_list(ids)} "
            f"{inflect(len(ids), 'is', 'are')} in only one of them."
        )

    def _collect_undetected(self, features: pd.Index) -> UndetectedCells:
        undetected_by_sample = [
            UndetectedCells(
                features.get_indexer(limits.index),
                np.full(len(limits), sample_index),
                limits.to_numpy(),
                np.zeros(len(limits), bool),
            )
            for sample_index, limits in self.detection_limits.items()
        ]
        return UndetectedCells.concatenate(undetected_by_sample)
