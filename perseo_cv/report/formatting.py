"""Formatting of percentages and long names for display."""

from collections import Counter, defaultdict
from collections.abc import Iterable


def format_percent(fraction: float) -> str:
    """Format `fraction` as a whole percentage, without rounding it to 0% or 100%."""
    return "under 1%" if 0 < fraction < 0.01 else "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def build_unique_labels(names: Iterable[object], width: int = 24) -> list[str]:
    """Return a unique label of about `width` characters for each name.

    Labels that collide after truncation show the first characters at which their names differ. Remaining duplicates
    are numbered.
    """
    texts = [" ".join(str(name).split()) for name in names]
    labels = [_truncate_name(text, width) for text in texts]
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        if label != texts[index]:
            indices_by_label[label].append(index)
    for indices in indices_by_label.values():
        if len(indices) > 1:
            aligned = enumerate(zip(*(texts[index] for index in indices), strict=False))
            first_difference = next((offset for offset, characters in aligned if len(set(characters)) > 1), 0)
            start = max(first_difference - 3, 0)
            prefix = "…" if start else ""
            for index in indices:
                text = texts[index]
                labels[index] = f"{prefix}{text[start : start + width // 2]}…{text[2 - width // 2 :]}"
    return deduplicate_names(labels)


def _truncate_name(text: str, width: int) -> str:
    """Keep the end of a taxonomic lineage, which is its most specific rank, and both ends of any other long name."""
    if len(text) <= width:
        return text
    head_length = 0 if text.count(";") + text.count("|") > 2 else width // 2
    return f"{text[:head_length]}…{text[head_length + 1 - width :]}"


def deduplicate_names(names: list[str]) -> list[str]:
    """Append " (1)", " (2)" and so on to the names that occur more than once."""
    totals, occurrences, unique_names = Counter(names), Counter[str](), []
    for name in names:
        occurrences[name] += 1
        unique_names.append(f"{name} ({occurrences[name]})" if totals[name] > 1 else name)
    return unique_names
