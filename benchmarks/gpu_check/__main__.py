"""Checks the CUDA back end on a real GPU against the reference, then times it beside PyTorch.

    make gpu-check
    make gpu-check ARGS="attention products --sweep decode_warps=2,4,8 --json figures.json"

It runs from a bare checkout, and needs only NumPy and CuPy. Each section has a process of its own, so one
that faults the GPU does not stop the rest.
"""

import argparse
import json
import subprocess
import sys
import time
import types
from dataclasses import fields
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(1, str(ROOT / "tests" / "support"))
sys.modules["shardline"] = types.ModuleType("shardline")
sys.modules["shardline"].__path__ = [str(ROOT)]

from sections import SECTIONS, Bench  # noqa: E402
from synthetic import LLAMA_8B, TINY  # noqa: E402

from shardline.config.errors import SetupError  # noqa: E402
from shardline.kernels.cuda.backend import open_gpu  # noqa: E402
from shardline.kernels.cuda.probe import require_gpus  # noqa: E402
from shardline.kernels.cuda.tuning import Tuning  # noqa: E402

SECTION_SECONDS = 300
ROW_MARK = "row: "


def sweep(text: str) -> list[dict[str, int]]:
    name, _, values = text.partition("=")
    names = [field.name for field in fields(Tuning)]
    if name not in names or not all(value.isdecimal() for value in values.split(",")):
        raise argparse.ArgumentTypeError(f"write NAME=N,N,... where NAME is one of {', '.join(names)}")
    settings = [{name: int(value)} for value in values.split(",")]
    try:
        for setting in settings:
            Tuning(**setting)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return settings


def run_here(section: str, tuning: dict[str, int], emulate: bool) -> None:
    if emulate:
        from emulation import EmulatedGpu

        bench = Bench(EmulatedGpu(), TINY, Tuning(**tuning))
    else:
        bench = Bench(open_gpu(), LLAMA_8B, Tuning(**tuning))
    for row in SECTIONS[section](bench):
        print(ROW_MARK + json.dumps(vars(row) | ({"value": None} if emulate else {})), flush=True)


def run_apart(section: str, tuning: dict[str, int], emulate: bool) -> list[dict]:
    """A section's rows, with one more if it did not reach its end."""
    command = [
        sys.executable,
        Path(__file__).parent,
        section,
        "--here",
        json.dumps(tuning),
        *["--emulate"] * emulate,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=SECTION_SECONDS)
            failure = process.returncode and f"it ended with status {process.returncode}"
        except subprocess.TimeoutExpired:
            process.kill()
            output, _ = process.communicate()
            failure = f"it was stopped after {SECTION_SECONDS} s"
    rows = [
        json.loads(line.removeprefix(ROW_MARK)) for line in output.splitlines() if line.startswith(ROW_MARK)
    ]
    rows += [{"name": section, "failure": failure}] if failure else []
    return [row | {"section": section, "tuning": tuning} for row in rows]


def describe(row: dict) -> str:
    if row["failure"]:
        return f"  {row['name']:<62} FAILED: {row['failure']}"
    figure = (
        "ran" if row["value"] is None else f"{row['value']:,.{2 if row['value'] < 100 else 0}f} {row['unit']}"
    )
    return f"  {row['name']:<62} {figure:<20}{row['target'] and 'target: ' + row['target']}".rstrip()


def main() -> int | str:
    parser = argparse.ArgumentParser(
        "gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument(
        "--sweep", type=sweep, action="extend", default=[], help="NAME=N,N,...: run once with each"
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument(
        "--emulate", action="store_true", help="try the script at a tiny size on the host; no figures"
    )
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if options.here is not None:
        run_here(options.sections[0], options.here, options.emulate)
        return 0
    try:
        card = "host emulation (not a GPU)" if options.emulate else require_gpus()[0].name
    except SetupError as error:
        return f"gpu-check: {error}"

    print(card)
    rows = []
    for section in options.sections or SECTIONS:
        for tuning in options.sweep or [{}]:
            started = time.monotonic()
            found = run_apart(section, tuning, options.emulate)
            settings = "".join(f" {name}={value}" for name, value in tuning.items())
            print(
                f"{section}{settings} ({time.monotonic() - started:.0f} s)",
                *map(describe, found),
                sep="\n",
                flush=True,
            )
            rows += found
            if options.json:
                options.json.write_text(json.dumps({"card": card, "rows": rows}, indent=1))
    failed = [row["name"] for row in rows if row["failure"]]
    return f"gpu-check: failed: {', '.join(failed)}" if failed else 0


sys.exit(main())
