"""Low-level access to input files: type detection, decompression and text decoding."""

import bz2
import gzip
import importlib
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from perseo_cv.errors import InputError, format_option

MAX_TEXT_BYTES = 16 << 30  # Of decompressed text.
MAX_COMPRESSION_RATIO = 300  # A table that is 95% zeros has a ratio of about 30.
RATIO_EXEMPT_BYTES = 256 << 20  # Text up to this size is accepted at any compression ratio.
CHUNK_BYTES = 8 << 20  # The approximate size of the text that is in memory at a time.

_FALLBACK_ENCODINGS = ["utf-8", "windows-1252"]  # For text without a byte-order mark.
_OPENERS_BY_MAGIC: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    **{b"BZh%d1AY&" % block_size: bz2.open for block_size in range(1, 10)},
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}  # xlsx and ods files are zip archives with one of these.
_FILE_TYPES_BY_MAGIC = {
    b"\x89HDF": "hdf5",
    b'{"': "json",
    b"PAR1": "parquet",
    b"PK\x03\x04": "zip",
    b"X\n\0\0\0": "rds",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"%%MatrixMarket": "mtx",
}


def require_existing_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded, or raise an InputError if it does not exist."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a file path, got a {type(path).__name__}.")
    expanded_path = Path(path).expanduser()
    if not expanded_path.exists():
        raise InputError(f"The file {expanded_path} does not exist. Check its name and the working directory.")
    return expanded_path


def import_optional_dependency(module_name: str, extra: str, file_description: str) -> ModuleType:
    """Import `module_name`, or raise an InputError that names the package `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Reading {file_description} needs {module_name}. Run: pip install 'perseo-cv[{extra}]'"
        ) from error


@contextmanager
def translate_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise I/O errors, decompression errors and `error_types` as an InputError that names `path`."""
    error_types += (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        raise InputError(
            f"{path} cannot be read: {error}. If it is corrupt or truncated, copy or export it again."
        ) from error


def open_decompressed(path: Path) -> Any:
    """Open `path` as a binary stream, which is decompressed if the file starts with a known magic number."""
    with path.open("rb") as stream:
        prefix = stream.read(8)
    return next((opener for magic, opener in _OPENERS_BY_MAGIC.items() if prefix.startswith(magic)), open)(path, "rb")


def strip_compression_suffix(path: Path) -> str:
    """Return the file name without a final .gz, .bz2, .xz or .zst."""
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name)


def detect_file_type(path: Path) -> str:
    """Return "directory", "zarr", "text" or a value of `_FILE_TYPES_BY_MAGIC`, according to the content."""
    if path.is_dir():
        return "zarr" if (path / "zarr.json").exists() or (path / ".zgroup").exists() else "directory"
    with translate_read_errors(path), open_decompressed(path) as stream:
        prefix = re.sub(rb"^{\s+", b"{", stream.read(64))
        file_type = next((name for magic, name in _FILE_TYPES_BY_MAGIC.items() if prefix.startswith(magic)), "text")
        if file_type in ("hdf5", "parquet", "zip", "workbook") and not isinstance(stream, io.BufferedReader):
            raise InputError(f"{path.name} is a compressed {file_type} file. Decompress it first.")
        is_workbook = file_type == "zip" and not _WORKBOOK_MEMBERS.isdisjoint(zipfile.ZipFile(stream).namelist())
    return "workbook" if is_workbook else file_type


def validate_unpacked_size(path: Path, size: int) -> int:
    """Return the number of bytes that `path` may unpack to, or raise an InputError if `size` exceeds it."""
    max_size = min(MAX_TEXT_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size))
    if size > max_size:
        raise InputError(
            f"{path} has over {max_size:,} bytes of content; the limits are {MAX_TEXT_BYTES >> 30} GiB and "
            f"{MAX_COMPRESSION_RATIO} times the compressed size. Save the matrix as h5ad, or split it by features."
        )
    return max_size


@contextmanager
def unpack_archive(path: Path) -> Iterator[Path]:
    """Yield a temporary copy of the file or directory in the zip archive `path`, or `path` if it is no archive."""
    if detect_file_type(path) != "zip":
        yield path
        return
    with TemporaryDirectory() as temporary_directory:
        content = Path(temporary_directory, path.name)
        with translate_read_errors(path, RuntimeError), zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.filename.startswith("__MACOSX/")]
            validate_unpacked_size(path, sum(member.file_size for member in members))
            archive.extractall(content, members)
            while content.is_dir() and len(children := list(content.iterdir())) == 1:
                content = children[0]
        yield next(content.glob("data/feature-table.biom"), content)  # The table of a QIIME 2 artifact.


def read_text_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the text of `path` in chunks of whole lines, decoded as `encoding` or as UTF-8, UTF-16 or Windows-1252."""
    from bs4.dammit import EncodingDetector, UnicodeDammit

    max_size, total_size = validate_unpacked_size(path, 0), 0
    with translate_read_errors(path, UnicodeError, LookupError), open_decompressed(path) as stream:
        encoding = encoding or EncodingDetector.strip_byte_order_mark(stream.peek(4))[1]
        source: Any = io.TextIOWrapper(stream, encoding, newline="") if encoding else stream
        while chunk := source.read(CHUNK_BYTES) + source.readline(max_size):
            validate_unpacked_size(path, total_size := total_size + len(chunk))
            text = chunk if encoding else UnicodeDammit(chunk, user_encodings=_FALLBACK_ENCODINGS).unicode_markup
            if text is None or "\0" in text:
                raise InputError(
                    f"{path} is not text, nor a supported binary format. If it is an archive, unpack it; otherwise "
                    "save it as CSV, TSV, xlsx, Parquet, RDS or h5ad. Only UTF-16 or UTF-32 text without a byte-order "
                    f"mark needs {format_option('encoding')}."
                )
            yield text.removeprefix("\ufeff")
