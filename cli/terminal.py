"""What every subcommand shows and reads: results on standard output, the rest on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from rich.console import Console

Progress = Callable[[str], None]
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10})


class Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def console(stderr: bool = False) -> "Console":
    """Text is printed as it is, never read as markup, and is not wrapped or cut for a pipe."""
    from rich.console import Console

    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if terminal else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def harmless(text: str) -> str:
    """Without the control characters by which a model's reply could drive a terminal."""
    return text.translate(_CONTROLS)


def note(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def report_error(error: object) -> None:
    note(f"error: {error}")


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A spinner that shows the latest message on a terminal; elsewhere, a line for each message."""
    if not sys.stderr.isatty():
        yield note
        return
    from rich.text import Text

    with console(stderr=True).status("Starting") as spinner:
        yield lambda message: spinner.update(Text(harmless(message)))


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """After a blank line, unless there is no row. A column whose heading starts with `>` is aligned right."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
    for column in columns:
        table.add_column(column.lstrip(">"), justify="right" if column[0] == ">" else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    if table.row_count:
        console().print("", table, sep="\n")


def read_bytes(path: Path, limit: int) -> bytes:
    """At most `limit` bytes of a file, or of standard input for `-`."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:
            return file.read(limit)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None


def read_text(path: Path, limit: int) -> str:
    """At most `limit` characters of a UTF-8 file, or of standard input for `-`, with any line ends."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, encoding="utf-8-sig") as file:
            return file.read(limit)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
