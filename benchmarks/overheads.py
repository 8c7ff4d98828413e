"""Times what is not arithmetic: a call, a new length, a long sequence, start-up and the command.

python -m benchmarks.overheads
"""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import cellgate
from cellgate.text import table
from tests.support.litert_models import to_tflite
from tests.support.random_layers import random_input, random_layer

from .timing import race

MODEL, INPUT = "examples/digits_int8.tflite", "examples/digits.npy"
FIRST_RESULT = f"""
import time
start = time.perf_counter()
import cellgate, numpy
cellgate.Session(cellgate.load({MODEL!r})).run(numpy.load({INPUT!r}))
print(time.perf_counter() - start)
"""


def session_and_input(inputs, cells, steps):
    layer = random_layer("int8", inputs, cells)
    return cellgate.Session(cellgate.load(to_tflite(layer)), raw=True, threads=1), random_input(
        layer, steps
    )


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def calls():
    session, x = session_and_input(1, 1, 1)
    stream = session.stream()
    stream.run(x)
    times = race({"session.run": partial(session.run, x), "stream.run": partial(stream.run, x)})
    for name, spent in times.items():
        yield f"{name} on a one-cell layer", f"{spent * 1e6:.2f} µs", "2 µs"


def lengths():
    session, x = session_and_input(40, 64, 20_000)

    def sweep():
        for length in range(1, 201):
            session.run(x[:length])

    session.run(x[:201])
    first, again = seconds(sweep) / 200, seconds(sweep) / 200
    yield "lengths 1 to 200 in turn, 64 cells: a call, first time", f"{first * 1e6:.0f} µs", ""
    yield "the same, second time", f"{again * 1e6:.0f} µs", ""
    tracemalloc.start()
    (y,) = session.run(x)
    extra = tracemalloc.get_traced_memory()[1] - y.nbytes
    tracemalloc.stop()
    yield "memory that 20,000 steps add, besides the output", f"{extra / 1024:.0f} KiB", "none"
    times = race({n: partial(session.run, x[:n]) for n in (2000, 20_000)})
    yield "20,000 steps against 2,000", f"{times[20_000] / times[2000]:.1f} times", "10"


def start_up():
    with tempfile.TemporaryDirectory() as folder:
        run = partial(
            subprocess.check_output,
            env=os.environ | {"CELLGATE_CACHE": folder, "PYTHONDONTWRITEBYTECODE": ""},
        )
        cold, *warm = (float(run([sys.executable, "-c", FIRST_RESULT])) for _ in range(6))
        command = [Path(sys.executable).with_name("cellgate"), "run", MODEL, INPUT]
        whole = min(seconds(partial(run, command)) for _ in range(5))
    yield "import, load and first result, cold cache", f"{cold:.2f} s", "1.5 s"
    yield "the same, warm cache", f"{min(warm):.2f} s", "0.3 s"
    yield "`cellgate run`, the whole process", f"{whole:.2f} s", ""


def main():
    print(table(("", "measured", "target"), (*calls(), *lengths(), *start_up())), end="\n\n")


if __name__ == "__main__":
    main()
