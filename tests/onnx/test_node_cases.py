"""The `onnx` package's own test cases, for every operator that we claim."""

import ast
import functools
import os
import re
import warnings

import numpy as np
import onnx
from numpy.testing import assert_allclose, assert_array_equal
from onnx.backend.test.case.node import collect_testcases

import cellgate
from cellgate.formats.onnx import OPERATORS
from cellgate.formats.onnx.scope import all_nodes, full_name
from cellgate.formats.onnx.tensors import DTYPES

BACKEND = os.environ.get("ONNX_CASES_BACKEND", "reference")


def operators(case):
    return {full_name(node.domain, node.op_type) for node in all_nodes(case.model.graph.node)}


def has_our_types(case):
    graph = case.model.graph
    return all(v.type.tensor_type.elem_type in DTYPES for v in (*graph.input, *graph.output))


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [case for case in found if operators(case) <= set(OPERATORS) and has_our_types(case)]


def array(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    value = np.asarray(value)
    return value if value.dtype.kind in "iub" else value.astype(np.float32)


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
        inputs = {x.name: array(v) for x, v in zip(case.model.graph.input, given, strict=True)}
        results = zip(run(case.model, inputs), expected, case.model.graph.output, strict=True)
        for ours, wanted, declared in results:
            wanted = array(wanted)
            if wanted.dtype.kind != "f":
                assert_array_equal(ours, wanted, strict=True)
            else:
                coarse = declared.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
                rtol = 2**-6 if coarse else case.rtol  # as in the package's own runner
                assert_allclose(ours, wanted, rtol, case.atol, strict=True)
