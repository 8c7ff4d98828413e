"""The least time that a network's matrix products can take on one core.

Each product takes the longer of two times: that of its multiplies at the core's peak rate, and
that of reading its weights. A recurrent matrix is read at every step, from the level of the cache
that holds it; other weights are read once, from the level that holds the whole network. The rates
come from the loops of `limits.py`, which take turns with the contenders.

The bound grants cellgate's savings in full: a float recurrence reads half of its matrix at each
step, and a convolution has only the multiplies of its Winograd tiles. Their transforms,
activations, norms, quantization and copies count as free, so no real run reaches it.
"""

import math
from typing import NamedTuple

import torch
from torch import nn

from cellgate import streaming
from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.convolution.winograd_selection import outer_taps, select_tilings
from cellgate.backend.cpu.kernels.matmul.gemm_selection import Target
from cellgate.graph import binding
from cellgate.graph.layers import Conv
from cellgate.lowering import weighted

from . import limits


class Product(NamedTuple):
    multiplies: float
    weights: int
    quantized: bool  # in the int8 file
    halved: bool  # by `float16=True`
    steps: int = 0  # of a recurrence


def products(module, x):
    """Those of the recurrent and dense layers, in one call of a PyTorch module."""
    found = []

    def record(layer, inputs, output):
        given, *_ = inputs
        if isinstance(layer, nn.LSTM | nn.GRU):
            rows, steps = given.shape[:2].numel(), given.shape[int(layer.batch_first)]
            for name, weights in layer.named_parameters():
                if name.startswith("weight"):
                    size, lstm = weights.numel(), isinstance(layer, nn.LSTM)
                    found.append(Product(rows * size, size, lstm, True, steps * ("_hh" in name)))
        elif isinstance(layer, nn.Linear):
            size = layer.weight.numel()
            found.append(Product(given.shape[:-1].numel() * size, size, True, True))

    hooks = [layer.register_forward_hook(record) for layer in module.modules()]
    module(torch.from_numpy(x))
    for hook in hooks:
        hook.remove()
    return found


def convolutions(graph, x):
    """Those of the convolutions, as a session computes them."""
    chunked = streaming.chunked_axes(graph)
    target = Target(host.chosen(), may_be_chunked=lambda *axis: axis in chunked)
    for node in binding.bind_to_arrays(graph, [x]).nodes:
        if isinstance(node.layer, Conv):
            (batch, *space, _), size = node.outputs[0].sizes, node.layer.weights.array.size
            positions = batch * math.prod(space)
            if tilings := select_tilings(node, weighted.weights(node), target):
                positions = batch
                for each, n in zip(tilings, [1, *space][-2:], strict=True):
                    positions *= each.tiles(n) * each.dilation
                    size = size * each.algorithm.terms * len(outer_taps(each)) // each.extent
            yield Product(positions * size, size, False, False)


class Bound:
    """For one input. `tails` says that the int8 weights are small enough for int16 sums."""

    def __init__(self, module, graph, x, tails):
        self._products = [*products(module, x), *convolutions(graph, x)]
        self._tails, self._isa, self._counts = tails, host.chosen(), {}

    def _demands(self, mode):
        """For each product, probes with amounts: of its multiplies, and of its reads."""
        own = self._isa.cache_bytes
        integer = [p.quantized and mode == "int8" for p in self._products]
        sizes = [
            p.weights * (1 if quantized else 2 if p.halved and mode == "float16" else 4)
            for p, quantized in zip(self._products, integer, strict=True)
        ]
        for product, quantized, size in zip(self._products, integer, sizes, strict=True):
            if product.steps:
                each = size if quantized else size // 2
                near, holder = min(each, own * each // size), size
                near, far = product.steps * near, product.steps * (each - near)
            else:
                near, far, holder = 0, size, sum(sizes)
            # Sizes are rounded down to powers of four, so that a few probes serve all products.
            level = own // 2 if holder <= own else max(2 * own, 4 ** (holder.bit_length() - 1 >> 1))
            reads = (("read", own // 2), near), (("read", level), far)
            yield (("peak", quantized), product.multiplies), reads

    def probes(self, modes):
        """The functions to time, by name."""
        demands = [demand for mode in modes for demand in self._demands(mode)]
        found = {}
        for name in {name for peak, reads in demands for name, _ in (peak, *reads)}:
            kind, which = name
            probe = limits.peak(which, self._tails) if kind == "peak" else limits.reading(which)
            found[name], self._counts[name] = probe
        return found

    def seconds(self, mode, times):
        """From the times of the probes. None for int8 with AMX, whose peak they do not measure."""
        if mode == "int8" and self._isa.matrix_tiles:
            return None

        def time(name, amount):
            return amount * times[name] / self._counts[name]

        return sum(
            max(time(*peak), sum(time(*read) for read in reads))
            for peak, reads in self._demands(mode)
        )
