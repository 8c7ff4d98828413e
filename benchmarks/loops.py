"""Times loops that are no standard LSTM or GRU, on one thread: `python -m benchmarks.loops`.

A layer-norm LSTM and an sLSTM, written as Python loops, run beside our plain LSTM of the same
size, TorchScript, and ONNX Runtime's `Loop`. A greedy decoder runs beside that `Loop`. Every result
is checked against PyTorch's.
"""

import argparse
import io
import warnings

import numpy as np
import onnxruntime
import torch
from torch import nn

import cellgate
from cellgate.text import table
from harness.looping_modules import GreedyDecoder, LayerNormLstm, MinGru, SLstm

from .timing import race

SHAPES = [(40, 64, 100, 1), (128, 128, 100, 1), (256, 256, 50, 1), (64, 64, 50, 16)]
SHAPES += [(64, 320, 60, 1), (512, 512, 40, 1), (256, 256, 30, 8)]  # bound by their products
DECODERS = [(32, 64, 20), (100, 128, 20)]  # tokens, cells, and the most steps
MOST_OF_LSTM, LEAST_RATIO = 1.5, 3.0  # the targets


def exported(module, example, free_axes):
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": free_axes}}
    torch.onnx.export(torch.jit.script(module), (example,), file, dynamo=False, **options)
    return file.getvalue()


def onnx_runtime(data):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})


def ours(model):
    return cellgate.Session(model, threads=1).run


def timed(runs, x, wanted):
    """Median seconds by name. All but the plain LSTM must give what is wanted."""
    for name, run in runs.items():
        results = [run(x)[0] for _ in range(3)]  # TorchScript optimizes after two calls
        if name != "LSTM":
            np.testing.assert_allclose(results[-1], wanted, atol=1e-3, err_msg=name)
    return race({name: lambda run=run: run(x) for name, run in runs.items()})


def cell_row(kind, inputs, cells, steps, batch):
    module, x = kind(inputs, cells).eval(), torch.randn(batch, steps, inputs)
    script, data = torch.jit.script(module), exported(module, x, {1: "steps"})
    runs = {
        "module": ours(cellgate.from_torch(module, (x[:, :4],), free="steps")),
        "ONNX file": ours(cellgate.load(data)),
        "LSTM": ours(cellgate.from_torch(nn.LSTM(inputs, cells, batch_first=True), (x,))),
        "TorchScript": lambda x: [script(torch.from_numpy(x))],
        "ONNX Runtime": onnx_runtime(data),
    }
    times = timed(runs, x.numpy(), module(x))
    own = max(times["module"], times["ONNX file"])
    return report(kind, (inputs, cells, steps, batch), own, times)


def decoder_row(tokens, cells, most):
    module = GreedyDecoder(tokens, cells, most).eval()
    h = max(torch.randn(16, 1, 1, cells), key=lambda h: module(h).numel())
    data = exported(module, h, {})
    runs = {"ONNX file": ours(cellgate.load(data)), "ONNX Runtime": onnx_runtime(data)}
    times = timed(runs, h.numpy(), wanted := module(h))
    return report(GreedyDecoder, (tokens, cells, wanted.numel() - 1), times["ONNX file"], times)


def report(kind, shape, own, times):
    rival = min(times.keys() & {"TorchScript", "ONNX Runtime"}, key=times.get)
    ratio, of_lstm = times[rival] / own, own / times.get("LSTM", np.nan)
    verdict = "MISSED" if ratio < LEAST_RATIO or of_lstm > MOST_OF_LSTM else "met"
    figures = f"{own * 1e6:.0f}", f"{of_lstm:.2f}" if "LSTM" in times else "", f"{ratio:.1f}"
    return kind.__name__, ", ".join(map(str, shape)), *figures, rival, verdict


if __name__ == "__main__":
    kinds = {"layer_norm_lstm": LayerNormLstm, "slstm": SLstm, "min_gru": MinGru}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(kinds)} and decoder; else all")
    names = parser.parse_args().names or [*kinds, "decoder"]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    rows = [cell_row(kinds[name], *shape) for name in names if name in kinds for shape in SHAPES]
    rows += [decoder_row(*shape) for shape in DECODERS if "decoder" in names]
    print(table(("model", "shape", "µs", "of our LSTM", "times faster", "than", "target"), rows))
