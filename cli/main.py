"""The `shardline` command: its subcommands, and how errors and signals end it.

Each subcommand imports what it needs when it runs, so that `status` and `--help` answer at once.
"""

import contextlib
import io
import os
import signal
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from shardline.cli import admin, evaluate, run, serve
from shardline.cli.terminal import Terminated, report_error
from shardline.config.errors import SetupError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(run.run)
app.command()(serve.serve)
app.command("eval")(evaluate.evaluate)
for _command in (admin.plan, admin.status, admin.apply, admin.rollback, admin.delete):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("shardline", metadata.version("shardline"))
        raise typer.Exit


@app.callback()
def _shardline(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve language models across the CPUs and GPUs you have."""


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _check_arguments() -> None:
    for position, argument in enumerate(sys.argv):
        try:
            argument.encode()
        except UnicodeEncodeError:
            raise SetupError(f"argument {position} is not UTF-8 text") from None


def main() -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its log lines repeat the errors that calls raise
    signal.signal(signal.SIGTERM, _terminate)
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115 (None if the caller closed it)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A reply may hold what the locale cannot, and a failed write must be met while it can be reported.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    status = 0
    try:
        _check_arguments()
        app(prog_name="shardline")
    except SystemExit as end:
        status = int(end.code or 0)
    except (SetupError, OSError) as error:
        report_error(str(error) or repr(error))
        status = 1
    except Terminated:
        status = 128 + signal.SIGTERM
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # Everything is closed by now. A normal exit would wait for threads left inside Ray or a download.
    os._exit(status)
