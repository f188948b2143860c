"""The command line: `perseo-cv COMMAND`.

`--help` and usage errors need no numerical library, so modules that import one are imported only inside functions.
"""

import io
import sys
import warnings
from typing import Any

import click
from tqdm import tqdm

from perseo_cv.cli import inference_commands, precompilation, prediction_commands, selection_commands
from perseo_cv.errors import InputError, InputWarning, use_cli_flags
from perseo_cv.version import __version__

SIGINT_EXIT_CODE = 130  # The status that shells report after Ctrl-C.

_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}
# In the order in which `--help` lists them.
_COMMANDS = (
    selection_commands.select_families,
    selection_commands.run_demo,
    inference_commands.run_tests,
    inference_commands.write_report,
    prediction_commands.normalise_matrix,
    prediction_commands.write_parameters,
    prediction_commands.simulate_matrix,
    prediction_commands.validate_cohort,
    prediction_commands.predict_samples,
    prediction_commands.write_residuals,
    prediction_commands.list_outliers,
    inference_commands.partition_variance,
    inference_commands.write_hidden_factors,
    prediction_commands.write_pointwise_scores,
    selection_commands.reselect_families,
    selection_commands.aggregate_cells,
    selection_commands.list_families,
    precompilation.compile_package,
)


class CommandGroup(click.Group):
    """Lists commands in registration order, and prints input errors and warnings with flag names and no traceback."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        # A redirected stream on Windows is cp1252, which cannot encode all characters of ids, levels and paths.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        # On Windows click would expand the ~ of a formula to the home directory, and its * to file names.
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, remaining_args = super().resolve_command(ctx, args)
        options = [*self.commands["select"].params, *(command or self).params]
        flags = {option.name: option.opts[0] for option in options if isinstance(option, click.Option) and option.name}
        ctx.with_resource(use_cli_flags(flags))
        return name, command, remaining_args

    def invoke(self, ctx: click.Context) -> Any:
        def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
            with tqdm.external_write_mode():
                click.echo(f"Warning: {message}", err=True)

        try:
            with warnings.catch_warnings(action="default", category=InputWarning):
                warnings.showwarning = show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As with `| head`. Click handles it by exiting silently.
        except (InputError, OSError) as error:
            raise click.ClickException(f"{error}\n{_format_exception_notes(error)}".rstrip()) from error
        except KeyboardInterrupt as error:
            click.echo(f"\nStopped. {_format_exception_notes(error)}".rstrip(), err=True)
            ctx.exit(SIGINT_EXIT_CODE)


def _format_exception_notes(error: BaseException) -> str:
    return " ".join(getattr(error, "__notes__", ()))


@click.group(cls=CommandGroup, commands=_COMMANDS, context_settings=_CONTEXT_SETTINGS)
@click.version_option(__version__, prog_name="perseo-cv")
def main() -> None:
    """Find, for every feature of an omics matrix, the GAMLSS family that best predicts held-out samples.

    Try `perseo-cv demo`. Then run `select` on your matrix; the other commands use the directory that it writes.
    """
