"""Kernels, calls to them, and operations, which turn a node into calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ...graph import Array, DType, Node, Tensor
from .code import Code, Symbolic


@dataclass(frozen=True)
class Kernel(ABC):
    """A program's structure, without sizes or weights. Its `repr` is its key in every cache.

    A call of a kernel is a parallel loop over *items*: tasks of a thread pool on a CPU, and
    work-groups on a GPU.
    """

    @abstractmethod
    def signature(self) -> dict[str, DType | None]:
        """The arguments by name: a buffer's element type, or None for an integer."""

    @abstractmethod
    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        """Write the work of one item. Items are independent, and run in any order or at once."""


@dataclass(frozen=True, eq=False)
class Scratch:
    """Uninitialized workspace that lives for the calls of one node."""

    size: int  # bytes


@dataclass(frozen=True)
class Part:
    """A pointer into a tensor, `offset` elements from its start."""

    tensor: Tensor
    offset: int


# An array is a constant: a backend keeps one copy of it for as long as the array itself lives.
Argument: TypeAlias = Tensor | Part | Scratch | Array | int | None


class Branch(NamedTuple):
    """Marks the call before a loop's body, or the body's last call. See `control_flow.py`."""

    opens: bool
    trips: int | None  # None if data ends the loop


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel launch: its arguments, and how many items it has."""

    kernel: Kernel
    args: Mapping[str, Argument]
    items: int
    work: int = 0  # vector instructions in all, roughly; it sets the thread count
    branch: Branch | None = None


class Operation(ABC):
    """A node made ready for any lengths: its kernels chosen and its constants packed."""

    kernels: Sequence[Kernel]  # every kernel that `calls` may use, so all are compiled ahead

    @abstractmethod
    def calls(self, node: Node) -> list[Call]:
        """The calls, in order, that compute the node once its lengths are known."""


class StridedOperation(Operation):
    """An operation that can write its first output straight into a concatenation along the last
    axis."""

    @abstractmethod
    def calls_into(self, node: Node, target: Part) -> list[Call]:
        """As `calls`, with each row of that output in a row of the target, from its offset on."""

    def calls(self, node: Node) -> list[Call]:
        return self.calls_into(node, Part(node.outputs[0], 0))
