"""Takes apart state that a model packs into a few arrays, so that a loop over chunks can be split.

Exporters stack every layer's state into one input, and slice it out again. To loop fission that
looks like one cycle through the whole network. Here each element is followed through the layers
that only move data, and each part of the state that a layer reads becomes a carried value itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from .. import reference
from ..graph import Array, Graph, GraphBuilder, Node, Tensor, compose
from ..graph import layers as ly
from ..graph.tensor import INT32
from ..passes.editing import Editor
from ..passes.loops.bodies import body_of

_MOST_BLOCKS = 8  # into which one axis is cut when a tensor is rebuilt


class Unpacked:
    """A loop's body with its state, the first `count` inputs and outputs, in parts."""

    def __init__(self, body: Graph, count: int) -> None:
        self._states, self._b = body.inputs[:count], Editor()
        self._ids: dict[Tensor, Array] = {}  # an id for each element, which moves with it
        self._next_id = 0
        for x in self._states:
            self._ids_of(x)
        self._state_size = self._next_id
        for node in body.nodes:
            self._follow(node)
        after = [self._ids_of(y).ravel() for y in body.outputs[:count]]
        self._parts: dict[Tensor, Array] = {}  # the new carried values, and which elements they are
        self._known: dict[bytes, Tensor] = {}  # by their ids, tensors that need no packed state
        self._packed = set(self._states)  # the new tensors that do need it
        new = self._rebuild(body)

        ends = [new.get(y, y) for y in body.outputs[:count]]
        nexts = [
            self._assembled(np.concatenate(after)[ids]) or self._picked(ends, ids, x)
            for x, ids in self._parts.items()
        ]
        results = [self._unpacked(y, new.get(y, y)) for y in body.outputs[count:]]
        read = np.unique(np.concatenate([[], *(ids.ravel() for ids in self._parts.values())]))
        self._keeps_packed = len(read) < self._state_size or not self._packed.isdisjoint(
            (*nexts, *results)
        )
        kept = count * self._keeps_packed
        self.body = body_of(
            (*self._states[:kept], *self._parts, *body.inputs[count:]),
            self._b.nodes,
            (*ends[:kept], *nexts, *results),
        )

    def starts(self, b: GraphBuilder, state: Sequence[Tensor]) -> list[Tensor]:
        """Return the carried values of the new body, given those of the old one."""
        held_ids = [self._ids[x] for x in self._states]
        parts = [_gathered(b, state, held_ids, ids, x) for x, ids in self._parts.items()]
        return [*state[: len(state) * self._keeps_packed], *parts]

    def ends(self, b: GraphBuilder, carried: Sequence[Tensor]) -> list[Tensor]:
        """Pack the new body's carried values again. This undoes `starts`."""
        if self._keeps_packed:
            return list(carried[: len(self._states)])
        held_ids = list(self._parts.values())
        return [_gathered(b, carried, held_ids, self._ids[x], x) for x in self._states]

    def _ids_of(self, x: Tensor) -> Array:
        if x not in self._ids:
            first, self._next_id = self._next_id, self._next_id + int(np.prod(x.sizes))
            self._ids[x] = np.arange(first, self._next_id, dtype=INT32).reshape(x.sizes)
        return self._ids[x]

    def _follow(self, node: Node) -> None:
        """Move the elements' ids as the layer moves the elements."""
        if moved := _moved_operands(node):
            given = [self._ids_of(x) if x in moved else x.array for x in node.operands]
            inputs = tuple(Tensor(x.shape, INT32) if x in moved else x for x in node.operands)
            plain = dataclasses.replace(node, inputs=inputs, outputs=node.layer.outputs(*inputs))
            (self._ids[node.outputs[0]],) = reference.evaluate(plain, given)

    def _is_state(self, x: Tensor) -> bool:
        """Whether all the elements of x come from the packed state."""
        ids = self._ids.get(x)
        return ids is not None and 0 <= ids.max(initial=-1) < self._state_size

    def _rebuild(self, body: Graph) -> dict[Tensor, Tensor]:
        """Add the nodes again, reading parts where they compute with the state or join it."""
        new: dict[Tensor, Tensor] = {}
        for x in body.inputs[len(self._states) :]:
            self._note(x, x)
        for node in body.nodes:
            moves = bool(_moved_operands(node))
            joins = isinstance(node.layer, ly.Concat) and not self._is_state(node.outputs[0])
            inputs = [
                x
                and (self._part(x) if self._is_state(x) and (joins or not moves) else new.get(x, x))
                for x in node.inputs
            ]
            if not moves or joins:
                pairs = zip(node.inputs, inputs, strict=True)
                inputs = [x and y and self._unpacked(x, y) for x, y in pairs]
            inputs = [x and (x if x.size else _empty(x)) for x in inputs]
            outputs = self._b.add(node.layer, *inputs, name=node.name)
            if not self._packed.isdisjoint(inputs) or (
                moves and isinstance(node.layer, ly.ScatterElements)
            ):
                self._packed.update(outputs)
            for old, y in zip(node.outputs, outputs, strict=True):
                new[old] = y
                self._note(old, y)
        return new

    def _note(self, old: Tensor, new: Tensor) -> None:
        if old in self._ids and new not in self._packed:
            self._known.setdefault(self._ids[old].tobytes(), new)

    def _part(self, x: Tensor) -> Tensor:
        """Return the carried value that holds this part of the state, which may be a new one."""
        ids = self._ids[x]
        if ids.tobytes() not in self._known:
            part = self._known[ids.tobytes()] = x.like(x.shape)
            self._parts[part] = ids
        return compose.reshape(self._b, self._known[ids.tobytes()], x.shape)

    def _unpacked(self, old: Tensor, new: Tensor) -> Tensor:
        """Return the same values without reading the packed state, if other tensors have them."""
        needs_it = new in self._packed and old in self._ids and old.size
        return (self._assembled(self._ids[old]) if needs_it else None) or new

    def _assembled(self, ids: Array) -> Tensor | None:
        """Build these elements as one known tensor, or as a block matrix of such."""
        if found := self._known.get(ids.tobytes()):
            return compose.reshape(self._b, found, ids.shape)
        if found := self._sliced(ids):
            return found
        axes = [axis for axis, n in enumerate(ids.shape) if n > 1]
        for axis in axes:
            if blocks := self._cover(ids, axis):
                return compose.concat(self._b, blocks, axis)
        for axis in (axis for axis in axes if ids.shape[axis] <= _MOST_BLOCKS):
            blocks = []
            for row in np.split(ids, ids.shape[axis], axis):
                if not (block := self._assembled(row)):
                    return None
                blocks.append(block)
            return compose.concat(self._b, blocks, axis)
        return None

    def _sliced(self, ids: Array) -> Tensor | None:
        """Slice these elements out of a known tensor, such as a cache joined with a new frame."""
        for key, x in self._known.items():
            whole = np.frombuffer(key, ids.dtype).reshape(x.sizes)
            if whole.size > ids.size and (block := _block_of(whole, ids)):
                return compose.reshape(self._b, self._b.one(block, x), ids.shape)
        return None

    def _cover(self, ids: Array, axis: int) -> list[Tensor] | None:
        """Return known tensors that lie side by side along an axis, and make up all of `ids`."""
        length, start, blocks = ids.shape[axis], 0, []
        row = ids.nbytes // length
        widths = sorted({len(key) // row for key in self._known if key and len(key) % row == 0})
        while start < length:
            runs = (
                ids.take(range(start, start + n), axis)
                for n in reversed(widths)
                if n <= length - start
            )
            if (run := next((run for run in runs if run.tobytes() in self._known), None)) is None:
                return None
            blocks.append(compose.reshape(self._b, self._known[run.tobytes()], run.shape))
            start += run.shape[axis]
        return blocks

    def _picked(self, ends: Sequence[Tensor], ids: Array, like: Tensor) -> Tensor:
        """Gather a part's next value from the next packed state."""
        y = _gathered(self._b, ends, [self._ids[x] for x in self._states], ids, like)
        self._packed.add(y)
        return y


def _moved_operands(node: Node) -> Sequence[Tensor]:
    """Return the operands whose elements a layer only moves, to places that no input can change."""
    layer, operands, y = node.layer, node.operands, node.outputs[0]
    indexed = isinstance(layer, ly.Gather | ly.ScatterElements) and operands[1].data is not None
    if not indexed and not isinstance(layer, ly.Reshape | ly.Slice | ly.Transpose | ly.Concat):
        return ()
    moved = (operands[0], *operands[2:]) if indexed else operands
    return moved if all(x.quantization == y.quantization for x in moved) else ()


def _block_of(whole: Array, ids: Array) -> ly.Slice | None:
    """Return the slice of `whole` that holds exactly these ids in this order, if there is one."""
    starts, ends = (np.argwhere(whole == ids.flat[i]).tolist() for i in (0, -1))
    if not starts or not ends:
        return None
    block = whole[tuple(map(slice, starts[0], np.add(ends[0], 1)))]
    if block.tobytes() != ids.tobytes():
        return None
    return ly.Slice(starts=tuple(starts[0]), counts=block.shape, steps=(1,) * block.ndim)


def _empty(like: Tensor) -> Tensor:
    return Tensor.of(np.zeros(like.sizes, like.dtype), like.quantization)


def _blocks(b: GraphBuilder, sources: Sequence[tuple[Tensor, Array]], ids: Array) -> Tensor | None:
    """Build the elements `ids` as a slice of one source, or as a block matrix of such slices."""
    holders = [(x, own) for x, own in sources if own.ndim and np.isin(own, ids).any()]
    if len(holders) == 1 and (block := _block_of(holders[0][1], ids)):
        x, own = holders[0]
        return compose.reshape(b, b.one(block, compose.reshape(b, x, own.shape)), ids.shape)
    owners = sum((i * np.isin(ids, own) for i, (_, own) in enumerate(holders)), np.zeros_like(ids))
    for axis, n in enumerate(ids.shape):
        # Cut wherever the source changes in every line along this axis.
        changes = np.diff(np.moveaxis(owners, axis, 0).reshape(n, -1), axis=0).all(1)
        if 0 < changes.sum() <= _MOST_BLOCKS * len(holders):
            pieces = np.split(ids, np.flatnonzero(changes) + 1, axis)
            blocks = [_blocks(b, holders, piece) for piece in pieces]
            return compose.concat(b, list(filter(None, blocks)), axis) if all(blocks) else None
    return None


def _gathered(
    b: GraphBuilder, sources: Sequence[Tensor], held_ids: Sequence[Array], ids: Array, like: Tensor
) -> Tensor:
    """Gather the elements `ids` from sources that hold the elements `held_ids`."""
    if not ids.size:
        return _empty(like)
    if blocks := _blocks(b, list(zip(sources, held_ids, strict=True)), ids):
        return compose.reshape(b, blocks, like.shape)
    holders = [
        (x, own.ravel())
        for x, own in zip(sources, held_ids, strict=True)
        if np.isin(own, ids).any()
    ]
    held = np.concatenate([own for _, own in holders])
    order = np.argsort(held, kind="stable")
    places = order[np.searchsorted(held, ids.ravel(), sorter=order)]
    flat = compose.concat(b, [compose.reshape(b, x, (x.size,)) for x, _ in holders], 0)
    if not np.array_equal(places, np.arange(len(held))):
        flat = b.one(ly.Gather(from_end=False), flat, Tensor.of(places.astype(INT32)))
    return compose.reshape(b, flat, like.shape)
