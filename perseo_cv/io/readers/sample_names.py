"""Derivation of sample names from file names and column names, by removal of suffixes."""

import re
from collections.abc import Sequence
from pathlib import Path

from perseo_cv.io.readers.files import strip_compression_suffix

_TOOL_SUFFIX = re.compile(r"[._-]?(ReadsPerGene\.out\.tab|(genes|isoforms)\.results|quant(\.genes)?\.sf)$")
_UNINFORMATIVE_SUFFIX = re.compile(
    r"\.[a-z]\w*|[\W_]+(raw|genes?|reads?|counts?|htseq|featurecounts|abundance|quant|salmon|kallisto|star|rsem)",
    re.IGNORECASE,
)


def derive_sample_name(path: Path) -> str:
    """Return the sample name for a single-sample file: its name without the extension."""
    return strip_compression_suffix(path).rsplit(".", 1)[0]


def strip_common_suffixes(names: Sequence[str], delimiter: str) -> list[list[str]]:
    """Return `names`, followed by one shorter variant for each trailing token that all of them share.

    `delimiter` is a regular expression for the text between tokens.
    """
    last_token_pattern = re.compile(f"(.+?)({delimiter}(?:(?!{delimiter}).)+)")
    variants = [list(names)]
    while len(names) > 1:
        splits = [match.groups() for name in variants[-1] if (match := last_token_pattern.fullmatch(name))]
        if len(splits) < len(names) or len({suffix for _, suffix in splits}) > 1:
            break
        variants.append([stem for stem, _ in splits])
    return variants


def derive_name_variants(files: Sequence[Path]) -> list[list[str]]:
    """Return lists of unique sample names, from the names of `files` or their ancestors, in order of preference."""
    file_names = [strip_compression_suffix(file) for file in files]
    ancestors = [file.absolute().parent.parts[::-1] for file in files]
    name_lists = [[_TOOL_SUFFIX.sub("", name) for name in file_names], *map(list, zip(*ancestors, strict=False))]
    name_lists.append([f"{parts[0]}/{name}" for parts, name in zip(ancestors, file_names, strict=True)])
    variants = []
    for names in (names for names in name_lists if all(names) and len(set(names)) == len(names)):
        stripped_variants = strip_common_suffixes(names, r"[\W_]")
        preferred = stripped_variants[0]
        for variant in stripped_variants[1:]:
            if not _UNINFORMATIVE_SUFFIX.fullmatch(preferred[0].removeprefix(variant[0])):
                break
            preferred = variant
        stems = [name.rsplit(".", 1)[0] for name in names]
        has_mixed_extensions = len(stripped_variants) == 1 and names is name_lists[0] and len(set(stems)) == len(stems)
        variants += [stems if has_mixed_extensions else preferred, *stripped_variants]
    return variants
