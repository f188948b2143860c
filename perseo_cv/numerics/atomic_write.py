"""Atomic file writes: the target is either replaced completely or left unchanged."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file with the suffix of `path`, and rename it to `path` if the block raises no exception."""
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    except OSError as error:
        error.add_note(f"{path} was not written.")
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
