"""The `onnx` package's own test cases, for every operator that we claim.

ONNX_CASES_BACKEND names the backend.
"""

import ast
import functools
import os
import re
import warnings

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases

import cellgate
from cellgate.formats.onnx import OPERATORS
from cellgate.formats.onnx.builder import full_name
from cellgate.formats.onnx.tensors import DTYPES

BACKEND = os.environ.get("ONNX_CASES_BACKEND", "reference")

# The cases that cannot pass, by a pattern for their names, and why.
EXCEPTIONS = {
    "training_dropout(?!_zero_ratio)": "expects NumPy's random numbers",
    "scan_sum": "is of opset 8, where Scan had a batch axis",
    "logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?$": "cancels as spelled out",
    "attention_4d_gqa_with_past_and_present_fp16": "expects float16's rounding at each step",
    "dft_inverse": "wants zeros to 1e-7 beside values of 90",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what lies beyond the padding, unlike the other cases and ONNX Runtime"
    ),
}


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def operators(case):
    return {full_name(node.domain, node.op_type) for node in all_nodes(case.model.graph.node)}


def has_our_types(case):
    graph = case.model.graph
    return all(v.type.tensor_type.elem_type in DTYPES for v in (*graph.input, *graph.output))


@functools.cache
def cases():
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        found = [
            c
            for c in (*node_cases.collect_testcases(), *model_cases.collect_testcases())
            if c.model
        ]
    return [case for case in found if operators(case) <= set(OPERATORS) and has_our_types(case)]


def is_exception(case):
    return any(re.match(f"test_{pattern}", case.name) for pattern in EXCEPTIONS)


def array(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    value = np.asarray(value)
    return value if value.dtype.kind in "iub" or value.dtype == float else value.astype(np.float32)


def run(model, inputs):
    """Fixes the inputs that an error asks for: weights, and what steers shapes."""
    fixed = {}
    while True:
        try:
            loaded = cellgate.load(model.SerializeToString(), fixed=fixed)
        except cellgate.UnsupportedError as error:
            if not (asked := re.search(r"data of (\[.*\]);", str(error))):
                raise
            fixed |= {name: inputs[name] for name in ast.literal_eval(asked[1])}
        else:
            session = cellgate.Session(loaded, backend=BACKEND)
            return session.run({x.name: inputs[x.name] for x in loaded.inputs})


def check(case):
    for given, expected in case.data_sets:
        graph = case.model.graph
        names = [x.name for x in graph.input if all(x.name != t.name for t in graph.initializer)]
        inputs = dict(zip(names, map(array, given), strict=True))
        results = zip(run(case.model, inputs), expected, graph.output, strict=True)
        for ours, wanted, declared in results:
            wanted = array(wanted)
            if wanted.dtype.kind != "f":
                assert_array_equal(ours, wanted, strict=True)
            else:
                coarse = declared.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
                rtol = 2**-6 if coarse else case.rtol  # as in the package's own runner
                assert ours.dtype in (np.float32, wanted.dtype)  # float64 only where it is needed
                assert_allclose(ours, wanted.astype(ours.dtype), rtol, case.atol, strict=True)


def test_every_case_of_our_operators_and_types_passes():
    failures = {}
    for case in cases():
        if not is_exception(case):
            try:
                check(case)
            except (AssertionError, cellgate.Error) as error:
                failures[case.name] = error
    assert failures == {}


def test_every_standard_operator_has_a_case():
    covered = set().union(*(operators(case) for case in cases() if not is_exception(case)))
    assert {name for name in OPERATORS if "." not in name} - covered == set()
