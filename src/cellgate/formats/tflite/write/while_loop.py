"""Writes a `Scan`, or any other loop of a fixed length, as WHILE."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ....graph import Node, Tensor, compose, dims, replay
from ....graph.layers import Gather, Layer
from ....graph.scan import Scan
from .emitter import Emitter, LayerWriter, PendingOperator, PendingSubgraph, ints, number


def write_while(
    w: Emitter,
    steps: int,
    inputs: tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]],
    step: Callable[[Emitter, list[Tensor]], Sequence[Tensor]],
    *,
    axis: int = 0,
    conditional: bool = False,
) -> list[Tensor]:
    """Emit a loop, whose inputs, body and outputs are arranged as those of a `Scan`.

    `inputs` is the initial state, the sequences and the loop invariants. The steps are on `axis` of
    the sequences and of the stacked results.
    """
    (starts, sequences, invariants), carried = inputs, len(inputs[0])
    if steps == 1 and not conditional:
        made = step(w, [*starts, *(compose.squeeze(w, x, axis) for x in sequences), *invariants])
        return [*made[:carried], *(compose.unsqueeze(w, y, axis) for y in made[carried:])]
    test, body = w.inner(), w.inner()
    counter, state, unchanged, seen = (
        ints(0).like(()),
        *([x.like(x.shape) for x in xs] for xs in inputs),
    )
    items = [_at_step(body, x, axis, counter) for x in unchanged]
    made = step(body, [*state, *items, *seen])

    # WHILE carries the stacked results too, and each trip overwrites its own step of them.
    ends, stacks = list(made[:carried]), []
    for y in made[carried:]:
        item = compose.unsqueeze(body, y, axis)
        stacks.append(y.like((*y.shape[:axis], steps, *y.shape[axis:])))
        update = [stacks[-1], item, _step_start(body, item, axis, counter)]
        ends.append(body.op("DYNAMIC_UPDATE_SLICE", update, y.like(stacks[-1].shape)))
    empty = [
        w.op("BROADCAST_TO", [number(y.zero_point, y), ints(y.shape)], y.like(y.shape))
        for y in stacks
    ]
    inside = [counter, *state, *stacks, *unchanged, *seen]
    for i, y in enumerate(ends):  # each output of the body needs a tensor of its own
        if y.data is not None or y in (*inside, *ends[:i]):
            ends[i] = body.op("BROADCAST_TO", [y, ints(y.shape)], y.like(y.shape))

    before, after = ([x.like(x.shape) for x in inside] for _ in range(2))
    going = compose.apply(test, "less", before[0], steps)
    if conditional:
        going = compose.apply(test, "and", going, compose.reshape(test, before[1], ()))
    advanced = [compose.apply(body, "add", counter, 1), *ends, *unchanged, *seen]
    subgraphs = {
        "condition": PendingSubgraph(test, before, [going]),
        "body": PendingSubgraph(body, inside, advanced),
    }
    operands = [ints(0), *starts, *empty, *sequences, *invariants]
    w.operators.append(PendingOperator("WHILE", operands, after, subgraphs))
    return after[1 : 1 + len(ends)]


def _at_step(w: Emitter, x: Tensor, axis: int, step: Tensor) -> Tensor:
    """One step of a sequence. Micro cannot gather int16 or bool, but it can slice them."""
    if w.has("GATHER", x.dtype):
        return w.one(Gather(axis=axis, from_end=False), x, step)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    item = w.op("SLICE", [x, _step_start(w, x, axis, step), ints(shape)], x.like(shape))
    return compose.squeeze(w, item, axis)


def _step_start(w: Emitter, x: Tensor, axis: int, step: Tensor) -> Tensor:
    """The index of the first element of a step."""
    return compose.apply(w, "multiply", ints([a == axis for a in range(x.rank)]), step)


def _scan(w: Emitter, scan: Scan, node: Node) -> Sequence[Tensor]:
    def step(inner: Emitter, given: list[Tensor]) -> list[Tensor]:
        new = dict(zip(scan.body.inputs, given, strict=True))
        replay(inner, scan.body.nodes, new)
        return [new.get(y, y) for y in scan.body.outputs]

    inputs = scan.groups(node.operands)
    return write_while(w, dims.known(scan.steps), inputs, step, conditional=scan.conditional)


WRITERS: dict[type[Layer], LayerWriter] = {Scan: _scan}
