"""How steady a repeated call of a whole network is, at batch 1.

    python -m benchmarks.latency [--threads N] [--folder KEEP] [NAME ...]

The target is a 99th percentile within 1.3 times the median, from the second call on, on a quiet
machine. cellgate takes turns with a control that shows how quiet the machine is. The control does
the same arithmetic in every round, for as long as cellgate's call takes, and its threads meet at a
barrier after each round. It makes no system call and allocates nothing, so whatever spread it has
is the machine's.

"p99", "slowest" and "second" are the 99th percentile, the slowest call and a session's second call,
each over the median.
"""

import argparse
import ctypes
import functools
import logging
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cellgate
from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.matmul.packing import aligned_bytes
from cellgate.backend.cpu.llvm import compiler
from cellgate.backend.cpu.runtime import atomics, system, thread_pool
from cellgate.graph.tensor import FLOAT32, INT64
from cellgate.text import table

from . import networks
from .whole import export

_TURNS, _TURN_SECONDS, _TURN_CALLS = 4, 0.1, 50  # a turn has at least this many of both
_PAUSE = 0.003  # seconds before each turn, in which the other side's threads stop spinning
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


def measure(run, threads, pool):
    """The seconds of each of cellgate's calls from the second on, and of the control's rounds."""
    ours, control = list(turn(run, _TURN_CALLS)), []
    median, vectors = np.median(ours), 10**5
    calls = max(_TURN_CALLS, int(_TURN_SECONDS / median))
    for _ in range(2):
        time.sleep(_PAUSE)
        vectors = int(vectors * median / np.median(control_turn(pool, threads, vectors, 9)))
    for _ in range(_TURNS):
        time.sleep(_PAUSE)
        control += list(control_turn(pool, threads, vectors, calls))
        time.sleep(_PAUSE)
        ours += list(turn(run, calls))
    return ours, control


def spread(times):
    return np.percentile(times, 99) / np.median(times)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="of the networks to time")
    parser.add_argument("--threads", type=int, default=thread_pool.automatic_threads())
    parser.add_argument("--folder", type=Path, help="keeps the ONNX files for the next run")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(options.threads) as pool:
        for kind in networks.named(options.names):
            module = networks.build(kind)
            x = networks.example(module).numpy()
            paths = export(module, Path(options.folder or temporary, kind.__name__))
            for mode, path in zip(("float", "int8"), paths, strict=True):
                session = cellgate.Session(cellgate.load(path), threads=options.threads)
                ours, control = measure(functools.partial(session.run, x), options.threads, pool)
                median = np.median(ours)
                ratios = spread(ours), spread(control), max(ours) / median, ours[0] / median
                rows.append((kind.__name__, mode, *(f"{n:.2f}" for n in (median * 1e3, *ratios))))
    print(table(("network", "type", "ms", "p99", "control's", "slowest", "second"), rows))


if __name__ == "__main__":
    main()
