"""The command-line interface of a benchmark with several parts, each of which yields the rows of a table."""

import argparse
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

import perseo_cv as pc

Row = dict[str, object]
Part = Callable[[argparse.Namespace, np.random.Generator], Iterator[Row]]


def run_parts(description: str | None, parts: Mapping[str, Part], **integer_options: int) -> None:
    """Run the parts and print their rows as they are yielded.

    `parts` is keyed by the values of `--only`, and a part's index in it selects its random stream.
    `integer_options` maps further flags to their defaults.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", choices=list(parts))
    parser.add_argument("--sets", nargs="+")
    for name, default in (integer_options | {"seed": 2027}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pc.InputWarning)  # A sample can be all zeros in a subset of the features.
    for part_index, (name, part) in enumerate(parts.items()):
        if options.only in (None, name):
            for row_index, row in enumerate(part(options, np.random.default_rng([options.seed, part_index]))):
                if row_index == 0:
                    print("", "\t".join(row), sep="\n")
                print(
                    *(f"{value:.3f}" if isinstance(value, float) else value for value in row.values()),
                    sep="\t",
                    flush=True,
                )
