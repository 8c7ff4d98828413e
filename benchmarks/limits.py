"""What one core of this machine can do, measured with loops that do nothing else."""

import ctypes
import functools
import itertools

import numpy as np

from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.matmul.gemm import Gemm
from cellgate.backend.cpu.kernels.matmul.packing import aligned_bytes
from cellgate.backend.cpu.llvm import compiler
from cellgate.backend.cpu.llvm.processor import SIGN_MAGNITUDE
from cellgate.graph.tensor import INT8
from cellgate.lowering.matrix import Form

_VECTORS = 240_000  # multiplied in one call
_ACROSS = 4  # vectors of weights in one turn of the loop
_STREAMS, _LINE = 2, 64
_LOOP = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)


def _weights_in_a_vector(isa, integer):
    return isa.lanes * (Gemm(isa, Form(np.dtype(np.int8))).group if integer else 1)


@functools.cache
def _loop(isa, integer, rows, paired):
    """`loop(results, memory, bytes, passes)` multiplies the weights in memory by `rows` numbers.

    If `paired`, it sums four vectors of byte products in int16 before it widens them.
    """
    dtype, lanes = np.dtype(np.int32 if integer else np.float32), isa.lanes
    size = _weights_in_a_vector(isa, integer) * (1 if integer else 4)

    def define(code, name):
        signature = {"memory": np.dtype(np.int8), "bytes": None, "passes": None}
        with code.function(name, signature, "external") as args:
            count = rows if paired else rows * _ACROSS
            results = [code.view(code.frame, dtype) + i * lanes for i in range(count)]
            sums = [code.variable(code.load_vector(place, lanes)) for place in results]
            with code.loop(args["passes"]), code.loop(args["bytes"], step=_ACROSS * size) as start:
                for i, total in enumerate(sums):
                    group = args["memory"] + 8 * (i % rows)
                    at = args["memory"] + (start + i // rows * size)
                    if paired:
                        row, words = code.load_group(group), None
                        for j in range(_ACROSS):
                            part = code.byte_products(row, code.load_weights(at + j * size, INT8))
                            words = code.fenced(words + part) if j else part
                        total.set(code.add_neighbours(total.get(), words))
                    elif integer:
                        row = code.load_group(code.view(group, isa.operand))
                        total.set(code.dot(total.get(), row, code.load_weights(at, isa.operand)))
                    else:
                        row = code.spread(code.load(code.view(group, dtype)), lanes)
                        weights = code.load_vector(code.view(at, dtype), lanes)
                        total.set(code.fma(row, weights, total.get()))
            for place, total in zip(results, sums, strict=True):
                code.store_vector(place, total.get())

    return _LOOP(compiler.function_address(isa, define))


@functools.cache
def _reading_loop(isa):
    """`loop(results, memory, bytes, passes)` reads the memory in two streams, which is fastest."""

    def define(code, name):
        with code.function(
            name, {"memory": INT8, "bytes": None, "passes": None}, "external"
        ) as args:
            length = args["bytes"] // _STREAMS
            with code.loop(args["passes"]), code.loop(length, step=_LINE) as start:
                for stream, i in itertools.product(range(_STREAMS), range(0, _LINE, isa.bytes)):
                    place = args["memory"] + (stream * length + start + i)
                    code.load_vector(place, isa.bytes, volatile=True)

    return _LOOP(compiler.function_address(isa, define))


def _bound_to(loop, results, memory, *sizes):
    run = functools.partial(loop, results.ctypes.data, memory.ctypes.data, *sizes)
    run.arrays = results, memory  # which so stay alive
    return run


def streaming(integer, weights, rows, paired=False):
    """A function to time, and how many multiplies it does, on that many weights and rows."""
    isa = host.chosen()
    per_vector = _weights_in_a_vector(isa, integer)
    weights += -weights % (per_vector * _ACROSS)
    memory = aligned_bytes(weights * (1 if integer else 4))
    memory[:] = 48  # as floats, small but not subnormal
    results, loop = aligned_bytes(rows * _ACROSS * isa.bytes), _loop(isa, integer, rows, paired)
    passes = max(1, _VECTORS * per_vector // (weights * rows))

    run = _bound_to(loop, results, memory, memory.size, passes)
    return run, weights * rows * passes


def peak(integer, small_weights=False):
    """As `streaming`, from the first-level cache. `small_weights` allow sums in int16."""
    isa = host.chosen()
    if integer and small_weights and isa.operand == SIGN_MAGNITUDE:
        return streaming(integer, 16384, 6, paired=True)
    return streaming(integer, 4096, 4 if isa.bytes == 64 else 2 if integer else 3)


def reading(size):
    """A function to time, and how many bytes it reads, going round and round that many."""
    isa, memory = host.chosen(), aligned_bytes(size)
    memory[:] = 1
    passes = max(1, _VECTORS * isa.bytes // size)
    return _bound_to(_reading_loop(isa), memory, memory, size, passes), size * passes
