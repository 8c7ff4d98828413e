"""Replaces a loop by layers on whole sequences, which works if only its cells have state."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Node, Tensor, compose
from ...graph.layers import Convert, CumulativeSum, Recurrent, Reshape
from ...graph.scan import Scan
from ...graph.tensor import BOOL, INT32
from ..axes.recurrences import outputs_its_state
from ..editing import Editor, like
from ..rules.simplifier import Simplifier
from .bodies import OuterValues


def vectorized(b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Add the layers and return the loop's outputs, or None if the loop has to stay."""
    if scan.conditional or scan.steps == 0:
        return None
    vectorizer = _Vectorizer(b, scan, inputs)
    return vectorizer.outputs() if all(map(vectorizer.add, scan.body.nodes)) else None


class _Vectorizer(OuterValues):
    def __init__(self, b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> None:
        super().__init__(b, scan, inputs)
        self.body = Editor(scan.body)
        ends = map(self.body.unreshaped, scan.body.outputs)
        self.next = dict(zip(self.initial, ends, strict=False))
        self.invariant |= {x: value for x, value in self.initial.items() if self.next[x] is x}

    def add(self, node: Node) -> bool:
        """Add a layer's counterpart outside the loop, and return whether there is one."""
        if isinstance(node.layer, Recurrent):
            return self._add_cell(node, node.layer)
        if self._is_outside(node.outputs[0]):
            return True
        if not all(map(self._is_outside, node.operands)):
            return isinstance(node.layer, Reshape) or self._add_held_output(node)
        return self.hoist(node) or self.vectorize(node)

    def outputs(self) -> list[Tensor] | None:
        results = self.scan.body.outputs[self.scan.carried :]
        lasts = [y for x, y in self.next.items() if x not in self.final]
        if not all(map(self._is_outside, (*lasts, *results))):
            return None
        ends = (
            like(self.b, self.final.get(x) or compose.take(self.b, self.at_every_step(y), 0, -1), x)
            for x, y in self.next.items()
        )
        return [*ends, *map(self.at_every_step, results)]

    def _is_outside(self, x: Tensor) -> bool:
        return x in self.stacked or self.is_invariant(x)

    def _add_cell(self, node: Node, layer: Recurrent) -> bool:
        """Add a recurrent layer over all the steps, if the loop carries exactly its state."""
        b, x, (*states, valid) = self.b, node.operands[0], layer.operands(node.inputs)
        y, *ends = node.outputs
        h_is_y = outputs_its_state(node, layer)
        carried = [self.body.unreshaped(state) for state in states if state]
        nexts = [ends[0] if h_is_y and self.next.get(s) is y else self.next.get(s) for s in carried]
        if nexts != ends or not self._is_outside(x) or (x.rank == 3 and (valid or layer.reverse)):
            return False
        if valid and (valid.dtype != BOOL or not self._is_outside(valid)):
            return False
        starts = [like(b, self.initial[s], end) for s, end in zip(carried, ends, strict=True)]
        if x.rank == 3:
            finals = self._add_sequence_layer(node, layer, starts, h_is_y)
            self.final.update(zip(carried, finals, strict=True))
            return True
        steps, zeroed = self.at_every_step(x), self._zeroed_outputs(node, valid) if valid else []
        # Converters drop the swap of two unit axes, so without one the batch still comes first.
        swap = b.made_by(steps, Reshape)
        time_major = steps.shape[:2] != (1, 1) or bool(swap and swap.origins[:2] == (1, 0))
        hold = layer.hold_output and not zeroed
        whole = layer.replace(time_major=time_major, reverse=False, hold_output=hold)
        only_loop_named = node.name == layer.kind and not self.name.startswith(Scan.kind)
        name = self.name if only_loop_named else node.name
        ys, *finals = b.add(whole, steps, *starts, valid and self.at_every_step(valid), name=name)
        self.stacked |= dict.fromkeys(zeroed or ([y, ends[0]] if h_is_y else [y]), ys)
        self.final.update(zip(carried, finals, strict=True))
        return True

    def _add_sequence_layer(
        self, node: Node, layer: Recurrent, starts: Sequence[Tensor], h_is_y: bool
    ) -> list[Tensor]:
        """Run a layer that takes several steps a trip as one sequence. Returns its final state."""
        b, x, (y, h, *_) = self.b, node.operands[0], node.outputs
        axis, steps = 1 + (not layer.time_major), layer.steps(x)
        runs = compose.move_axis(b, self.at_every_step(x), axis, 1)  # [trips, steps, batch, inputs]
        whole = compose.reshape(b, runs, (self.scan.steps * steps, *runs.shape[2:]))
        ys, *finals = b.add(layer.replace(time_major=True), whole, *starts, name=node.name)
        ys = compose.reshape(b, ys, (*runs.shape[:3], y.shape[-1]))
        self.stacked[y] = compose.move_axis(b, ys, 1, axis)
        if h_is_y and isinstance(steps, int) and steps:
            self.stacked[h] = compose.take(b, ys, 1, -1)
        return finals

    def _zeroed_outputs(self, cell: Node, valid: Tensor) -> list[Tensor]:
        """Return each where(mask, h, 0), if the body has no other use for a cell's h or y."""
        body, (y, h, *_) = self.scan.body, cell.outputs
        if body.consumers[y] or y in body.outputs or body.outputs.count(h) > 1:
            return []
        found, mask = [node.outputs[0] for node in body.consumers[h]], self.body.unreshaped(valid)
        for z in found:
            choice = self.body.arguments(z, "where")
            if not choice or choice[1] is not h or not self.body.is_zero(choice[2]):
                return []
            if z.shape != h.shape or self.body.unreshaped(choice[0]) is not mask:
                return []
        return found

    def _add_held_output(self, node: Node) -> bool:
        """Match where(mask, h, its own last value), as Keras holds a masked cell's output.

        From the first valid step on, that equals the cell's h.
        """
        b, y = self.b, node.outputs[0]
        if not (choice := self.body.arguments(y, "where")):
            return False
        test, h, last = map(self.body.unreshaped, choice)
        cell = self.body.producers.get(h)
        if not cell or not isinstance(cell.layer, Recurrent) or h not in self.stacked:
            return False
        start, *_, valid = cell.layer.operands(cell.inputs)
        if not start or not valid or self.body.unreshaped(valid) is not test:
            return False
        if self.next.get(last) is not y or not y.shape == last.shape == h.shape:
            return False
        first_h, first = self.initial[self.body.unreshaped(start)], self.initial[last]
        held = self.stacked[h]
        if first is not first_h and not (b.is_zero(first) and b.is_zero(first_h)):
            counts = b.one(
                CumulativeSum(axis=0), b.one(Convert(dtype=INT32), self.at_every_step(valid))
            )
            begun = compose.unsqueeze(b, compose.apply(b, "greater", counts, 0), 2)
            held = compose.apply(b, "where", begun, held, first)
        self.stacked[y] = held
        return True
