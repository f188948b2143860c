"""Options that several commands share, and their handling: execution, loading a saved result, and writing a table."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import perseo_cv as pc
from perseo_cv.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

FILE_PATH = click.Path(dir_okay=False, path_type=Path)
DIRECTORY_PATH = click.Path(file_okay=False, path_type=Path)


def combine_options(*decorators: Decorator) -> Decorator:
    """Combine option decorators into one. `--help` lists the options in this order."""

    def decorate_command(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate_command


def split_comma_separated(values: tuple[str, ...]) -> list[str]:
    """Return the items of a repeatable option, each of whose `values` may be a comma-separated list."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _import_modules(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> None:
    for name in names:
        path = Path(name).resolve()
        is_file = path.suffix == ".py"
        sys.path.append(str(path.parent if is_file else Path.cwd()))
        try:
            module = importlib.import_module(path.stem if is_file else name)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            location = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
            raise InputError(f"{name} cannot be imported{location}: {type(error).__name__}: {error}") from error
        if is_file and not (module.__file__ and path.samefile(module.__file__)):
            raise InputError(f"Another module is already called {path.stem}. Rename {name}.")


def _configure_scheduler(ctx: click.Context, _: click.Parameter, address: str | None) -> None:
    if address is not None:
        ctx.find_root().with_resource(_connect_to_dask(address))


@contextmanager
def _connect_to_dask(address: str) -> Iterator[None]:
    """Make the Dask scheduler at `address` the joblib backend for the duration of the block."""
    import joblib

    try:
        from dask.distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Run: pip install 'perseo-cv[dask]'") from error
    if not address.strip():  # Dask would start a local cluster.
        raise InputError("--scheduler is empty. Pass an address such as tcp://HOST:8786.")
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler responds at {address} ({error}). Check its address and port.") from error
    with client, joblib.parallel_config(backend="dask"):
        yield


import_option = click.option(
    "--import",
    metavar="MODULE",
    multiple=True,
    expose_value=False,
    callback=_import_modules,
    help="A Python file or module that registers custom families. Repeatable.",
)
execution_options = combine_options(
    click.option("--n-jobs", "-j", default=-1, help="The number of workers; -1 for all available cores."),
    click.option(
        "--scheduler",
        metavar="ADDRESS",
        expose_value=False,
        callback=_configure_scheduler,
        help="Run on the Dask cluster at this address.",
    ),
    click.option(
        "--progress/--no-progress",
        default=None,
        help="Show a progress bar.  [default: on a terminal]",
        callback=lambda _, __, value: sys.stderr.isatty() if value is None else value,
    ),
    import_option,
)
result_argument = click.argument("result", type=DIRECTORY_PATH)
table_output_options = combine_options(
    click.option(
        "--out", "-o", type=FILE_PATH, help="A .tsv, .csv, .xlsx or .parquet file.  [default: print the table]"
    ),
    click.option("--overwrite", is_flag=True, help="Replace the file if it exists."),
)


def load_saved_result(options: dict[str, Any]) -> pc.Result:
    """Pop the values of `result_argument` and `execution_options` from `options`, and load that result."""
    return pc.load(options.pop("result"), n_jobs=options.pop("n_jobs"), progress=options.pop("progress"))


class TableExport:
    """A loaded result, and the destination of the table that a command computes from it.

    The constructor pops the values of `result_argument`, `table_output_options` and `execution_options` from `options`.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        from perseo_cv.io.store.output import validate_table_path

        self.output_path, self.overwrite = options.pop("out"), options.pop("overwrite")
        if self.output_path:
            validate_table_path(self.output_path, self.overwrite)
        self.result = load_saved_result(options)

    def write_table(self, table: pd.DataFrame) -> None:
        """Write `table` to `output_path`, or else to stdout, in which case its summary is printed to stderr."""
        from perseo_cv.io.store.output import write_delimited

        if self.output_path:
            pc.write_table(table, self.output_path, overwrite=self.overwrite)
        else:
            write_delimited(table, sys.stdout.buffer)
        messages = [table.attrs.get("summary"), self.output_path and f"Wrote {self.output_path}"]
        for message in filter(None, messages):
            click.echo(message, err=not self.output_path)
