"""Atomic operations on machine words, in LLVM IR."""

from __future__ import annotations

from ....arithmetic.primitives import Value
from ....graph.tensor import BOOL
from ...kernels.code import Buffer, Symbolic
from ..llvm import ir
from ..llvm.code import LlvmCode
from ..llvm.values import typed


def read(code: LlvmCode, word: Buffer) -> Symbolic:
    kind = ir.type_name(word.dtype)
    return code.emit(f"load atomic {kind}, ptr {word.text} seq_cst, align 8", word.dtype)


def write(code: LlvmCode, word: Buffer, value: Value) -> None:
    """Whoever reads the value also sees all that this thread wrote before it."""
    code.writer.do(f"store atomic {typed(code.index(value))}, ptr {word.text} release, align 8")


def fence(code: LlvmCode) -> None:
    """No read after this moves ahead of a write before it."""
    code.writer.do("fence seq_cst")


def fetch_add(code: LlvmCode, word: Buffer, value: Symbolic) -> Symbolic:
    return code.emit(f"atomicrmw add ptr {word.text}, {typed(value)} seq_cst", word.dtype)


def exchange(code: LlvmCode, word: Buffer, value: Symbolic) -> Symbolic:
    return code.emit(f"atomicrmw xchg ptr {word.text}, {typed(value)} seq_cst", word.dtype)


def swap_if(code: LlvmCode, word: Buffer, old: Value, new: Value) -> Symbolic:
    """Compare and swap. It reads first, so that a failure does not take the cache line."""
    swapped = code.variable(code.literal(False, BOOL))
    with code.when(read(code, word) == code.index(old)):
        operands = f"{typed(code.index(old))}, {typed(code.index(new))}"
        pair = code.writer.value(f"cmpxchg ptr {word.text}, {operands} seq_cst seq_cst")
        swapped.set(code.emit(f"extractvalue {{{ir.type_name(word.dtype)}, i1}} {pair}, 1", BOOL))
    return swapped.get()
