"""The ``milmd`` command, which parses options, calls the public API and prints the result.

Heavy libraries are imported inside the commands, so that start-up and ``--help`` are fast.
"""

import atexit
import gc
import os
import re
import sys

import click

from milmd_dask import __version__
from milmd_dask.cli import data, detection, evaluation, novelty, training
from milmd_dask.display import sanitize_line
from milmd_dask.errors import MilmdError
from milmd_dask.io.files.urls import parse_url

_INTERRUPTED_STATUS = 130
_URL_ARGUMENT = re.compile(r"(?:(--[\w-]+)=)?(\w+(?:://|::).+)", re.DOTALL)


class _OrderedGroup(click.Group):
    """A group that lists its commands in registration order."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Replace each URL by its location, so that no command or usage error can print a secret."""
        return super().parse_args(ctx, [part for argument in args for part in _parse_url_argument(argument)])


def _parse_url_argument(argument: str) -> list[str]:
    match = _URL_ARGUMENT.fullmatch(str(argument))
    return list(filter(None, [match[1], parse_url(match[2])])) if match else [argument]


@click.group(
    cls=_OrderedGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(__version__, prog_name="milmd")
def milmd() -> None:
    """Learn target signatures from imprecise labels, map them, and flag pixels of no known class.

    The typical workflow is: ingest, bags, fit, detect, evaluate. For an example, run: milmd demo
    """


for _command in (
    data.demo,
    data.ingest,
    data.bags,
    training.fit,
    detection.detect,
    evaluation.evaluate,
    evaluation.areas,
    training.export,
    training.search,
    detection.anomalies,
    novelty.novelty,
    data.info,
):
    milmd.add_command(_command)


def main(arguments: list[str] | None = None) -> None:
    """Run a command and print any error as one line, or with MILMD_DEBUG=1 as a traceback."""
    if arguments is None:
        _configure_process()
    try:
        milmd.main(arguments, "milmd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort:
        _exit_with_error("Interrupted. Run the same command again to resume.", _INTERRUPTED_STATUS)
    except Exception as error:
        if os.environ.get("MILMD_DEBUG"):
            raise
        if isinstance(error, MilmdError | OSError):
            _exit_with_error(str(error), 1)
        _exit_with_error(f"{type(error).__name__}: {error} (set MILMD_DEBUG=1 for the traceback)", 1)


def _configure_process() -> None:
    """Cut the fixed costs of a process that runs only this command."""
    # The imports create fewer objects than this. Scanning them would take a third of a short command.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    # rasterio imports boto3 if it can, for sessions that are unused here: remote files go through fsspec.
    sys.modules.setdefault("boto3", None)  # type: ignore[arg-type]


def _exit_with_error(message: str, status: int) -> None:
    click.echo(f"Error: {sanitize_line(message)}", err=True)
    sys.exit(status)
