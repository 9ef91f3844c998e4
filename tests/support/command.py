"""The installed `shardline` command as a subprocess, with every process that it starts in view."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

SHARDLINE = str(Path(sys.executable).with_name("shardline"))


def wait_for(check, explain, seconds=120):
    """The first true result of `check`. `explain` gives the message if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return result


class Command:
    """Output goes to files, so that a test can read it at any time."""

    def __init__(self, *arguments, env=(), **options):
        self._mark = uuid.uuid4().hex
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        self._out, self._err = folder / "out", folder / "err"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("SHARDLINE_")}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [SHARDLINE, *map(str, arguments)],
                env=inherited | {"TEST_COMMAND": self._mark, **dict(env)},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": folder, **options},
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def processes(self):
        """It and its descendants, orphans included: they inherit a mark in their environment."""
        everything = psutil.process_iter(["environ"])
        return [each for each in everything if (each.info["environ"] or {}).get("TEST_COMMAND") == self._mark]

    def expect(self, pattern):
        """Wait for standard error to match."""
        wait_for(lambda: re.search(pattern, self.err) or self.process.poll() is not None, lambda: self.err)
        found = re.search(pattern, self.err)
        assert found, self.err
        return found

    def finish(self):
        """Its exit status, once it has ended without a traceback and left no process."""
        status = self.process.wait(120)
        assert "Traceback" not in self.err, self.err
        wait_for(lambda: not self.processes(), lambda: [each.cmdline() for each in self.processes()], 5)
        return status


def shardline(*arguments, status=0, **options):
    """Run the command to its end."""
    with Command(*arguments, **options) as command:
        assert command.finish() == status, command.err
    return command


def refusal(*arguments, **options):
    """The one error message with which the command fails."""
    command = shardline(*arguments, status=1, **options)
    assert command.out == ""
    assert command.err.count("error: ") == 1, command.err
    return command.err.partition("error: ")[2].strip()
