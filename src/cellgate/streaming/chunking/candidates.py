"""The axes of the inputs that could be time, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from ...graph import Graph, Tensor
from ...graph.layers import Conv
from ...passes.axes.usage import AxisUsage, main_input
from .refusals import UnclearTimeError


@dataclass(frozen=True, eq=False)
class AxisGroup:
    """Axes of different inputs that meet, and so are time together or not at all."""

    usages: tuple[AxisUsage, ...]

    @property
    def main(self) -> AxisUsage:
        x = main_input(usage.input for usage in self.usages)
        return next(usage for usage in self.usages if usage.input is x)

    @property
    def recurrent(self) -> bool:
        return any(usage.recurrent for usage in self.usages)

    @property
    def mixed(self) -> bool:
        return any(usage.mixed for usage in self.usages)

    @property
    def features(self) -> bool:
        return any(usage.features for usage in self.usages)

    def precedes(self, other: AxisGroup) -> bool:
        return self.main.input is other.main.input and self.main.axis < other.main.axis


def axis_groups(graph: Graph) -> list[AxisGroup]:
    """Group every axis of the inputs that can be longer than 1."""
    groups: list[AxisGroup] = []
    for x in graph.inputs:
        for axis in (axis for axis, n in enumerate(x.shape) if n not in (0, 1)):
            usage = AxisUsage(graph, x, axis)
            others = (g for g in groups if all(each.input is not x for each in g.usages))
            met = [group for group in others if any(map(usage.meets, group.usages))]
            joined = AxisGroup((*(each for group in met for each in group.usages), usage))
            groups = [*(group for group in groups if group not in met), joined]
    return groups


def group_of(groups: Sequence[AxisGroup], x: Tensor, axis: int) -> AxisGroup:
    for group in groups:
        if any(usage.input is x and usage.axis == axis for usage in group.usages):
            return group
    raise InputError(f"axis {axis} of input {x.name!r} is empty")


def candidates(groups: Sequence[AxisGroup]) -> list[AxisGroup]:
    """Return the axes along which the model computes, other than features.

    A fixed axis is no candidate if a free one comes before it, or has a recurrent layer.
    """
    found = [g for g in groups if g.recurrent or (g.mixed and not g.features)]
    free = [group for group in found if group.main.is_free]
    return [
        group
        for group in found
        if group in free or not any(f.recurrent or f.precedes(group) for f in free)
    ]


def chosen(
    groups: Sequence[AxisGroup], streaming: Sequence[AxisGroup], refused: Sequence[AxisGroup]
) -> AxisGroup:
    """Return the one candidate that can be time, given which of them have a stream.

    An axis with a recurrent layer goes before one without. Layouts put time before other axes, so
    an earlier axis that could also be time is a rival. Raises `UnclearTimeError` if there is one.
    """
    best, *rivals = [group for group in streaming if group.recurrent] or streaming
    main = best.main

    def is_rival(group: AxisGroup) -> bool:
        if group in refused and group.recurrent and not best.recurrent:
            return True
        if group.features or not group.precedes(best):
            return False
        if group in refused:
            return group.recurrent or group.main.unrolled or not best.recurrent
        # An axis along which nothing happens is time if `best` runs within each frame.
        return group in streaming or (group.main.axis > 0 and group.main.is_free >= main.is_free)

    rivals += [group for group in groups if group not in (best, *rivals) and is_rival(group)]
    axes = [group.main.axis for group in (best, *rivals)]
    if not main.is_free and not _convolves_one_channel(main.graph):
        axes += [axis for axis in range(1, main.axis) if main.input.shape[axis] == 1]  # one frame
    if len(axes) > 1:
        raise UnclearTimeError(main.input, sorted(axes))
    return best


def _convolves_one_channel(graph: Graph) -> bool:
    """Whether a unit axis of the input is explained as the channel of an image or a waveform."""
    return any(isinstance(n.layer, Conv) and n.operands[0].shape[-1] == 1 for n in graph.nodes)
