"""The expressions of a custom cell, and their schedule as products and stages.

A stage can use a matrix product or a row sum only after an earlier stage has finished its operand.
Everything else is computed in the first stage that needs it, and stored if a later one does too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..arithmetic.cell import Product
from ..arithmetic.custom import CustomCell, Equations, Instruction
from ..arithmetic.functions import FUNCTIONS

_MOST_TERMS = 400


class NoCell(Exception):
    """The loop's body does not have the form of a cell."""


def need(condition: object) -> None:
    """Give up on making a cell unless the condition holds."""
    if not condition:
        raise NoCell


class Term(NamedTuple):
    """A node of a step's expression graph, which has one value in each lane."""

    function: str  # as in `Instruction`, or "sum"
    operands: tuple[int, ...]
    name: str  # of what is read, if it is not computed
    scalar: bool  # the same for all the cells of a row
    ready: int  # the first stage that can have it


class Terms(list[Term]):
    """Terms are referred to by their index. Each comes after its operands, and occurs only once."""

    def read(self, function: str, name: str, scalar: bool = False) -> int:
        return self._number(Term(function, (), name, scalar, 0))

    def product(self, source: int | None, block: int) -> int:
        """One block of the product of a term, or of the step's input, with its matrices."""
        if source is None:
            return self.read("input", _target(source, block))
        ready = 0 if self[source].function == "get" else self[source].ready + 1
        return self._number(Term("product", (source,), _target(source, block), False, ready))

    def apply(self, function: str, *operands: int) -> int:
        ready = max(self[i].ready for i in operands)
        scalar = all(self[i].scalar for i in operands)
        if function != "sum":
            return self._number(Term(function, operands, "", scalar, ready))
        need(not scalar)
        return self._number(Term(function, operands, f"sum {operands[0]}", True, ready + 1))

    def _number(self, term: Term) -> int:
        if term not in self:
            need(len(self) < _MOST_TERMS)
            self.append(term)
        return self.index(term)


def _target(source: int | None, block: int) -> str:
    return f"{'input' if source is None else f'product {source}'}.{block}"


def scheduled(
    terms: Terms, states: Sequence[str], results: Sequence[int], blocks: Mapping[int | None, int]
) -> tuple[CustomCell, list[int]]:
    """The cell, and the term that each of its `Product` phases multiplies.

    `results` are the new states and then perhaps the step's output. `blocks` says how many targets
    the product of each term has, and under None the product of the input.
    """
    last = max(term.ready for term in terms)
    final = dict(zip(states, results, strict=False))
    output = next((name for name, i in final.items() if i == results[-1]), "output")
    final[output] = results[-1]
    stage_of = {t.operands[0]: t.ready for t in terms if t.function == "product"}
    sums: list[dict[str, int]] = [{} for _ in range(last + 1)]
    for term in (term for term in terms if term.function == "sum"):
        sums[term.ready - 1][term.name] = term.operands[0]
    sets: list[dict[str, int]] = [*({} for _ in range(last)), final]
    for source, stage in stage_of.items():
        if stage:
            sets[stage - 1][_vector(source)] = source

    first: dict[int, int] = {}  # the stage that computes each stored term
    used: list[list[int]] = []  # the terms that each stage computes or reads, in order
    for stage in range(last + 1):
        wanted = {*sets[stage].values(), *sums[stage].values()}
        for i in reversed(range(len(terms))):
            if i not in wanted:
                continue
            term = terms[i]
            if term.function == "sum" and any(term.ready <= s <= stage for s in stage_of.values()):
                raise NoCell  # kernels do not keep a sum while they multiply
            if _is_stored(term) and first.setdefault(i, stage) < stage:
                sets[first[i]][_vector(i)] = i
            elif not term.name:
                wanted.update(term.operands)
        used.append(sorted(wanted))

    def instruction(i: int, stage: int) -> Instruction:
        term = terms[i]
        if first.get(i, stage) < stage:
            return Instruction("get", name=_vector(i))
        if term.name:
            return Instruction("get" if term.function == "sum" else term.function, name=term.name)
        return Instruction(term.function, tuple(map(used[stage].index, term.operands)))

    def targets(source: int | None) -> tuple[str, ...]:
        return tuple(_target(source, block) for block in range(blocks[source]))

    program: list[Product | Equations] = []
    sources = sorted(stage_of, key=stage_of.__getitem__)
    for stage, numbers in enumerate(used):
        program += [
            Product(_vector(i) if stage else terms[i].name, targets(i))
            for i in sources
            if stage_of[i] == stage
        ]
        written, summed = (
            tuple((name, numbers.index(i)) for name, i in each[stage].items())
            for each in (sets, sums)
        )
        program.append(Equations(tuple(instruction(i, stage) for i in numbers), written, summed))
    cell = CustomCell(
        program=tuple(program), input_blocks=targets(None), state_names=tuple(states), output=output
    )
    return cell, sources


def _vector(term: int) -> str:
    return f"term {term}"


def _is_stored(term: Term) -> bool:
    """Whether it passes between stages as a vector. Numbers and bools are computed again."""
    return not term.name and not term.scalar and FUNCTIONS[term.function].result != "bool"
