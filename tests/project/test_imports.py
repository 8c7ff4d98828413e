"""Imports go one way."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import cellgate

ORDER = (
    *(
        "errors",
        "limits",
        "files",
        "text",
        "arithmetic",
        "graph",
        "lowering",
        "reference",
        "passes",
    ),
    *("formats", "backend", "session", "quantizer", "exporter", "layers", "model", "running"),
    *("tracing", "quantizing", "exporting", "torch", "__init__", "cli", "__main__"),
)
SOURCE = Path(cellgate.__file__).parent


def imported(path):
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_package_uses_only_those_before_it():
    backward = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path in SOURCE.rglob("*.py")
        for name in imported(path)
        if name.startswith("cellgate.")
        and ORDER.index(name.split(".")[1])
        > ORDER.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
    ]
    assert not backward


def test_a_tflite_run_imports_nothing_heavy(pytestconfig):
    script = (
        "import sys, cellgate; cellgate.Session(cellgate.load('examples/digits_int8.tflite'));"
        "print({'onnx', 'torch', 'keras', 'rich', 'typer', 'pyopencl'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True
        )
        == "set()\n"
    )
