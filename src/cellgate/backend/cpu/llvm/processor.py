"""What the code generator needs to know of a processor: its vectors, tiles and caches."""

from __future__ import annotations

from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np

from ....graph import DType
from ....graph.tensor import INT16

# Stands for int8 operands in sign-magnitude form, which take two bytes each: a group of four
# magnitudes is followed by four bytes of 0 or -1 for their signs.
SIGN_MAGNITUDE = np.dtype(np.uint16)


@dataclass(frozen=True, kw_only=True)
class Processor:
    """The defaults are the portable code: plain 128-bit vector IR, for any target."""

    name: str
    triple: str = ""  # this process's, if empty
    cpu: str = "generic"
    features: tuple[str, ...] = ()  # LLVM's names; the processor must have them all
    pointer_bits: int = 64
    bytes: int = 16  # of a vector
    registers: int = 16  # for vectors
    masks_from: int = 16  # the smallest element, in bytes, that has masked loads and stores

    # The matrix product keeps `tile_rows` by `tile_vectors` sums in registers. In integers, `dot`
    # takes a group of `group_bytes` of a row at a time, as elements of type `operand` (or int16).
    tile_rows: int = 4
    tile_vectors: int = 2
    operand: DType = INT16
    group_bytes: int = 4
    matrix_tiles: bool = False  # it has AMX
    slow_halves: bool = False  # widening float16 takes the same execution ports as multiplying
    split_halves: bool = False  # half vectors of float16 widen faster than whole ones
    stage_vectors: int = 1  # how many vectors of cells a recurrent stage works on at once, at most
    float_stage_vectors: int = 1  # the same within one row of floats, whose latencies are longer
    block_rows: int = 48  # rows whose inputs a recurrent layer multiplies at once; sets its scratch
    cache_bytes: int = 1 << 20  # of the cache that a core has to itself

    @property
    def architecture(self) -> str:
        """The architecture of the generated code, which under emulation is not the machine's."""
        name: str = (self.triple or llvm.get_process_triple()).partition("-")[0]
        return "aarch64" if name == "arm64" else name

    @property
    def lanes(self) -> int:
        """How many float32 or int32 elements a vector holds."""
        return self.bytes // 4

    @property
    def converts_halves(self) -> bool:
        """Whether one instruction widens a vector of float16."""
        return not {"f16c", "neon"}.isdisjoint(self.features)

    @property
    def feature_list(self) -> str:
        # Android, Apple and Windows reserve x18, and so does any caller with a shadow call stack.
        aarch64 = self.architecture == "aarch64"
        return ",".join(f"+{feature}" for feature in self.features + ("reserve-x18",) * aarch64)

    @property
    def attributes(self) -> str:
        bits = 8 * self.bytes
        return (
            f'"target-cpu"="{self.cpu}" "target-features"="{self.feature_list}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )
