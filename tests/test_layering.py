"""The import rules of docs/architecture.md, and that the wheel holds the whole source."""

import ast
import fnmatch
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "cli": {"cluster", "workers", "kernels", "client", "config"},
    "cluster": {"workers", "kernels", "client", "config"},
    "workers": {"kernels", "config"},
    "kernels": {"config"},
    "client": set(),
    "config": set(),
}
CONFINED_TO = {
    "ray": "cluster/",
    "cupy": "kernels/cuda/",
    "cupy_backends": "kernels/cuda/",
    "cupyx": "kernels/cuda/",
    "llvmlite": "kernels/cpu/",
    "numba": "kernels/cpu/",
}
SOURCES = sorted(path.relative_to(ROOT) for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py"))
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def imports():
    """(file, the parts of a dotted name that it imports), late imports included."""
    for source in SOURCES:
        for node in ast.walk(ast.parse((ROOT / source).read_text())):
            if isinstance(node, ast.Import):
                yield from ((source, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ["shardline", *source.parts][: -node.level] if node.level else []
                module = package + (node.module.split(".") if node.module else [])
                yield from ((source, [*module, alias.name]) for alias in node.names)


def test_imports_run_one_way():
    upward = [
        (str(source), ".".join(name))
        for source, name in imports()
        if name[0] == "shardline" and name[1] not in {source.parts[0], *MAY_IMPORT[source.parts[0]]}
    ]
    assert upward == []


def test_heavy_libraries_stay_in_their_folders():
    stray = [
        (str(source), name[0])
        for source, name in imports()
        if name[0] in ("torch", "transformers") or not str(source).startswith(CONFINED_TO.get(name[0], ""))
    ]
    assert stray == []


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("shardline.cli.main", {"grpc", "numpy", "pydantic", "ray", "rich"}),
        ("shardline.client", {"numba", "numpy", "pydantic", "ray"}),
        ("shardline.workers.stage", {"cupy", "numba", "pydantic", "ray"}),
    ],
)
def test_an_import_loads_only_what_it_needs(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert unwanted & set(loaded.stdout.split()) == set()


def test_pyproject_lists_every_package():
    assert {".".join(["shardline", *source.parent.parts]) for source in SOURCES} == set(
        SETUPTOOLS["packages"]
    )


def test_pyproject_ships_the_data_files_of_every_package():
    folders = {ROOT / source.parent for source in SOURCES if source.parts[0] != "config"}
    patterns = ["*.py", ".*", *SETUPTOOLS["package-data"]["*"]]
    files = [path for folder in folders for path in folder.iterdir() if path.is_file()]
    assert [path for path in files if not any(fnmatch.fnmatch(path.name, each) for each in patterns)] == []
