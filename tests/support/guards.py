"""Memory between pages that cannot be touched, so that a stray read or write kills the test."""

import ctypes
import dataclasses
import mmap

import numpy as np

import cellgate
from cellgate.backend.kernels import memory


def guarded(array, side):
    """A copy that starts or ends at such a page."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (0, page + size):
        address = ctypes.c_void_p(pages.ctypes.data + guard)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + size - array.nbytes
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_guarded(monkeypatch, model, inputs, side, **options):
    """On the CPU, with each input, output, constant, tensor and scratch between its own guards.

    Whatever is not yet written holds 0xFF, which is NaN as a float.
    """
    buffers, lay_out = {}, memory.lay_out

    def fresh(size):
        return guarded(np.full(size, 0xFF, np.uint8), side)

    def apart(blocks, alignment):
        buffers.update({("arena", i): fresh(block.size) for i, block in enumerate(blocks)})
        return [i << 40 for i in range(len(blocks))], 0

    def moved(value):
        if isinstance(value, np.ndarray):
            return guarded(value, side)
        if not isinstance(value, memory.Place) or value.region == "input":
            return value
        number, offset = divmod(value.offset, 1 << 40)
        return buffers[value.region, value.index + number][offset:]

    def guarded_layout(graph, *rest, **named):
        buffers.update(
            {("output", i): fresh(memory.byte_size(y)) for i, y in enumerate(graph.outputs)}
        )
        steps = lay_out(graph, *rest, **named).steps
        return memory.Layout(
            [dataclasses.replace(s, args={n: moved(v) for n, v in s.args.items()}) for s in steps],
            0,
        )

    with monkeypatch.context() as patch:
        patch.setattr(memory, "_first_fit", apart)
        patch.setattr(memory, "lay_out", guarded_layout)
        unused = cellgate.Session(model, raw=True, **options).run(
            tuple(guarded(x, side) for x in inputs)
        )
    return [buffers["output", i].view(y.dtype).reshape(y.shape) for i, y in enumerate(unused)]
