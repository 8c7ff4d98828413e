"""Which operation runs each layer on a CPU."""

from __future__ import annotations

from ....graph import Node
from ....graph.layers import (
    Conv,
    LayerNorm,
    PlannedConstant,
    Pool,
    Recurrent,
    Reduce,
    Softmax,
    Transpose,
    Weighted,
)
from ....graph.scan import Scan
from ....graph.tensor import FLOAT32
from ....lowering import weighted
from ...kernels import operations
from ...kernels.conv import ConvOperation
from ...kernels.kernel import Operation
from ...kernels.pooling import PoolOperation
from ...kernels.reductions import ReduceOperation
from . import gather
from .convolution import fft, narrow_dense, short_conv
from .convolution.conv import DirectConv, Im2colConv, merged
from .convolution.depthwise import DepthwiseOperation
from .convolution.nan_repair import WithNanRepair
from .convolution.winograd import WinogradConv
from .convolution.winograd_selection import select_tilings
from .lengths import RangeOperation
from .matmul.dense import DenseOperation
from .matmul.gemm_selection import Target, select_gemm
from .recurrent import narrow
from .recurrent.operation import RecurrentOperation
from .transpose import TransposeOperation

_LONGEST_UNROLLED = 64  # taps along the last axis of a depthwise window
_FEWEST_TILED_OUTPUTS = 32  # of a group; with fewer, unfolding costs more than AMX saves
_NARROWEST_GROUP = 4  # outputs; below that, a product for each group is mostly padding


def operation(node: Node, target: Target) -> Operation:
    isa = target.isa
    if isinstance(node.layer, Recurrent):
        wide = RecurrentOperation(node, target)
        return narrow.NarrowRecurrent(wide) if narrow.suits(node, wide) else wide
    if isinstance(node.layer, Scan):
        from ...kernels.loops import LoopOperation
        from .recurrent import cell_loop

        if cell_loop.suits(node):
            return cell_loop.CellLoop(node, target)
        return LoopOperation(node, lambda inner: operation(inner, target), isa.bytes)
    if isinstance(node.layer, Transpose):
        return TransposeOperation(node)
    if isinstance(node.layer, PlannedConstant):
        return RangeOperation(node)
    if isinstance(node.layer, Pool):
        return PoolOperation(node, unroll=4)
    if isinstance(node.layer, Softmax | LayerNorm) and node.dtype == FLOAT32:
        from .norms import FloatNormOperation

        return FloatNormOperation(node, isa)
    if gather.suits(node):
        return gather.LastAxisGather(node)
    if isinstance(node.layer, Reduce):
        return ReduceOperation(node, threaded=target.threads > 1)
    return operations.operation(node, lambda part: _weighted(part, target))


def _weighted(node: Node, target: Target) -> Operation:
    layer, matrix, isa = node.layer, weighted.weights(node), target.isa
    if not matrix.sums_fit():
        return ConvOperation(node)
    assert isinstance(layer, Weighted)
    if dft := fft.recognised(layer, matrix):
        return fft.FftOperation(node, matrix, dft, target.threads)
    if narrow_dense.suits(layer, matrix, isa):
        return narrow_dense.NarrowDense(node, matrix, isa)
    if not isinstance(layer, Conv) or _is_dense(layer):
        return DenseOperation(node, matrix, target)
    if tilings := select_tilings(node, matrix, target):
        return WinogradConv(node, matrix, tilings, target)
    outputs, *_, extent, depth = layer.weights.sizes
    if layer.groups > 1 and (outputs, depth) == (layer.groups, 1) and extent <= _LONGEST_UNROLLED:
        return DepthwiseOperation(node, matrix)
    # Groups that leave most of a vector unused are taken several at a time.
    fitting = range(2, isa.lanes * layer.groups // outputs + 1)
    count = max((n for n in fitting if layer.groups % n == 0), default=1)
    groups = layer.groups // count
    if groups > 1 and outputs < _NARROWEST_GROUP * groups:
        return ConvOperation(node)
    matrix = merged(layer, matrix, count) if count > 1 else matrix
    unfolds = isa.matrix_tiles and outputs >= _FEWEST_TILED_OUTPUTS * groups
    products = select_gemm(isa, matrix, windows=not unfolds)
    in_place = not (products.has_row_words or products.tiles)
    kind = DirectConv if in_place and depth * count % products.group == 0 else Im2colConv
    fast = kind(node, matrix, products, target.threads, groups)
    if short_conv.suits(layer, matrix):
        return short_conv.ShortConv(node, fast, matrix, products, target.threads)
    return WithNanRepair(node, fast) if count > 1 and not matrix.form.integer else fast


def _is_dense(layer: Conv) -> bool:
    unpadded = all(pair == (0, 0) for pair in layer.padding)
    return unpadded and {layer.groups, *layer.extents, *layer.strides} == {1}
