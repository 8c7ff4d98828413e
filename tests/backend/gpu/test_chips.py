"""The tuned kernels compile with NVRTC for each NVIDIA chip, and fit it. This needs no GPU."""

import functools
import io
import re

import pytest

from cellgate.backend.gpu.kernels.dialects import CUDA
from cellgate.backend.gpu.kernels.limits import nvidia_limits
from cellgate.backend.gpu.kernels.source import render
from cellgate.backend.gpu.operations import Operations
from cellgate.backend.gpu.planning import lay_out
from cellgate.backend.kernels.fusion import fuse
from cellgate.graph import binding

from . import layer_cases
from .checks import case

# Multiprocessors, a block's most shared memory in KB, and the largest cluster.
CHIPS = {
    (8, 0): (108, 163, 1),
    (8, 6): (82, 99, 1),
    (8, 9): (128, 99, 1),
    (9, 0): (132, 227, 16),
    (12, 0): (170, 99, 8),
}
MOST_SPILLED = 256  # bytes of each thread's registers


@functools.cache
def cases():
    return [
        case("float", 32, 256, 200, 40),
        case("int8", 40, 512, 9, 3),
        layer_cases.built("padded convolution", 300),
    ]


def launches(model, inputs, limits):
    graph, operations = fuse(model.graph), Operations(limits, float16=False)
    prepared = {node.name: operations.prepare(node) for node in graph.nodes}
    bound = binding.bind(graph, binding.lengths(graph.inputs, [x.shape for x in inputs]))
    return [step.call for step in lay_out(bound, prepared, operations, portable=False).steps]


def cuda_limits(capability):
    multiprocessors, kilobytes, cluster = CHIPS[capability]
    clusters = tuple(multiprocessors // 16 * (16 // n) for n in range(2, cluster + 1))
    return nvidia_limits(capability, multiprocessors, kilobytes << 10, clusters)


@pytest.mark.parametrize("capability", CHIPS, ids="sm_{0[0]}{0[1]}".format)
def test_kernels_compile_and_fit(nvidia_packages, capability):
    from cellgate.backend.gpu.cuda import compiler

    (multiprocessors, kilobytes, cluster), limits = CHIPS[capability], cuda_limits(capability)
    for call in (call for each in cases() for call in launches(*each, limits)):
        source, log = render(call.kernel, CUDA), io.StringIO()
        compiler.compile_cubin(source.text, capability, log)
        assert source.shared_bytes <= kilobytes << 10
        assert (
            int(re.search(r"Used (\d+) registers", log.getvalue())[1]) * source.threads <= 1 << 16
        )
        assert (
            max(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue()))) <= MOST_SPILLED
        )
        assert source.traits.cluster <= cluster
        assert call.items <= multiprocessors or not source.traits.cooperative


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (12, 0)])
def test_opencl_stays_within_static_shared_memory(capability):
    limits = nvidia_limits(capability, CHIPS[capability][0])
    for call in (call for each in cases() for call in launches(*each, limits)):
        assert render(call.kernel, CUDA).shared_bytes <= 48 << 10


def test_an_older_chip_has_no_tuned_kernels():
    assert not nvidia_limits((7, 5), 40, 64 << 10).tuned_shared_bytes
