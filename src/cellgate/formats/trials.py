"""Trial runs of a graph beside the framework that it was read from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .. import reference
from ..errors import InputError, UnsupportedError
from ..graph import Array, Graph, Size
from ..passes.axes.request import Request, refusal

Framework = Callable[[Mapping[str, Array]], Sequence[Array]]  # from inputs by name to outputs

# These are relative to the largest output. The loosest is for a framework that computes in 16 bits.
_TOLERANCES = (1e-3, 1e-2, 0.05)
_LONG_TRIAL = 67


def disagreements(
    graph: Graph,
    arrays: Mapping[str, Array],
    theirs: Sequence[Array],
    tolerance: float = _TOLERANCES[-1],
    integers: bool = False,
) -> list[str]:
    """The names of the outputs that differ from `theirs`.

    None do if the graph refuses the inputs.
    """
    try:
        ours = reference.outputs(graph, arrays)
    except InputError:
        return []
    outputs = zip(graph.output_names, ours, theirs, strict=True)
    return [name for name, a, b in outputs if a.shape != b.shape or _far(a, b, tolerance, integers)]


def _far(ours: Array, theirs: Array, tolerance: float, integers: bool) -> bool:
    """Whether two arrays differ by more than rounding can explain.

    A near tie can change an index by any amount. So integer arrays count only with `integers`, and
    only if most of their elements differ.
    """
    if ours.dtype.kind != "f":
        return integers and 2 * int((ours != theirs).sum()) > ours.size
    finite = np.isfinite(theirs)
    error, size = np.abs(ours[finite] - theirs[finite]), np.abs(theirs[finite])
    return not error.max(initial=0) <= tolerance * size.max(initial=1e-3)  # true for NaN


def _tolerance(graph: Graph, example: Mapping[str, Array], framework: Framework) -> float:
    """The tightest tolerance that the example meets with a margin of ten."""
    theirs = framework(example)
    met = (n for n in _TOLERANCES[:-1] if not disagreements(graph, example, theirs, n / 10))
    return next(met, _TOLERANCES[-1])


def check_agreement(
    graph: Graph, example: Mapping[str, Array], framework: Framework, integers: bool = False
) -> None:
    """Refuse a graph whose result at the example's shapes is not the framework's."""
    arrays = _varied(example)
    try:
        theirs = framework(arrays)
    except Exception:  # the module needs the example's own values
        arrays, theirs = dict(example), framework(example)
    if wrong := disagreements(graph, arrays, theirs, integers=integers):
        raise UnsupportedError(f"outputs {wrong} differ from the module's own")


def _varied(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Add noise to each float array of one value, since zeros or ones hide most differences."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(x + random.random(x.shape), x.dtype)
        if x.dtype.kind == "f" and len(np.unique(x)) == 1
        else x
        for name, x in arrays.items()
    }


def check_freed(
    traced: Graph,
    prepared: Graph,
    free: Request,
    example: Mapping[str, Array],
    framework: Framework,
) -> None:
    """Refuse a request for free axes if the framework's result differs at another length.

    A trial proves nothing about the lengths that it leaves out, so it never frees an axis itself.
    """
    lengths = {
        new: old
        for before, after in zip(traced.inputs, prepared.inputs, strict=True)
        for old, new in zip(before.shape, after.shape, strict=True)
        if free and isinstance(old, int) and isinstance(new, Size)
    }
    tolerance = _tolerance(prepared, example, framework) if lengths else 0

    def differs(size: Size, count: int) -> bool:
        arrays, picks = dict(example), np.random.default_rng(0).integers(lengths[size], size=count)
        for x in prepared.inputs:
            for axis in (axis for axis, dim in enumerate(x.shape) if dim == size):
                arrays[x.name] = arrays[x.name].take(picks, axis)
        arrays = _varied(arrays)
        try:
            theirs = framework(arrays)
        except Exception:  # the framework does not take this length either
            return False
        return bool(disagreements(prepared, arrays, theirs, tolerance))

    for size, n in lengths.items():
        for count in (n + 1, max(2 * n + 3, _LONG_TRIAL)):
            if differs(size, count):
                raise refusal(
                    " and ".join(sorted(free)),
                    f"the code uses the length of {size} as a number, and at {count} its result "
                    f"is not that of the layers that were traced at {n}",
                )
