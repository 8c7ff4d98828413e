"""Matches the formulas behind a tensor against one step of an LSTM, a GRU or a simple RNN."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.functions import Activation
from ...graph import Dim, Graph, Node, Tensor, dims
from ...graph.layers import (
    UNBOUNDED,
    Dense,
    Elementwise,
    Gate,
    Gru,
    Lstm,
    Movement,
    Projection,
    Recurrent,
    Reshape,
    Rnn,
)
from ..editing import readers
from ..rules.shapes import long_axes
from ..rules.simplifier import Simplifier
from .affine import Affine, GateWeights, Term, affine
from .expressions import Expression, NoMatch
from .gates import Blend, GateFormula, Scaled, activations, blends, gate_formula, unclipped

_IDENTITY = Activation("identity")
_MOST_DISTANCE = 8  # layers, at most, between a step's c and its h


@dataclass(frozen=True)
class Step:
    """A match: the layer takes the concatenated `sources` and `states`, and gives `results`."""

    layer: Recurrent
    rows: Dim
    sources: Sequence[Tensor]
    states: Sequence[Tensor]
    results: Sequence[Tensor | None]  # None is a value that no tensor holds
    leaves: Sequence[Tensor]  # all of the above are computed from these, so a test can feed them


class Matcher:
    """Matches steps in one graph. `carried` maps a loop's or variable's state to its next value."""

    def __init__(self, b: Simplifier, graph: Graph, carried: Mapping[Tensor, Tensor]) -> None:
        self.b, self.graph, self.carried = b, graph, carried
        self.weights = GateWeights(b)
        self._rnn_states: dict[Tensor, Hashable] = {}  # each with the key of its recurrent matrix

    def steps(self, y: Tensor) -> Iterator[Step]:
        """Yield each reading of y as a step's new h, or as an LSTM's h before its projection."""
        for axis in {y.rank - 1, *long_axes(y.shape)[-1:]}:  # the one that holds the cells
            yield from self._steps(y, dims.product(y.shape[:axis]))

    def _steps(self, y: Tensor, rows: Dim) -> Iterator[Step]:
        with contextlib.suppress(NoMatch):
            e = Expression.of(self.b, y, rows)
            for blend in blends(e):
                with contextlib.suppress(NoMatch):
                    yield self._gru(e, blend)
            for gate, squashed in e.in_both_orders("multiply"):
                for activation, cell in activations(squashed):
                    with contextlib.suppress(NoMatch):
                        yield from self._lstms(e, gate, activation, cell)
            yield from self._rnns(e)

    def _lstms(
        self, hidden: Expression, gate: Expression, activation: Activation, cell: Expression
    ) -> Iterator[Step]:
        """Match hidden = gate * activation(cell), where the cell is a blend."""
        total, clip = unclipped(cell)
        for blend in blends(total):
            with contextlib.suppress(NoMatch):
                gates = {"cell": gate_formula(Scaled(blend.new))}
                if (
                    gates["cell"].form.products
                    or gates["cell"].activation != activation == _IDENTITY
                ):
                    continue
                gates["forget"] = gate_formula(blend.keep, blend.old)
                gates["output"] = gate_formula(Scaled.of(gate), cell)
                if not blend.coupled:
                    gates["input"] = gate_formula(blend.admit, blend.old)
                options = _shared_options(gates, "cell") | {"cell_clip": clip}
                if activation != options["activation"]:
                    options["output_activation"] = activation
                yield self._lstm(hidden, cell, blend.old.whole, gates, options)

    def _lstm(
        self,
        hidden: Expression,
        cell: Expression,
        c: Tensor,
        gates: Mapping[str, GateFormula],
        options: dict[str, Any],
    ) -> Step:
        """Build the step of an LSTM from its gates, given the previous cell state c."""
        forms = {name: gate.form for name, gate in gates.items()}
        terms, rows = _common_terms(list(forms.values())), hidden.rows
        h, projector = self._previous_h([t.source for t in terms], hidden, c)
        if projector and isinstance(dense := projector.layer, Dense):
            options["projection"] = Projection(weights=dense.weights, bias=dense.bias)
            options["projection_clip"] = 0.0 if dense.bounds == UNBOUNDED else dense.bounds[1]
        sources = [term.source for term in terms if term.source is not h]
        has_peepholes = any(form.peephole is not None for form in forms.values())
        if any(form.products for form in forms.values()) or not sources:
            raise NoMatch
        if len({form.norm is None for form in forms.values()}) > 1:
            raise NoMatch

        def gate(name: str, form: Affine) -> Gate:
            peephole = np.zeros_like(form.bias) if form.peephole is None else form.peephole
            return self._gate(form, sources, form, h).replace(
                peephole=peephole if has_peepholes and name != "cell" else None, norm=form.norm
            )

        layer = Lstm.from_gates({n: gate(n, form) for n, form in forms.items()}, **options)
        new_h = projector.outputs[0] if projector else hidden.tensor
        results = (new_h, cell.origin.whole if cell.origin.clamped else None)
        return Step(layer, rows, sources, (h, c), results, [c, *(term.leaf for term in terms)])

    def _previous_h(
        self, sources: Sequence[Tensor], hidden: Expression, c: Tensor
    ) -> tuple[Tensor, Node | None]:
        """Return the source that is the previous h, and the dense layer that projects h, if any.

        The sums are the same whichever source is chosen, but only the right one lets steps be
        joined.
        """
        cells, after = len(hidden.columns), readers(self.graph, hidden.tensor)
        projector = after[0] if len(after) == 1 else None
        dense = projector.layer if projector and isinstance(projector.layer, Dense) else None
        symmetric = dense and dense.bounds[0] == -dense.bounds[1] < 0
        outputs = dense.weights.shape[0] if dense and symmetric else cells
        fitting = [x for x in sources if x.size // hidden.rows in (cells, outputs)]
        if not fitting:
            raise NoMatch
        h = min(reversed(fitting), key=lambda x: self._distance(x, c))
        if dense and projector and h.size // hidden.rows == outputs:
            earlier, later = self.b.made_by(h, Dense), self.carried.get(h)
            key = self.b.identities.key
            repeated = earlier and key(earlier) == key(dense)
            if (
                outputs != cells
                or repeated
                or (later and self.b.unreshaped(later) in projector.outputs)
            ):
                return h, projector
        return h, None

    def _distance(self, h: Tensor, c: Tensor) -> tuple[int, int]:
        """Rank h as the partner of c in one state. The likeliest has the lowest rank.

        First comes an h that was computed from c, then one that is cut from the same tensor or is
        constant as c is, then one that is carried, and then an input that is listed next to c.
        """
        level = [h]
        for distance in range(_MOST_DISTANCE):
            if c in level:
                return 0, distance
            nodes = {self.b.producers[x] for x in level if x in self.b.producers}
            kinds = Elementwise | Dense | Reshape | Recurrent
            level = [x for n in nodes if isinstance(n.layer, kinds) for x in n.operands]
            if c in self.b.producers and self.b.producers[c] in nodes and not distance:
                return 0, 0
        h, c = self._before_movement(h), self._before_movement(c)
        if h is c or (self.b.fill(h) is not None and self.b.fill(c) is not None):
            return 1, 0
        if h in self.carried:
            return 2, 0
        inputs = self.graph.inputs
        if h in inputs and c in inputs:
            return 3, abs(inputs.index(c) - 1 - inputs.index(h))
        return 4, 0

    def _before_movement(self, x: Tensor) -> Tensor:
        """Return the tensor that x was sliced or reshaped from."""
        while x in self.b.producers and isinstance(self.b.producers[x].layer, Movement | Reshape):
            x = self.b.source(x)
        return x

    def _rnns(self, e: Expression) -> Iterator[Step]:
        """Match activation(W x + U h + b). Any gate has this form, so h must be seen to recur."""
        y, key = e.tensor, self.b.identities.key
        after = [node.outputs[0] for node in readers(self.graph, y) if node]
        states = [y, *(z for z in after if self.b.arguments(z, "where"))]  # a mask may pick rows
        carried = [h for h, later in self.carried.items() if self.b.unreshaped(later) in states]
        later = [node.layer for h in states for node in readers(self.graph, h) if node]
        products = [key(layer) for layer in later if isinstance(layer, Dense)]
        activation, total = next(activations(e))
        if not carried and (activation == _IDENTITY or not (products or self._rnn_states)):
            return
        form = affine(total)
        for term in form.terms:
            h, sources = term.source, [t.source for t in form.terms if t is not term]
            recurs = h in carried or key(term.layer) in (self._rnn_states.get(h), *products)
            plain = sources and form.norm is None and not form.products
            if recurs and plain and h.size // e.rows == len(e.columns):
                self._rnn_states |= dict.fromkeys(states, key(term.layer))
                gate, symmetric = self._gate(form, sources, form, h), term.layer.symmetric
                layer = Rnn(candidate_gate=gate, activation=activation, symmetric=symmetric)
                yield Step(layer, e.rows, sources, (h,), (y,), [t.leaf for t in form.terms])

    def _gru(self, e: Expression, blend: Blend) -> Step:
        """Match a coupled blend of the previous h and a candidate."""
        if not blend.coupled:
            raise NoMatch
        h, update, candidate = (
            blend.old.whole,
            gate_formula(blend.keep),
            gate_formula(Scaled(blend.new)),
        )
        reset, recurrent, bias = self._reset(candidate.form, blend.old)
        terms = _common_terms([update.form, reset.form])
        sources = [term.source for term in terms if term.source is not h]
        forms = (update.form, reset.form, candidate.form, recurrent)
        if not sources or any(form.norm is not None for form in forms):
            raise NoMatch
        own = [t for t in candidate.form.terms if t.source in sources]
        if len(candidate.form.terms) != len(own) + (bias is None) or len(recurrent.terms) != 1:
            raise NoMatch
        if update.form.products or reset.form.products or recurrent.products:
            raise NoMatch
        layer = Gru(
            update_gate=self._gate(update.form, sources, update.form, h),
            reset_gate=self._gate(reset.form, sources, reset.form, h),
            candidate_gate=self._gate(candidate.form, sources, recurrent, h),
            candidate_bias=bias,
            **_shared_options({"update": update, "reset": reset, "new": candidate}, "new"),
        )
        return Step(layer, e.rows, sources, (h,), (e.tensor,), [term.leaf for term in terms])

    def _reset(self, form: Affine, h: Expression) -> tuple[GateFormula, Affine, Tensor | None]:
        """Split a GRU's candidate into its reset gate, its product with h, and that one's bias.

        The bias is None if the reset gate scales h before the product.
        """
        if len(form.products) == 1:
            for gate, scaled in form.products[0].in_both_orders("multiply"):
                with contextlib.suppress(NoMatch):
                    recurrent = affine(scaled)
                    return gate_formula(Scaled.of(gate)), recurrent, Tensor.of(recurrent.bias)
        if form.products:
            raise NoMatch
        for term in form.terms:
            for gate, state in Expression.of(self.b, term.source, h.rows).in_both_orders(
                "multiply"
            ):
                if state.equals(h):
                    product = dataclasses.replace(term, source=h.whole)
                    return gate_formula(Scaled.of(gate)), Affine(form.bias, (product,)), None
        raise NoMatch

    def _gate(self, form: Affine, sources: Sequence[Tensor], recurrent: Affine, h: Tensor) -> Gate:
        """Build a gate with the input weights and bias of `form`, and h's from `recurrent`."""
        return Gate(
            input=self.weights.of(form, sources),
            recurrent=self.weights.of(recurrent, [h]),
            bias=Tensor.of(form.bias),
        )


def _common_terms(forms: Sequence[Affine]) -> Sequence[Term]:
    """Return the first form's terms, provided that all the forms have the same sources."""
    if len({frozenset(term.source for term in form.terms) for form in forms}) > 1:
        raise NoMatch
    return forms[0].terms


def _shared_options(gates: Mapping[str, GateFormula], candidate: str) -> dict[str, Any]:
    """Return the options that a layer has once for all its gates, provided that they agree."""
    functions = {gate.activation for name, gate in gates.items() if name != candidate}
    clips = {gate.clip for gate in gates.values()}
    if len(functions) > 1 or len(clips) > 1:
        raise NoMatch
    return {
        "activation": gates[candidate].activation,
        "gate_activation": functions.pop(),
        "gate_clip": clips.pop(),
        "symmetric": any(t.layer.symmetric for gate in gates.values() for t in gate.form.terms),
    }
