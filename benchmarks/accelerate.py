"""Times modules before and after `cellgate.torch.accelerate`, called as users call them.

python -m benchmarks.accelerate [--threads 2]
"""

import argparse
from functools import partial

import torch
from torch import nn

import cellgate
from cellgate.text import table

from .timing import geometric_mean, race


def with_state(module, x):
    with torch.no_grad():
        result = module(x)
    return module, (x, result if isinstance(module, nn.RNNCellBase) else result[1])


def cases():
    """A label, a module and its arguments."""

    def sequence(module, steps, batch):
        return module, (torch.randn(steps, batch, module.input_size),)

    rows = [torch.randn(n, 100) for n in torch.randint(5, 60, (16,)).tolist()]
    packed = nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)
    yield "LSTMCell(16, 32), 1 row", *with_state(nn.LSTMCell(16, 32), torch.randn(1, 16))
    yield "GRUCell(96, 200), 8 rows", *with_state(nn.GRUCell(96, 200), torch.randn(8, 96))
    yield "LSTM(128, 128, 2), 1 x 1", *with_state(nn.LSTM(128, 128, 2), torch.randn(1, 1, 128))
    yield "LSTM(40, 64), 49 x 1", *sequence(nn.LSTM(40, 64), 49, 1)
    yield "GRU(33, 75, 2), 200 x 3", *sequence(nn.GRU(33, 75, 2), 200, 3)
    yield "LSTM(80, 320, proj_size=96), 60 x 4", *sequence(nn.LSTM(80, 320, proj_size=96), 60, 4)
    yield "two-way LSTM(100, 150), 16 packed", nn.LSTM(100, 150, bidirectional=True), (packed,)
    yield "LSTM(256, 256), 150 x 1", *sequence(nn.LSTM(256, 256), 150, 1)
    yield "LSTM(300, 500), 35 x 32", *sequence(nn.LSTM(300, 500), 35, 32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    rows, ratios = [], []
    for label, module, arguments in cases():
        modules = {"PyTorch": module.eval(), "cellgate": cellgate.torch.accelerate(module)}
        with torch.inference_mode():
            calls = {name: partial(m, *arguments) for name, m in modules.items()}
            theirs, ours = race(calls, pause=0.01 * (threads > 1)).values()
        ratios.append(theirs / ours)
        rows.append([label, f"{theirs * 1e6:,.1f}", f"{ours * 1e6:,.1f}", f"{ratios[-1]:.2f}"])
    print(table(["module, steps x batch", "PyTorch µs", "cellgate µs", "ratio"], rows))
    print(f"geometric mean: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
