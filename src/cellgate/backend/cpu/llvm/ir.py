"""LLVM IR as text: types, functions, blocks and instructions. Nothing here knows of lanes."""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ....graph import DType


def element_type(dtype: DType) -> str:
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


@functools.cache
def type_name(dtype: DType, width: int = 1) -> str:
    return element_type(dtype) if width == 1 else f"<{width} x {element_type(dtype)}>"


def suffix(dtype: DType, width: int = 1) -> str:
    """How an overloaded intrinsic's name spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else element_type(dtype)
    return element if width == 1 else f"v{width}{element}"


def literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


@functools.cache
def vector_literal(numbers: tuple[Any, ...], dtype: DType) -> str:
    element = element_type(dtype)
    return f"<{', '.join(f'{element} {literal(number, dtype)}' for number in numbers)}>"


class Writer:
    """One module. Instructions go to the end of the function that is open."""

    def __init__(self, attributes: str) -> None:
        self.attributes = attributes
        self.lines: list[str] = []
        self.defined: set[str] = set()
        self._entry: list[str] = []
        self._functions: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()

    def fresh(self, hint: str = "v") -> str:
        return f"{hint}.{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def interleave(
        self, main: Callable[[], None], others: Sequence[Callable[[], None]], widest_gap: int
    ) -> None:
        """Write `main`, with the `others` spread evenly between its last vector instructions.

        They are at most `widest_gap` bits of vector arithmetic apart. Neither side may use a value
        of the other. Nothing is put inside a branch or a loop of `main`.
        """
        outer, self.lines = self.lines, []
        main()
        lines, self.lines = self.lines, outer
        costs = [_vector_bits(line) for line in lines]
        left, nesting, waiting = sum(costs), 0, list(others)
        gap = min(left // len(others), widest_gap)
        for line, cost in zip(lines, costs, strict=True):
            nesting += line.startswith(("then.", "test."))
            while waiting and not nesting and left <= gap * len(waiting):
                # This emits only a label, which LLVM's scheduler moves no instruction across.
                self.call("void", "llvm.codeview.annotation", "metadata !{}")
                waiting.pop(0)()
            nesting -= line.startswith("done.")
            self.lines.append(line)
            left -= cost
        for write in waiting:
            write()

    def stack(self, size: int, alignment: int) -> str:
        name = f"%{self.fresh('slot')}"
        self._entry.append(f"  {name} = alloca [{size} x i8], align {alignment}")
        return name

    def call(self, result: str, function: str, *typed: str, signature: str = "") -> str:
        """Call by name with "type value" arguments, declaring the function if it is not ours."""
        if function not in self.defined and function not in self._declarations:
            types = signature or ", ".join(map(_type_of, typed))
            self._declarations[function] = f"declare {result} @{function}({types})"
        prototype = f"{result} ({signature})" if signature else result
        instruction = f"call {prototype} @{function}({', '.join(typed)})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.value(instruction)

    @contextmanager
    def function(
        self, name: str, parameters: Sequence[str], result: str = "void", kind: str = "internal"
    ) -> Iterator[None]:
        """Define an "external", "internal" or "inline" function, even in the middle of another.

        The body ends with its own `ret` unless the result is void.
        """
        outer = self.lines, self._entry
        self.lines, self._entry = [], []
        self.defined.add(name)
        yield
        linkage = "" if kind == "external" else "internal "
        inlining = {"external": "", "internal": " noinline", "inline": " alwaysinline"}[kind]
        head = f"define {linkage}{result} @{name}({', '.join(parameters)}){inlining} #0 {{"
        ending = ["  ret void"] * (result == "void")
        self._functions.append("\n".join([head, "entry:", *self._entry, *self.lines, *ending, "}"]))
        self.lines, self._entry = outer

    def text(self) -> str:
        attributes = f"attributes #0 = {{ nounwind {self.attributes} }}"
        return "\n\n".join([*self._functions, *self._declarations.values(), attributes]) + "\n"


def _vector_bits(line: str) -> int:
    """The width of an instruction's first operand, if it does arithmetic on vectors."""
    found = re.search(r"= (\w+) .*?<(\d+) x (?:i(\d+)|float)>", line)
    if not found or found[1] in ("load", "bitcast", "shufflevector", "insertelement", "freeze"):
        return 0
    return int(found[2]) * int(found[3] or 32)


def _type_of(typed: str) -> str:
    return typed[: typed.index(">") + 1] if typed[0] == "<" else typed.split(" ", 1)[0]
