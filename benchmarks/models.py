"""Times real models beside LiteRT and ONNX Runtime, on one thread.

    python -m benchmarks.models FOLDER [NAME ...]

FOLDER holds the models and their `cases/`. Every runtime gets NumPy arrays and returns new ones.
Models with a state are timed as a streaming step, which carries it on. The target is a geometric
mean of 3 times the rival, with no model under 1.2.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import cellgate

from .timing import geometric_mean, race


def litert(path):
    """A function from a list of inputs to a list of outputs. Fused LSTMs keep their state."""
    lite = Interpreter(str(path), num_threads=1)
    lite.allocate_tensors()
    inputs = [tensor["index"] for tensor in lite.get_input_details()]
    outputs = [tensor["index"] for tensor in lite.get_output_details()]

    def run(arrays):
        for index, array in zip(inputs, arrays):  # noqa: B905
            lite.set_tensor(index, array)
        lite.invoke()
        return [lite.get_tensor(index) for index in outputs]

    return run


def ort(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [tensor.name for tensor in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays)))  # noqa: B905


def inputs_of(path, model):
    """Recorded inputs where there are some, and otherwise noise."""
    rng, recorded = np.random.default_rng(0), path.parent / "cases" / f"{path.stem}.npz"
    case = np.load(recorded) if recorded.exists() else {}
    if path.stem == "silero_vad":
        chunk = rng.normal(0, 0.1, (1, 576)).astype(np.float32)
        return [chunk, np.zeros((2, 1, 128), np.float32), np.array(16000)]
    if "x0" in case:
        return [case["x0"]]
    shapes = [[n or 1 for n in x.shape] for x in model.inputs]
    if "x" in case:
        return [case["x"][0].reshape(shapes[0])]
    return [rng.random(shape, np.float32) for shape in shapes]


def contenders(path):
    """What is timed, and a function for cellgate and for the rival."""
    model = cellgate.load(path)
    session, arrays = cellgate.Session(model, threads=1, raw=True), inputs_of(path, model)
    rival = (litert if path.suffix == ".tflite" else ort)(path)
    if len(model.outputs) == 2:  # the second input and output are the state
        stream = session.stream(carry={model.outputs[1].name: model.inputs[1].name})
        given = (arrays[0], *arrays[2:])

        def rival_step():
            arrays[1] = rival(arrays)[1]

        return "step", lambda: stream.run(given), rival_step
    given = tuple(arrays)
    kind, run = ("step", session.stream().run) if "dtln" in path.stem else ("run", session.run)
    return kind, lambda: run(given), lambda: rival(arrays)


def main(folder, *names):
    paths = [
        path
        for path in sorted(Path(folder).iterdir())
        if path.suffix in (".tflite", ".onnx") and (not names or any(n in path.name for n in names))
    ]
    kinds, ours, rivals = {}, {}, {}
    for path in paths:
        kinds[path], *functions = contenders(path)
        ours[path], rivals[path] = race(dict(enumerate(functions))).values()
    print(f"{'model':32} {'timed':5} {'cellgate µs':>12} {'rival µs':>9} {'rival':13} ratio")
    ratios = []
    for path in paths:
        # Of a model that comes in both formats, the rival is the faster runtime.
        best = min((other for other in paths if other.stem == path.stem), key=rivals.get)
        rival = "LiteRT" if best.suffix == ".tflite" else "ONNX Runtime"
        ratios.append(rivals[best] / ours[path])
        times = f"{ours[path] * 1e6:12.1f} {rivals[best] * 1e6:9.1f}"
        print(f"{path.name:32} {kinds[path]:5} {times} {rival:13} {ratios[-1]:5.2f}")
    print(f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
