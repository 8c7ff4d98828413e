"""How steady a repeated call is: `python -m benchmarks.latency [THREADS]`.

The target is a 99th percentile within 1.3 times the median, from the second call on, on a quiet
machine. Three contenders take turns on the same number of threads: cellgate, ONNX Runtime, and a
control that shows how quiet the machine is. The control does the same arithmetic in every round,
for as long as cellgate's call takes, and its threads meet at a barrier after each round. It makes
no system call and allocates nothing, so whatever spread it has is the machine's.

"p99" is the 99th percentile over the median, and "second" is the second call over the median.
Shapes are (inputs, cells, steps, batch).
"""

import ctypes
import functools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cellgate
from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.matmul.packing import aligned_bytes
from cellgate.backend.cpu.llvm import compiler
from cellgate.backend.cpu.runtime import atomics, system, thread_pool
from cellgate.graph.tensor import FLOAT32, INT64
from cellgate.text import table
from harness.lstm_models import to_model
from harness.random_layers import random_input, random_layer

from . import rivals

SHAPES = [(128, 256, 40, 1), (256, 256, 150, 1), (512, 512, 100, 1), (256, 256, 50, 16)]
KINDS = {"float32": "float", "dynamic int8": "hybrid"}
_TURNS, _TURN_SECONDS, _TURN_CALLS = 4, 0.06, 60  # a turn has at least this many of both
# Seconds before each turn. ONNX Runtime's threads spin for about half of that, and every contender
# then starts on cores that were idle for equally long, which a virtual machine is slow to wake.
_PAUSE = 0.1
_WORDS = 1 << 15  # that each thread of the control reads again and again
_SUMS = 8


def _define_control(code, name):
    """Each of the `rounds` multiplies `vectors` of memory, waits for all, and reads the clock."""
    buffers = {"memory": FLOAT32, "arrivals": INT64, "clock": INT64}
    with code.function(
        name, buffers | dict.fromkeys(("threads", "rounds", "vectors")), "external"
    ) as args:
        memory, lanes = args["memory"], code.width
        sums = [code.variable(code.load_vector(memory, lanes)) for _ in range(_SUMS)]
        with code.loop(args["rounds"]) as done:
            with code.loop(args["vectors"], step=_SUMS) as first:
                for i, total in enumerate(sums):
                    x = code.load_vector(memory + first * lanes % _WORDS + i * lanes, lanes)
                    total.set(code.fma(x, x, total.get()))
            atomics.fetch_add(code, args["arrivals"], code.index(1))
            everyone = (done + 1) * args["threads"]
            with code.repeat(lambda: atomics.read(code, args["arrivals"]) < everyone):
                system.pause(code)
            code.store(args["clock"], done, system.microseconds(code))
        code.store_vector(memory, sum(total.get() for total in sums))


def control_turn(pool, threads, vectors, rounds):
    """The seconds of each round."""
    address = compiler.function_address(host.chosen(), _define_control)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 7)(address)
    arrivals = np.zeros(1, np.int64)

    def work(_):
        memory, clock = aligned_bytes(4 * _WORDS), np.ones(rounds + 1, np.int64)
        memory[:] = 0  # so that its pages exist
        buffers = (array.ctypes.data for array in (memory, arrivals, clock))
        function(0, *buffers, threads, len(clock), vectors)
        return np.diff(clock) * 1e-6

    seconds, *_ = pool.map(work, range(threads))
    return seconds


def turn(run, calls):
    """The seconds of each call but the first, which wakes the threads and refills the caches."""
    clock = []
    for _ in range(calls + 1):
        run()
        clock.append(time.perf_counter())
    return np.diff(clock)


def measure(kind, shape, threads, pool):
    layer = random_layer(kind, *shape[:2])
    x = random_input(layer, *shape[2:])
    twin = random_layer("float", *shape[:2])
    rival = rivals.onnx_runtime(twin, x, threads, dynamic=kind == "hybrid")
    ours = functools.partial(cellgate.Session(to_model(layer), threads=threads).run, x)
    time.sleep(_PAUSE)
    first = turn(ours, _TURN_CALLS)
    median = np.median(first)
    calls = max(_TURN_CALLS, int(_TURN_SECONDS / median))
    time.sleep(_PAUSE)
    vectors = 10**5
    for _ in range(2):
        vectors = int(vectors * median / np.median(control_turn(pool, threads, vectors, calls)))
    turns = {
        "cellgate": functools.partial(turn, ours, calls),
        "control": functools.partial(control_turn, pool, threads, vectors, calls),
        "rival": functools.partial(turn, rival, _TURN_CALLS),
    }
    times = {name: list(first) * (name == "cellgate") for name in turns}
    for _ in range(_TURNS):
        for name, each in turns.items():
            time.sleep(_PAUSE)
            times[name] += list(each())
    return first[0], {name: np.percentile(each, [50, 99]) for name, each in times.items()}


def main(threads=None):
    threads, rows = threads or thread_pool.automatic_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for name, kind in KINDS.items():
            for shape in SHAPES:
                second, found = measure(kind, shape, threads, pool)
                spreads = (f"{p99 / median:.2f}" for median, p99 in found.values())
                (ours, _), _, (theirs, _) = found.values()
                times = (f"{seconds * 1e3:.2f}" for seconds in (ours, theirs))
                rows.append((name, shape, *spreads, f"{second / ours:.2f}", *times))
    heads = ("p99", "control's", "rival's", "second", "ms", "rival's")
    print(table(("type", "shape", *heads), rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
