"""Which of Winograd's algorithms a float convolution uses along each axis, if any.

Rounding depends on the choice, so it follows from the layer and the size of one image, and never
from the batch or the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .....graph import Node
from .....graph.layers import Conv
from .....lowering.matrix import Matrix
from ....kernels.placeholder_shapes import placeholder_shape
from ...llvm.instruction_set import InstructionSet
from ..matmul.gemm_selection import Target
from .toom_cook import MOST_TERMS, Algorithm, amplification

SMALLEST = Algorithm(2, 3)  # along both axes, the one form that streams can cut into chunks
_PLAIN = Algorithm(1, 1)
_FEWEST_CHANNELS, _FEWEST_TILES = 16, 6
_MOST_ERROR = 2.5  # of a tile's worst output, against the plain sum's; the mean is then up to 2
_LEAST_GAIN = 1.15
_MANY_STEPS = 64

# Times, in vector instructions.
_INPUT_WORK, _OUTPUT_WORK = 4, 5  # for a vector of a term, and each axis that is transformed
_FINISHING_WORK = 6  # for a vector of sums
_LEAST_SAVING = 20_000  # that repays compiling another kernel
_TILE_WORK = 200  # to find a tile's pixels
_NEAR_BYTES, _FAR_BYTES = 8, 3  # read in that time from the shared cache, and from memory
_MOST_NEAR = 6 << 20  # bytes of one layer's weights that the shared cache is expected to keep


class Tiling(NamedTuple):
    """One axis of a convolution, cut into tiles of the algorithm's outputs.

    A stride splits the filter into that many *phases*, each of which takes every so-many-th tap.
    A phase is cut into *groups* of the algorithm's taps, and the last one is padded with zeros.
    """

    algorithm: Algorithm
    extent: int
    stride: int
    dilation: int

    @property
    def groups(self) -> int:
        return -(-self.extent // (self.stride * self.algorithm.taps))

    @property
    def first_taps(self) -> list[int]:
        """Where each group of each phase starts."""
        span = self.stride * self.algorithm.taps
        return [g * span + phase for g in range(self.groups) for phase in range(self.stride)]

    @property
    def padded_extent(self) -> int:
        return self.groups * self.stride * self.algorithm.taps

    def tiles(self, positions: int) -> int:
        """How many there are for each remainder of the dilation."""
        return -(-positions // (self.algorithm.outputs * self.dilation))


Tilings: TypeAlias = tuple[Tiling, Tiling]  # a 1-D convolution has an image of one line


def outer_taps(tiling: Tiling) -> list[int]:
    """The `first_taps` that the kernel needs on the outer axis, where it can skip empty groups."""
    return [tap for tap in tiling.first_taps if tap < tiling.extent]


class _Image(NamedTuple):
    """The sizes of one row of the batch, and the cost model."""

    isa: InstructionSet
    space: Sequence[int]  # of the output
    channels: int
    outputs: int

    def tiles(self, tilings: Tilings) -> int:
        return math.prod(t.tiles(n) * t.dilation for t, n in zip(tilings, self.space, strict=True))

    def work(self, tilings: Tilings) -> float:
        """The time in vector instructions."""
        (outer, inner), tiles, (isa, space, channels, outputs) = tilings, self.tiles(tilings), self
        terms = outer.algorithm.terms * inner.algorithm.terms
        pieces, run = len(outer_taps(outer)), inner.stride * channels
        sums = terms * -(-outputs // isa.lanes)
        weights = sums * pieces * (inner.groups * run if terms > 1 else inner.extent * channels)
        size = weights * isa.bytes
        multiplying = tiles * weights
        reading = size / (_NEAR_BYTES if size <= _MOST_NEAR else _FAR_BYTES)
        product = max(multiplying, reading) + min(multiplying, reading) / 4
        if terms == 1:
            return product + tiles * sums * _FINISHING_WORK
        passes = 1 + sum(each.algorithm != _PLAIN for each in tilings)  # one loads and stores
        vectors = pieces * (run // isa.lanes + 2 * bool(run % isa.lanes))
        columns = inner.tiles(space[1])
        inputs = vectors * terms * passes * _INPUT_WORK * (columns + inner.groups - 1) / columns
        finishing = sums * (_FINISHING_WORK + passes * _OUTPUT_WORK)
        return product + tiles * (inputs + finishing + _TILE_WORK)


def select_tilings(node: Node, matrix: Matrix, target: Target) -> Tilings | None:
    layer, (_, *space, outputs) = node.layer, placeholder_shape(node.outputs[0])
    assert isinstance(layer, Conv)
    rank = len(space)
    if matrix.form.integer or layer.groups > 1 or rank > 2 or outputs < _FEWEST_CHANNELS:
        return None
    windows = zip(layer.extents, layer.strides, layer.dilations, strict=True)
    outer, inner = [Tiling(_PLAIN, *each) for each in ((1, 1, 1), *windows)][-2:]
    if any(min(each.stride, each.dilation) > 1 for each in (outer, inner)):
        return None
    image = _Image(target.isa, [1, *space][-2:], layer.weights.sizes[-1], outputs)
    cases = itertools.product((False, True), repeat=2)
    choices = {chunked: _fastest((outer, inner), image, chunked) for chunked in cases}
    if len(set(choices.values())) == 1:  # which spares most models the search for their streams
        return choices[False, False]
    return choices[tuple(target.may_be_chunked(node.name, axis) for axis in (rank - 1, rank))]


def _fastest(plain: Tilings, image: _Image, chunked: Sequence[bool]) -> Tilings | None:
    """Where a stream cuts an axis into chunks, its length must make no difference.

    Streams keep to the tiles of `SMALLEST`. No other algorithm is used along such an axis, and one
    along the other axis has to pay even in a chunk of one step.
    """

    def with_steps(steps: int) -> _Image:
        lengths = zip(chunked, image.space, strict=True)
        return image._replace(space=[steps if cut else n for cut, n in lengths])

    # If both axes may be cut, nothing is known of the streams, and the shape is the best guide.
    long, short = image if all(chunked) else with_steps(_MANY_STEPS), with_steps(1)
    (outer, inner), usual = plain, None
    smallest = outer._replace(algorithm=SMALLEST), inner._replace(algorithm=SMALLEST)
    if (
        all((each.extent, each.stride) == (3, 1) for each in plain)
        and image.channels >= _FEWEST_CHANNELS
        and _FEWEST_TILES <= long.tiles(smallest) < math.prod(long.space) / 2
    ):
        usual = smallest
        if any(chunked):
            return usual
    candidates = (
        tilings
        for tilings in itertools.product(
            [outer] if chunked[0] else _options(outer),
            [inner] if chunked[1] else _options(inner, shares=True),
        )
        if tilings != plain
        and short.tiles(tilings) >= _FEWEST_TILES
        and math.prod(_error(each.algorithm) for each in tilings) <= _MOST_ERROR
    )
    best = min(candidates, key=short.work, default=None)
    limit = (short.work(usual or plain) - _LEAST_SAVING) / _LEAST_GAIN
    return best if best and short.work(best) < limit else usual


def _options(plain: Tiling, shares: bool = False) -> Iterator[Tiling]:
    """If neighbouring tiles `share` the terms of their groups, each group must be one tile long."""
    yield plain
    for taps in range(2, min(-(-plain.extent // plain.stride) + 1, MOST_TERMS)):
        for outputs in range(2, MOST_TERMS - taps + 2):
            tiling = plain._replace(algorithm=Algorithm(outputs, taps))
            if not shares or tiling.groups == 1 or outputs == taps:
                yield tiling


def _error(algorithm: Algorithm) -> float:
    """Rounding errors grow with the terms' size, and with the root of the length of their sums."""
    return amplification(algorithm) / math.sqrt(algorithm.taps)
