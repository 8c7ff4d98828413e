"""Times int8 LSTM layers at a batch beside PyTorch's bfloat16, on one core.

    python -m benchmarks.batches

This is for processors with AMX, where bfloat16 is PyTorch's fastest type. Shapes are (inputs,
cells, steps, batch). The target is a geometric mean of 2, with no shape under 1.3.
"""

from functools import partial

import torch

import cellgate
from cellgate.text import table
from harness.lstm_models import to_model
from harness.random_layers import random_input, random_layer

from .timing import geometric_mean, race

SHAPES = [
    (128, 128, 100, 32),
    (256, 256, 50, 16),
    (256, 256, 160, 64),
    (384, 384, 100, 128),
    (512, 512, 50, 32),
    (1024, 1024, 25, 64),
]
KINDS = {"static": "int8", "dynamic": "hybrid"}


def measure(inputs, cells, steps, batch):
    module = torch.nn.LSTM(inputs, cells).eval().bfloat16()
    contenders = {"PyTorch": partial(module, torch.randn(steps, batch, inputs).bfloat16())}
    for name, kind in KINDS.items():
        layer = random_layer(kind, inputs, cells)
        session = cellgate.Session(to_model(layer), raw=True, threads=1)
        contenders[name] = partial(session.run, random_input(layer, steps, batch))
    return race(contenders, rounds=7, burst=0.02)


def main():
    torch.set_num_threads(1)
    with torch.no_grad():
        times = {shape: measure(*shape) for shape in SHAPES}
    ratios = {name: [t["PyTorch"] / t[name] for t in times.values()] for name in KINDS}
    rows = (
        (shape, *(f"{s * 1e3:.2f}" for s in t.values()), *(f"{r[i]:.2f}" for r in ratios.values()))
        for i, (shape, t) in enumerate(times.items())
    )
    print(table(("shape", *(f"{name} ms" for name in ("PyTorch", *KINDS)), *KINDS), rows))
    for name, each in ratios.items():
        print(f"{name}: geometric mean {geometric_mean(each):.2f}, least {min(each):.2f}")


if __name__ == "__main__":
    main()
