"""Times whole recordings and many callers, on one thread.

    python -m benchmarks.streams FOLDER [NAME ...]

FOLDER holds streaming models; a NAME selects the files that contain it. Each output after the first
is taken to be state, and to feed the next input of its shape.

`run_many` is timed beside our own loop of `run`. The target is a geometric mean of 1.5, and no
model under 1. "few" is the least of the same ratio for 1, 2 and 5 chunks, and "large chunks" is
that ratio for an LSTM whose chunks have 100 rows or more.

`run_streams` is timed on a changing 200 of 400 callers, beside the file's own runtime called for
each caller (target 8) and, where the file's batch is free, beside ONNX Runtime on a batch that is
gathered by hand (target 2).

"peak" is the part of the time of `run_streams` that the file's products would take at this core's
measured peak; it can exceed the whole where an FFT takes the place of a product. Where it is over a
third, "bound" is the gain over the runtime at that peak. "memory" is that of each of up to 10,000
streams, over that of its state.
"""

import itertools
import math
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime

import cellgate
from cellgate.graph import binding
from cellgate.graph.layers import Recurrent, Weighted
from cellgate.streaming import batch_axis
from harness.lstm_models import to_model
from harness.random_layers import random_layer

from . import limits
from .models import litert, ort
from .timing import geometric_mean, race

STREAMING = ("dtln", "gtcrn", "silero", "stream")
CHUNKS, CALLERS, ACTIVE = 500, 400, 200
FIXED = {"sr": np.array(16000)}
RANDOM = np.random.default_rng(0)


def sized(shape, batch=1):
    return [n or batch for n in shape]


def carried(model):
    """For each output that is state, the input that it feeds."""
    free, found = list(model.inputs[1:]), {}
    for y in model.outputs[1:]:
        found[y.name] = next(x for x in free if sized(x.shape) == sized(y.shape))
        free.remove(found[y.name])
    return found


def random_chunks(path, x):
    shape = (CHUNKS, 1, 576) if "silero" in path.name else (CHUNKS, *sized(x.shape))
    values = RANDOM.random(shape) if x.dtype.kind == "f" else RANDOM.integers(0, 100, shape)
    return values.astype(x.dtype)


def recording(one, many, chunks):
    return {
        "run": lambda: [one.run(chunk) for chunk in zip(*chunks)],  # noqa: B905
        "run_many": lambda: many.run_many(chunks),
    }


class Case:
    def __init__(self, path):
        self.path, self.names = path, [x.name for x in cellgate.load(path).inputs]
        self.fixed = {name: FIXED[name] for name in self.names if name in FIXED}
        self.model = cellgate.load(path, fixed=self.fixed)
        self.session = cellgate.Session(self.model, threads=1, raw=True)
        self.carry = {name: x.name for name, x in carried(self.model).items()}
        self.state = list(carried(self.model).values())
        signals = [x for x in self.model.inputs if x.name not in self.carry.values()]
        self.chunks = tuple(random_chunks(path, x) for x in signals)
        batch_first = not any(batch_axis(self.model.graph, x) for x in self.model.graph.inputs[:1])
        self.rows = tuple(x[:ACTIVE, 0] if batch_first else x[:ACTIVE] for x in self.chunks)
        ours = [*(x.name for x in (*signals, *self.state)), *self.fixed]
        self.order = ours != self.names and [ours.index(name) for name in self.names]
        self.groups = itertools.cycle(
            [RANDOM.permutation(CALLERS)[:ACTIVE].tolist() for _ in range(7)]
        )

    def stream(self):
        return self.session.stream(self.carry)

    def zeros(self, batch=1):
        return [np.zeros(sized(x.shape, batch), x.dtype) for x in self.state]

    def check_bits(self, count=20):
        """Both calls give what `run` does."""
        chunks, one = tuple(x[:count] for x in self.chunks), self.stream()
        wanted = zip(*map(one.run, zip(*chunks, strict=True)), strict=True)
        for found, rows in zip(self.stream().run_many(chunks), wanted, strict=True):
            np.testing.assert_array_equal(found, rows)
        alone, together = ([self.stream() for _ in range(count)] for _ in range(2))
        for turn in (chunks, tuple(x[::-1] for x in chunks)):
            wanted = [stream.run(tuple(x[i] for x in turn))[0] for i, stream in enumerate(alone)]
            np.testing.assert_array_equal(self.session.run_streams(together, turn)[0], wanted)

    def products(self):
        """The multiplies of one chunk in the file's dense, convolution and recurrent layers, by
        whether their weights are integers."""
        graph, found = self.model.graph, {False: 0, True: 0}
        values = dict(zip(self.names, self.in_order(self.chunks_of(0), self.zeros()), strict=True))
        for node in binding.bind_to_arrays(graph, [values[x.name] for x in graph.inputs]).nodes:
            if isinstance(node.layer, Weighted | Recurrent):
                rows = math.prod(node.outputs[0].sizes[:-1])
                for matrix in (w for _, w in node.layer.parameters() if w.rank > 1):
                    found[matrix.dtype.kind != "f"] += rows * math.prod(matrix.sizes)
        return found

    def chunks_of(self, index):
        return tuple(x[index] for x in self.chunks)

    def recording(self, count=CHUNKS):
        return recording(self.stream(), self.stream(), self.chunks_of(slice(count)))

    def callers(self):
        streams = [self.stream() for _ in range(CALLERS)]
        found = {
            "run_streams": lambda: self.session.run_streams(
                [streams[i] for i in next(self.groups)], self.rows
            ),
            "each": self.rival_for_each(),
        }
        if self.path.suffix == ".onnx" and (batch := self.batch_axes()):
            found["batch"] = self.rival_on_a_batch(batch)
        return found

    def rival_for_each(self):
        """A file that keeps its state inside needs an interpreter for each caller."""
        load = litert if self.path.suffix == ".tflite" else ort
        inside = load is litert and not self.state
        rivals = (
            [load(self.path) for _ in range(CALLERS)] if inside else [load(self.path)] * CALLERS
        )
        states = [self.zeros() for _ in range(CALLERS)]

        chunks = list(map(self.chunks_of, range(ACTIVE)))

        def run():
            for i, chunk in zip(next(self.groups), chunks, strict=True):
                _, *states[i] = rivals[i](self.in_order(chunk, states[i]))

        return run

    def in_order(self, signals, state):
        """The inputs as the file takes them."""
        values = [*signals, *state, *self.fixed.values()]
        return [values[i] for i in self.order] if self.order else values

    def batch_axes(self):
        """Of each state, if the file itself leaves them free, coming in and going out."""
        file = onnxruntime.InferenceSession(self.path)
        declared = [file.get_inputs()[self.names.index(x.name)] for x in self.state]
        if any(all(isinstance(n, int) for n in y.shape) for y in file.get_outputs()):
            return None
        free = [[a for a, n in enumerate(x.shape) if not isinstance(n, int)] for x in declared]
        return [axes[0] for axes in free] if all(free) else None

    def rival_on_a_batch(self, axes):
        rival, states = ort(self.path), self.zeros(CALLERS)

        def run():
            group = np.array(next(self.groups))
            given = [state.take(group, axis) for state, axis in zip(states, axes, strict=True)]
            _, *ends = rival(self.in_order(self.rows, given))
            for state, end, axis in zip(states, ends, axes, strict=True):
                state[(slice(None),) * axis + (group,)] = end

        return run

    def memory(self, count=10_000):
        """Of a stream that has run, over the bytes of its state."""
        probe = self.stream()
        probe.run(self.chunks_of(0))
        state = sum(x.nbytes for x in probe.state.values())
        count = min(count, (1 << 26) // state // ACTIVE * ACTIVE)
        tracemalloc.start()
        streams = [self.stream() for _ in range(count)]
        for start in range(0, count, ACTIVE):
            self.session.run_streams(streams[start : start + ACTIVE], self.rows)
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return used / count / state


def gain_of_run_many(case, count=CHUNKS):
    times = race(case.recording(count), 7)
    return times["run"] / count, times["run"] / times["run_many"]


def gains_on_large_chunks():
    """Of `run_many` on an LSTM, where a chunk is 100 steps, or 10 steps of a batch of 32."""
    for kind, shape in itertools.product(("float", "hybrid", "int8"), ((100, 1), (10, 32))):
        stream = cellgate.Session(to_model(random_layer(kind, 64, 128)), threads=1).stream()
        chunks = RANDOM.random((40, *shape, 64), np.float32)
        times = race(recording(stream, stream, (chunks,)), 7)
        yield times["run"] / times["run_many"]


def main(folder, *names):
    paths = [
        path
        for path in sorted(Path(folder).iterdir())
        if path.suffix in (".tflite", ".onnx") and any(n in path.name for n in names or STREAMING)
    ]
    peaks = {}  # multiplies a second
    for integer in (False, True):
        run, multiplies = limits.peak(integer, small_weights=True)
        peaks[integer] = multiplies / race({"peak": run})["peak"]
    print(f"peak multiplies a ns: {peaks[False] / 1e9:.0f} float, {peaks[True] / 1e9:.0f} int8")
    print(f"{'':24} run µs  many   few | streams µs  each  batch  peak bound | memory")
    ratios = {"run_many": [], "few": [], "each": [], "batch": []}
    for path in paths:
        case = Case(path)
        case.check_bits()
        together = race(case.callers(), 11)
        row = together["run_streams"] / ACTIVE
        found = {name: together[name] / (row * ACTIVE) for name in ratios if name in together}
        alone, found["run_many"] = gain_of_run_many(case)
        found["few"] = min(gain_of_run_many(case, count)[1] for count in (1, 2, 5))
        for name, ratio in found.items():
            ratios[name].append(ratio)
        share = sum(count / peaks[integer] for integer, count in case.products().items()) / row
        bound = f"{found['each'] / share:5.1f}" if 1 / 3 < share < 1 else ""
        batch = f"{found['batch']:6.1f}" if "batch" in found else ""
        print(
            f"{path.name:24} {alone * 1e6:6.1f} {found['run_many']:5.2f} {found['few']:5.2f} | "
            f"{row * 1e6:10.1f} {found['each']:5.1f} {batch:6} {share:5.0%} {bound:5} | "
            f"{case.memory():6.2f}"
        )
    ratios["large chunks"] = list(gains_on_large_chunks())
    for name, found in ratios.items():
        if found:
            print(f"{name}: geometric mean {geometric_mean(found):.2f}, least {min(found):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
