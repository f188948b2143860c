"""Save the scores of finished chunks to disk, so that an interrupted run can resume."""

import contextlib
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from perseo_cv.numerics.arrays import Ints
from perseo_cv.numerics.atomic_write import write_atomically
from perseo_cv.selection.fingerprints import compute_fingerprint
from perseo_cv.selection.scores import Scores

_CHUNK_SUFFIX = ".chunk.npz"


@dataclass(frozen=True)
class Checkpoints:
    """A directory of chunk files, each named by a hash of all that its scores depend on, so none is ever stale."""

    directory: Path
    key: str

    def extend_key(self, *dependencies: Any) -> Self:
        """Return a copy whose `key` also covers `dependencies`."""
        return replace(self, key=compute_fingerprint(self.key, dependencies))

    def save_chunk(self, feature_indices: Ints, scores: Scores) -> None:
        """Write the `scores` of the features `feature_indices` atomically."""
        self.directory.mkdir(exist_ok=True)
        with write_atomically(self._get_chunk_path(feature_indices)) as file:
            np.savez(file, *scores.iter_arrays())

    def load_chunk(self, feature_indices: Ints, output: Scores) -> Scores | None:
        """Fill and return `output` with the saved scores, or return None if their file is missing or corrupt."""
        path = self._get_chunk_path(feature_indices)
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                for array, name in zip(output.iter_arrays(), archive.files, strict=True):
                    array[...] = archive[name]
        except OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile:
            return None
        return output

    def delete_chunks(self) -> None:
        """Delete the chunks of this run and of earlier ones, and the directory if it is then empty."""
        for path in self.directory.glob(f"*{_CHUNK_SUFFIX}"):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.directory.rmdir()

    def _get_chunk_path(self, feature_indices: Ints) -> Path:
        return self.directory / (compute_fingerprint(self.key, feature_indices)[:32] + _CHUNK_SUFFIX)
