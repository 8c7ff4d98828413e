"""Imports go one way."""

import ast
import graphlib
import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# The parts of a package, each of which may import only those before it.
ORDER = {
    "cellgate": "errors limits files cache startup text arithmetic graph lowering reference passes "
    "streaming ops formats backend session quantizer exporter layers api torch cli __main__",
    "cellgate.streaming": "chunking stream_plan explicit_state static_shapes saved_calls "
    "saved_shapes packed_state batching",
    "cellgate.formats": "external_data header fixed_inputs problems trials guards squeezes onnx "
    "tflite torch keras",
    "cellgate.formats.tflite": "file record read write",
    "cellgate.backend": "base reference kernels cpu embedded gpu",
    "cellgate.backend.cpu": "llvm isa runtime kernels backend",
    "cellgate.backend.cpu.kernels": "transpose gather lengths norms matmul convolution recurrent "
    "operations",
    "cellgate.backend.gpu": "kernels nvidia operations planning backend opencl cuda",
    "cellgate.quantizer": "progress config memo layer_names roles storage operator_support "
    "statistics rounding cells calibrate convert transform search schemes lengths report pipeline",
}


def modules(folder, root):
    return {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*.py")
    }


def imported(name, path):
    """Every dotted name that a module imports, in functions and for type checking too."""
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def uses():
    """The modules of the source that each one imports."""
    source = modules(ROOT / "src", ROOT / "src")
    return {
        name: {x if x in source else x.rpartition(".")[0] for x in imported(name, path)}
        & source.keys() - {name}
        for name, path in source.items()
    }


@pytest.mark.parametrize("package", ORDER)
def test_each_part_uses_only_those_before_it(package, uses):
    rank = {
        name: ORDER[package].split().index(name.removeprefix(f"{package}.").split(".")[0])
        for name in uses
        if name.startswith(f"{package}.")
    }
    assert not [(a, b) for a in rank for b in uses[a] if rank.get(b, -1) > rank[a]]


def test_no_modules_import_each_other_in_a_circle(uses):
    assert set(graphlib.TopologicalSorter(uses).static_order()) == set(uses)


@pytest.mark.parametrize(
    ("folder", "other"),
    [
        *itertools.permutations(["tests", "benchmarks"]),
        *itertools.product(["harness"], ["tests", "benchmarks"]),
    ],
)
def test_tests_and_benchmarks_share_only_the_harness(folder, other):
    for name, path in modules(ROOT / folder, ROOT).items():
        assert not [x for x in imported(name, path) if x.split(".")[0] == other], name


def test_a_tflite_run_imports_nothing_heavy(pytestconfig):
    script = (
        "import sys, cellgate; cellgate.Session(cellgate.load('examples/digits_int8.tflite'));"
        "print({'onnx', 'torch', 'keras', 'rich', 'typer', 'pyopencl', 'cuda'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=pytestconfig.rootpath, text=True
        )
        == "set()\n"
    )
