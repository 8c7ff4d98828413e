"""The quicker forms of primitives equal their definitions."""

from dataclasses import dataclass

import numpy as np
import pytest

from cellgate.arithmetic.primitives import Multiplier
from cellgate.backend.gpu.kernels import tables
from cellgate.backend.gpu.kernels.source import THREADS, GpuKernel
from cellgate.backend.gpu.nvidia import ptx
from cellgate.graph.tensor import INT16, INT32
from cellgate.reference.lanes import LANES as NUMPY
from cellgate.reference.lanes import activation_table


def launch(device, kernel, x, y):
    import pyopencl as cl

    queue = device.home
    source, program = queue.context.program(kernel)
    buffers = [queue.buffer_of(x), queue.allocate(y.nbytes)]
    handle = cl.Kernel(program, source.function)
    pairs = [value for buffer in buffers for value in (buffer, np.int64(0))]
    handle.set_args(None, queue.context.constant(tables.activations()), *pairs)
    cl.enqueue_nd_range_kernel(queue.handle, handle, (len(x),), (THREADS,))
    queue.download(y, buffers[1])
    queue.finish(reports=False)
    return y


@dataclass(frozen=True)
class Rescale(GpuKernel):
    def signature(self):
        return {"x": INT32, "y": INT32}

    def write(self, code, args, item):
        i = item * THREADS + code.thread
        x, *by = (code.read(args["x"], 4 * i + part) for part in range(4))
        code.write(args["y"], i, code.rescale(x, Multiplier(*by)))


@dataclass(frozen=True)
class Activations(GpuKernel):
    functions: tuple  # the first one's table goes to local memory

    def new_code(self, max_threads):
        return ptx.NvidiaCode(THREADS, spare=96 << 10)

    def prelude(self):
        return ptx.PRELUDE

    def signature(self):
        return {"x": INT16, "y": INT16}

    def write(self, code, args, item):
        code.line("commit_copies(); await_copies(0);")
        code.barrier()
        i = item * THREADS + code.thread
        a = code.read(args["x"], i)
        for number, bits in enumerate(self.functions):
            y = code.sigmoid16(a) if bits is None else code.tanh16(a, bits)
            code.write(args["y"], i * len(self.functions) + number, y)


def test_rescale_rounds_twice_in_one_sum(device):
    rng, count = np.random.default_rng(0), 1 << 18
    x = rng.integers(-(2**31), 2**31, count) >> rng.integers(0, 32, count)
    x[:64] = [-(2**31), 2**31 - 1] * 32
    mantissa = rng.integers(2**30, 2**31, count)
    mantissa = np.choose(rng.integers(0, 8, count), [0, 2**31 - 1, 2**30, 2**30, *[mantissa] * 4])
    exponent = rng.integers(-31, 8, count)
    rows = np.stack([x, mantissa, exponent.clip(0), (-exponent).clip(0)], 1).astype(INT32)
    expected = NUMPY.rescale(rows[:, 0], Multiplier(*rows.T[1:]))
    np.testing.assert_array_equal(launch(device, Rescale(), rows, np.empty(count, INT32)), expected)


@pytest.mark.parametrize("functions", [(None, *range(7)), (0,), (1,)])
def test_tables_in_local_memory_give_every_value(tuned, functions):
    a = np.arange(1 << 16, dtype=np.uint16).view(INT16)
    expected = np.stack([activation_table(bits) for bits in functions], 1)
    found = launch(tuned.device, Activations(functions), a, np.empty_like(expected))
    np.testing.assert_array_equal(found, expected)
