"""Guards for a `squeeze()` without axes, when the tensor has a free axis.

The source drops such an axis when its length is 1, but a graph's tensors have a fixed rank. Often
that changes only the result's shape, as in `head(h.squeeze())`. Where a later operator counts axes,
as in `y.squeeze().softmax(0)`, it changes the values. So the source is run at length 1, and a graph
that gives other values refuses that length.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from .. import passes, reference
from ..errors import Error
from ..graph import Array, Dim, Graph, Size, Tensor, dims
from ..graph.layers import Convert, Elementwise
from .guards import with_guards
from .trials import Framework

Shapes = Mapping[str, tuple[int, ...]]  # of inputs, by name
Squeezed = Mapping[Tensor, Sequence[Dim]]  # each result of a squeeze, and the free lengths in it

_USUAL = 23  # the trial length of an axis that has no example
_MOST_LENGTHS, _LONGEST = 3, 2**16


def guarded(graph: Graph, squeezed: Squeezed, source: Framework) -> Graph:
    """The graph, with a guard against each length at which it would differ from the source."""
    if not ranks_matter(graph, squeezed):
        return graph
    return with_guards(graph, _guards(graph, squeezed, source))


def _guards(graph: Graph, squeezed: Squeezed, source: Framework) -> Iterator[tuple[Dim, str]]:
    names = {s.name for x in graph.inputs for n in x.shape for s in dims.symbols(n)}
    free = (n for kept in squeezed.values() for n in kept)
    lengths = [n for n in dict.fromkeys(free) if {s.name for s in dims.symbols(n)} <= names]
    if len(lengths) > _MOST_LENGTHS:  # there are too many combinations to try
        yield from (_guard([n], []) for n in lengths)
        return
    prepared = passes.prepare(graph)
    for ones in _subsets(lengths):
        if not _agrees(prepared, _example(graph, ones), source):
            yield _guard(ones, [n for n in lengths if n not in ones])


def _guard(ones: Sequence[Dim], others: Sequence[Dim]) -> tuple[Dim, str]:
    """Refuses the inputs at which all of `ones` are 1, and none of `others` is."""
    exactly = [*(dims.equal(n, 1) for n in ones), *(1 - dims.equal(n, 1) for n in others)]
    return 1 - dims.product(exactly), (
        f"the model's squeeze() drops the axis of {' and '.join(map(str, ones))} at length 1, and "
        "then computes something else; name the axes that it is meant to drop"
    )


def by_reading(read: Callable[[Shapes], Graph]) -> Framework:
    """Run a file as its own reference.

    `read` translates it for fixed shapes, where no rank is in doubt.
    """
    return lambda arrays: reference.outputs(
        passes.prepare(read({name: array.shape for name, array in arrays.items()})), arrays
    )


def ranks_matter(graph: Graph, tensors: Iterable[Tensor]) -> bool:
    """Whether any layer after these tensors depends on the positions of their axes."""
    reached = set(tensors)
    for node in graph.nodes if reached else ():
        if not reached.isdisjoint(node.operands):
            pointwise = isinstance(node.layer, Elementwise | Convert)
            if not pointwise or any(x not in reached and x.size != 1 for x in node.operands):
                return True
            reached.update(node.outputs)
    return False


def _subsets(lengths: Sequence[Dim]) -> Iterator[Sequence[Dim]]:
    for count in range(len(lengths)):
        yield from itertools.combinations(lengths, count + 1)


def _example(graph: Graph, ones: Sequence[Dim]) -> dict[str, Array]:
    """Random inputs with the longest axes at which these lengths are 1, or {} if there are none."""
    free = [n.symbol for x in graph.inputs for n in x.shape if isinstance(n, Size) and n.symbol]
    values = {s.name: max(s.usual or _USUAL, 2) for s in free}
    for n in ones:
        for name in sorted(s.name for s in dims.symbols(n)):
            low, high = 1, _LONGEST
            while low < high:
                middle = (low + high + 1) // 2
                short = dims.known(dims.substitute(n, values | {name: middle})) <= 1
                low, high = (middle, high) if short else (low, middle - 1)
            values[name] = low
    if any(dims.substitute(n, values) != 1 for n in ones):
        return {}
    random = np.random.default_rng(0)
    # Cast to integers these are 0 and 1, which are valid as ids and as masks.
    return {
        x.name: random.uniform(0.1, 1.9, [dims.known(dims.substitute(n, values)) for n in x.shape])
        .astype(x.dtype)
        for x in graph.inputs
    }  # fmt: skip


def _agrees(graph: Graph, arrays: Mapping[str, Array], source: Framework) -> bool:
    """Whether both give the same values. A trial that cannot be run counts as a disagreement."""
    if not arrays:
        return False
    try:
        pairs = list(zip(reference.outputs(graph, arrays), source(arrays), strict=True))
    except (Error, ValueError, IndexError, RuntimeError):
        return False
    return all(
        a.squeeze().shape == b.squeeze().shape
        and np.allclose(a.squeeze(), b.squeeze(), 1e-4, 1e-5, equal_nan=True)
        for a, b in pairs
    )
