"""What a session asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ..graph import Array, DType, Graph, Node, Tensor
from ..graph.recording import Tape

Shortcut: TypeAlias = Callable[[Any, list[Any]], list[Any] | None]
Recipe: TypeAlias = Callable[[Sequence[int]], Shortcut | None]


@dataclass(frozen=True)
class Options:
    device: str | int | None = None
    threads: int | None = None
    float16: bool = False  # store float weights as float16, where the backend can
    # By a layer's name and an axis of its input: whether a stream may cut that into chunks, so that
    # rounding must not depend on where it starts. The first answer takes time to find.
    may_be_chunked: Callable[[str, int], bool] = lambda name, axis: True


@dataclass(frozen=True, kw_only=True)
class BlockLoop:
    """One call that works through `count` rows in `blocks` blocks of nearly equal lengths.

    The rows are either consecutive chunks of one stream, whose state passes from block to block, or
    a chunk each of many streams. Then the state is a `bytes` object for each stream, which holds
    its arrays one after another.
    """

    count: int
    blocks: int
    shortcuts: Mapping[int, Shortcut]  # those of plans, by the length of a block
    inputs: Sequence[Tensor]  # of one row, as are the next three
    outputs: Sequence[Tensor]
    state: Sequence[Tensor]
    new_state: Sequence[Tensor]
    stacked: Sequence[bool]  # whether an input has a value for each row, or one for all
    controls: Mapping[int, int]  # as in `Plan.shortcut`
    preallocated: bool = False  # arrays for the outputs follow the inputs, and none are returned
    # For many streams: which of the plans' outputs each array of the new state is, and how many
    # threads take blocks. With one, the plans themselves use the session's threads.
    state_outputs: Sequence[int] | None = None
    threads: int = 1


class Plan(ABC):
    """Runs one graph at one set of shapes. Calls from many threads at once are safe."""

    @abstractmethod
    def run(self, arrays: Sequence[Any], kept: int) -> list[Any]:
        """New arrays for the graph's outputs, from row-major arrays of exactly its input types.

        The last `kept` outputs are a stream's state: they only come back here, or go through
        `Backend.to_host`, so they may stay on the device.
        """

    def advance(self, arrays: Sequence[Any], state: list[Any], kept: int) -> list[Any]:
        """`run`, giving the user's outputs. Only on success do the kept ones replace `state`."""
        outputs = self.run(arrays, kept)
        if kept:
            state[:] = outputs[-kept:]
            del outputs[-kept:]
        return outputs

    def shortcut(self, state: int, kept: int, controls: Mapping[int, int]) -> Shortcut | None:
        """A faster `run` that does its own checking, if the backend has one.

        It takes the user's array or tuple of arrays, and a list with the last `state` inputs. It
        returns None unless all are as `run` needs them and the inputs at the positions in
        `controls` have those values. Otherwise it puts the kept outputs in the list.
        """
        return None

    def layer_times(self, arrays: Sequence[Any]) -> dict[str, float] | None:
        """Seconds that each layer takes in one run on NumPy arrays, if the device has a clock."""
        return None

    def recipe(self, tape: Tape, state: int, kept: int, controls: Mapping[int, int]) -> Recipe:
        """For a plan made from a tape's inputs: from other inputs to the `shortcut` that planning
        them would give, or to None if it would take another path. See `Backend.replays`."""
        raise NotImplementedError


class Backend(ABC):
    """One is made for each session, and holds that session's packed weights."""

    name: ClassVar[str]
    replays: ClassVar[bool] = False  # its plans give recipes, and it runs `PlannedConstant` layers

    def __init__(self, options: Options) -> None:
        """Raises `DeviceError`, saying what to do, if this machine cannot run the backend."""
        self.options = options

    @property
    @abstractmethod
    def description(self) -> str:
        """The device and instruction set, for people."""

    @classmethod
    def unsupported(cls, node: Node) -> Iterator[str]:
        """Why a valid node cannot run here. This reads no data and needs no device."""
        return iter(())

    def optimize(self, graph: Graph) -> Graph:
        """Rewrite a graph that is to run here alone, once, before its nodes are prepared."""
        return graph

    @abstractmethod
    def prepare(self, node: Node) -> Any:
        """Pack a node's weights and compile its kernels, for any lengths of its free axes.

        The result also serves a recurrent node whose initial state is later given or left out.
        """

    @abstractmethod
    def plan(self, graph: Graph, prepared: Mapping[str, Any]) -> Plan:
        """For a bound graph, given what `prepare` gave for each node's name. Compiles nothing."""

    def block_loop(self, loop: BlockLoop) -> Shortcut | None:
        """The loop as one native function, if the backend has one. See `Plan.shortcut`.

        It raises `InputError` if a kernel refuses a value, without saying in which row.
        """
        return None

    def owns(self, array: object) -> bool:
        """Whether this is an array on the backend's kind of device."""
        return False

    def adopt(self, array: Any, accepted: Callable[[DType], DType]) -> Any:
        """An array that it owns as plans take it, with `shape`, `size` and a NumPy `dtype`.

        `accepted` gives the type that an array of some type should be converted to.
        """
        return array

    def to_host(self, array: Any) -> Array:
        """A NumPy copy of an array that a plan returned."""
        return np.array(array)
