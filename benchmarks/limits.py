"""What one core of this machine can do, measured with loops that do nothing else."""

import ctypes
import functools

import numpy as np

from cellgate.backend.cpu import compiler, host
from cellgate.backend.cpu.product import aligned_bytes

_SUMS = 12
_VECTORS = 240_000  # multiplied in one call


@functools.cache
def _loop(isa, integer):
    """`loop(results, memory, bytes, passes)` multiplies each vector of weights in memory once a pass."""

    def define(code, name):
        dtype, lanes = np.dtype(np.int32 if integer else np.float32), isa.lanes
        size = isa.bytes // isa.operand.itemsize if integer else isa.bytes
        with code.function(
            name, {"memory": np.dtype(np.int8), "bytes": None, "passes": None}, "external"
        ) as args:
            results = code.view(code.frame, dtype)
            sums = [
                code.variable(code.load_vector(results + i * lanes, lanes)) for i in range(_SUMS)
            ]
            with code.loop(args["passes"]), code.loop(args["bytes"], step=_SUMS * size) as start:
                row = code.spread(code.load(code.view(args["memory"] + start, dtype)), lanes)
                for i, total in enumerate(sums):
                    at = args["memory"] + (start + i * size)
                    if integer:
                        total.set(code.dot(total.get(), row, code.load_weights(at, isa.operand)))
                    else:
                        total.set(
                            code.fma(
                                row, code.load_vector(code.view(at, dtype), lanes), total.get()
                            )
                        )
            for i, total in enumerate(sums):
                code.store_vector(results + i * lanes, total.get())

    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 4)
    return prototype(compiler.function_address(isa, define))


def streaming(integer, weights):
    """A function to time, and how many multiplies it does, going through that many weights."""
    isa = host.chosen()
    per_vector = isa.bytes // isa.operand.itemsize if integer else isa.lanes
    weights = -(-weights // (per_vector * _SUMS)) * per_vector * _SUMS
    memory, results = (
        aligned_bytes(weights * (1 if integer else 4)),
        aligned_bytes(_SUMS * isa.bytes),
    )
    memory[:] = 48  # as floats, small but not subnormal
    passes, loop = max(1, _VECTORS * per_vector // weights), _loop(isa, integer)
    return lambda: loop(
        results.ctypes.data, memory.ctypes.data, memory.size, passes
    ), weights * passes
