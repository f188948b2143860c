"""The directory of a saved result: which files belong to it, and how they are replaced atomically.

Files are written to a hidden staging subdirectory. Renaming that to `.perseo-cv-saved` commits them, and they are then
moved to the parent one by one. A reader looks there first, so it always finds the complete old or new result.
"""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from perseo_cv.errors import InputError, format_list, format_option

FORMAT_NAME = "perseo-cv result"
MANIFEST_FILE = "manifest.json"
EXPORT_FILES = ("best.tsv", "scores.tsv")  # Human-readable copies, which have no checksum and are never loaded.
SIZE_FACTORS_FILE = "size_factors.tsv"
REPORT_FILE = "report.html"
TABLE_FILES = tuple(
    f"{name}.parquet"
    for name in (
        "best",
        "scores",
        "fits",
        "priors",
        "features",
        "annotation",
        "samples",
        "covariates",
        "folds",
        "reference",
        "loadings",
        "limits",
    )
) + tuple(f"input-{name}.parquet" for name in ("matrix", "trials", "offset"))
_CHECKSUMMED_FILES = (*TABLE_FILES, SIZE_FACTORS_FILE)  # The manifest lists those of these that a result has.

# Every result has these files, and another program is unlikely to write them all to one directory.
_SIGNATURE_FILES = ("best.parquet", "scores.parquet", "fits.parquet", "features.parquet", "folds.parquet")
_REPORT_SIGNATURE = b"<title>perseo-cv: "
_COMMITTED_DIRECTORY = ".perseo-cv-saved"
_STAGING_PREFIX = ".perseo-cv-saving-"

PathResolver = Callable[[str], Path]
"""Maps a table name, such as "folds", to the path of its Parquet file."""
TableLoader = Callable[[str], pa.Table]
"""Maps a table name to its contents."""


def prepare_output_directory(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Create the directory `path`, check that it is writable and free of conflicts, and return its absolute path."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a directory path, got a {type(path).__name__}.")
    directory = Path(path).expanduser().absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        _finish_commit(directory)
    except OSError as error:
        raise InputError(f"The directory {path} cannot be written ({error.strerror}). Choose another.") from error
    reserved_names, result_files = (MANIFEST_FILE, *EXPORT_FILES, *_CHECKSUMMED_FILES), _list_result_files(directory)
    replaceable_files = set(reserved_names) if not result_files and _has_damaged_result(directory) else result_files
    if replaceable_files and not overwrite:
        raise InputError(
            f"{path} contains a {'finished' if result_files else 'damaged'} result. Choose another directory, or "
            f"replace it with {format_option('overwrite', True)}."
        )
    if conflicts := [name for name in reserved_names if name not in replaceable_files and (directory / name).exists()]:
        raise InputError(
            f"{path} has files that belong to no saved result and would be replaced: {format_list(conflicts)}. "
            "Move them, or choose another directory."
        )
    return directory


@contextmanager
def stage_result(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield an empty staging directory, whose files become the result in `path` unless the block raises."""
    directory = prepare_output_directory(path, overwrite)
    staging_directory = directory / (_STAGING_PREFIX + uuid.uuid4().hex)
    for stale_directory in list(directory.glob(_STAGING_PREFIX + "*")):
        # Rename before deleting, so that a writer that is still running fails instead of committing a partial result.
        shutil.rmtree(stale_directory.rename(staging_directory))
    staging_directory.mkdir()
    try:
        yield staging_directory
        for file in staging_directory.iterdir():
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        prepare_output_directory(directory, overwrite)  # Another run may have finished in the meantime.
        staging_directory.rename(directory / _COMMITTED_DIRECTORY)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    _finish_commit(directory)


def locate_result_file(directory: Path, name: str) -> Path:
    """Return the current path of the file `name`, which is in the committed subdirectory until it has been moved."""
    committed_path = directory / _COMMITTED_DIRECTORY / name
    return committed_path if committed_path.exists() else directory / name


def read_manifest(directory: Path) -> dict[str, Any]:
    path = locate_result_file(directory, MANIFEST_FILE)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Pass the directory that a result was saved to.")
    if not path.is_file():
        raise InputError(
            f"{directory} contains no finished result: it has no {MANIFEST_FILE}. If a run was interrupted, repeat it "
            "to resume."
        )
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise build_damage_error(directory, f"{MANIFEST_FILE} is not valid JSON") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT_NAME:
        raise InputError(f"{path} is not the manifest of a perseo-cv result. Check the directory's name.")
    return manifest


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build_damage_error(directory: Path, reason: str) -> InputError:
    return InputError(
        f"The result in {directory} is damaged: {reason}. Restore the directory, or run the analysis again."
    )


def _list_result_files(directory: Path) -> set[str]:
    """Return the file names of the result in `directory`, or an empty set if it has no valid manifest."""
    try:
        return {MANIFEST_FILE, *EXPORT_FILES, *read_manifest(directory)["files"].keys()}
    except InputError, KeyError, AttributeError:
        return set()


def _has_damaged_result(directory: Path) -> bool:
    """Return whether `directory`, which has no valid manifest, has part of one or all of `_SIGNATURE_FILES`."""
    content = (directory / MANIFEST_FILE).read_bytes() if (directory / MANIFEST_FILE).is_file() else b""
    if f'"format": "{FORMAT_NAME}"'.encode() in content:
        return True
    try:
        json.loads(content)
    except ValueError, RecursionError:
        return all((directory / name).is_file() for name in _SIGNATURE_FILES)
    return False  # The manifest is valid JSON, so it is another program's.


def _is_generated_report(path: Path) -> bool:
    """Return whether `path` is a perseo-cv report, and not a user's file of the same name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _REPORT_SIGNATURE in file.read(1024)


def _finish_commit(directory: Path) -> None:
    """Move any committed files into `directory`, the manifest last, after deleting the old result's obsolete files."""
    committed_directory = directory / _COMMITTED_DIRECTORY
    if not committed_directory.is_dir():
        return
    if (committed_directory / MANIFEST_FILE).exists():
        # `prepare_output_directory` has verified that only the old result can have written these.
        for name in set(_CHECKSUMMED_FILES) - _list_result_files(directory):
            (directory / name).unlink(missing_ok=True)
        if (directory / MANIFEST_FILE).exists() and _is_generated_report(directory / REPORT_FILE):
            (directory / REPORT_FILE).unlink()  # It describes the old result.
    for file in sorted(committed_directory.iterdir(), key=lambda file: file.name == MANIFEST_FILE):
        file.replace(directory / file.name)
    committed_directory.rmdir()
