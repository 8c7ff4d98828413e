"""PTX instructions as functions in both dialects, and the `Code` that uses them."""

from __future__ import annotations

import functools
import math

from ....arithmetic.primitives import Value
from ....arithmetic.reductions import combined
from ....graph.tensor import FLOAT32, INT16, INT32
from ...kernels.code import Buffer, Combine, Symbolic
from ..kernels import tables
from ..kernels.code import GpuCode, element_type, variable_type

WARP = 32


def _mma(name: str, depth: int, types: str, vector: str, constraint: str) -> str:
    scalar, sums = vector[:-1], ", ".join(f'"+{constraint}"({c})' for c in "xyzw")
    return f"""
{vector} mma_{name}(uint4 a, uint2 b, {vector} c) {{
    {scalar} x = c.x, y = c.y, z = c.z, w = c.w;
    __asm__ volatile("mma.sync.aligned.m16n8k{depth}.row.col.{types} "
        "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
        : {sums} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return make_{vector}(x, y, z, w);
}}"""


def _pure(result: str, name: str, instruction: str, *operands: str, last: str = "") -> str:
    constraints = {"float": "f", "uint": "r"}
    parameters = ", ".join(f"{kind} a{i}" for i, kind in enumerate(operands))
    places = ", ".join(f"%{i}" for i in range(len(operands) + 1))
    inputs = ", ".join(f'"{constraints[kind]}"(a{i})' for i, kind in enumerate(operands))
    return f"""
{result} {name}({parameters}) {{
    {result} r;
    __asm__("{instruction} {places}{last};" : "={constraints[result]}"(r) : {inputs});
    return r;
}}"""


def _post(bits: int, kind: str, constraint: str) -> str:
    return f"""
void post{bits}(global void *to, {kind} x, int wanted) {{
    __asm__ volatile("{{ .reg .pred p; setp.ne.s32 p, %2, 0; "
        "@p st.relaxed.gpu.global.b{bits} [%0], %1; }}"
        :: "l"(to), "{constraint}"(x), "r"(wanted) : "memory");
}}"""


def _copy(name: str, size: int, cache: str) -> str:
    return f"""
void {name}(local void *to, global const void *from, int wanted) {{
    __asm__ volatile("cp.async.{cache}.shared.global [%0], [%1], {size}, %2;"
        :: "r"(local_address(to)), "l"(from), "r"(wanted ? {size} : 0) : "memory");
}}"""


# `post` and `peek` go to the cache that all multiprocessors share. `copy` fills shared memory in
# the background, with zeros if the source is not wanted.
PRELUDE = "".join(
    [
        _mma("s8", 32, "s32.s8.s8.s32", "int4", "r"),
        _mma("u8", 32, "s32.s8.u8.s32", "int4", "r"),
        _mma("f16", 16, "f32.f16.f16.f32", "float4", "f"),
        _pure("uint", "pair_f16", "cvt.rn.f16x2.f32", "float", "float"),
        _pure("uint", "permute", "prmt.b32", "uint", "uint", "uint"),
        _pure("uint", "unequal", "lop3.b32", "uint", "uint", "uint", last=", 0x7e"),
        _pure("uint", "any_of", "lop3.b32", "uint", "uint", "uint", last=", 0xfe"),
        _pure("float", "quick_exp2", "ex2.approx.ftz.f32", "float"),
        _pure("float", "quick_inverse", "rcp.approx.ftz.f32", "float"),
        _post(16, "ushort", "h"),
        _post(32, "uint", "r"),
        _post(64, "long", "l"),
        _copy("copy4", 4, "ca"),
        _copy("copy16", 16, "cg"),
        _copy("cached_copy16", 16, "ca"),
        """
uint4 peek128(global const void *from) {
    uint x, y, z, w;
    __asm__ volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from) : "memory");
    return make_uint4(x, y, z, w);
}
long peek64(global const void *from) {
    long x;
    __asm__ volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(x) : "l"(from) : "memory");
    return x;
}
uint read_lane(uint x, int lane) {
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(lane));
    return x;
}
uint lane_ahead(uint x, int lanes) {
    __asm__ volatile("shfl.sync.down.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(lanes));
    return x;
}
#define pin(x) lane_ahead(x, 0)
#define pin_local(pointer) local_pointer(pin(local_address(pointer)))
#define pin_global(pointer) global_pointer( \\
    (ulong)pin((uint)((ulong)(pointer) >> 32)) << 32 | pin((uint)(ulong)(pointer)))
#define prefetch_l2(pointer) __asm__ volatile("prefetch.global.L2 [%0];" :: "l"(pointer))
void pause(int cycles) {
    uint start, now;
    __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(start));
    do __asm__ volatile("mov.u32 %0, %%clock;" : "=r"(now)); while (now - start < cycles);
}
float upper_f16(uint pair) {
    float r;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((ushort)(pair >> 16)));
    return r;
}
#define converge() __asm__ volatile("bar.warp.sync -1;")
#define commit_copies() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define await_copies(left) __asm__ volatile("cp.async.wait_group " #left ";" ::: "memory")
""",
    ]
)

# For thread block clusters, which only CUDA has. `send` writes to the shared memory of one of the
# cluster's blocks, and counts the bytes on an mbarrier there, on which that block waits.
CLUSTER_PRELUDE = """
void start_cluster(local long *barriers) {
    if (get_local_id(0) < 2)
        __asm__ volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
            :: "r"(local_address(barriers + get_local_id(0))) : "memory");
    __asm__ volatile("fence.mbarrier_init.release.cluster; "
        "barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
void expect_bytes(local long *arrivals, int bytes) {
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        :: "r"(local_address(arrivals)), "r"(bytes) : "memory");
}
void await_bytes(local long *arrivals, int parity) {
    __asm__ volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
        "@!p bra again; }" :: "r"(local_address(arrivals)), "r"(parity) : "memory");
}
uint in_block(local void *pointer, int block) {
    uint address;
    __asm__("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address) : "r"(local_address(pointer)), "r"(block));
    return address;
}
void send(local void *to, local long *arrivals, int block, uint2 a) {
    __asm__ volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 "
        "[%0], {%2, %3}, [%1];" :: "r"(in_block(to, block)), "r"(in_block(arrivals, block)),
        "r"(a.x), "r"(a.y) : "memory");
}
void send(local void *to, local long *arrivals, int block, uint2 a, uint2 b) {
    __asm__ volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%2, %3, %4, %5}, [%1];" :: "r"(in_block(to, block)), "r"(in_block(arrivals, block)),
        "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y) : "memory");
}
"""


class NvidiaCode(GpuCode):
    """Activation tables go to shared memory as they are asked for, while `spare` bytes last. They
    are there once the kernel has awaited its copies."""

    index_type = INT32

    def __init__(self, width: int, spare: int = 0) -> None:
        super().__init__(width)
        self._spare = spare
        self._tables: dict[int, Buffer] = {}

    def raw(self, kind: str, expression: str) -> str:
        """A variable of a C type that has no dtype, by name."""
        name = self.name()
        self.line(f"{kind} {name} = {expression};")
        return name

    def pin(self, x: Symbolic) -> Symbolic:
        """The same integer, made opaque so that the compiler keeps it in a register and does not
        rematerialize it in every iteration. The whole warp takes part."""
        return self.define(f"pin({x.text})", x.dtype, x)

    def pin_shared(self, buffer: Buffer) -> Buffer:
        kind = f"local {element_type(buffer.dtype)} *"
        return Buffer(self, self.raw(kind, f"({kind})pin_local({buffer.text})"), buffer.dtype)

    def pin_global(self, buffer: Buffer, bytes_on: Value = 0) -> Buffer:
        kind, place = (
            f"global {element_type(buffer.dtype)} *",
            f"(global char *){buffer.text} + {self.text(bytes_on)}",
        )
        return Buffer(self, self.raw(kind, f"({kind})pin_global({place})"), buffer.dtype)

    def swap_lanes(self, x: Symbolic, mask: int) -> Symbolic:
        """A butterfly shuffle: the value of the lane whose number differs by these bits. The whole
        warp takes part."""
        other = f"(lane ^ {mask}) % {WARP}"
        if x.dtype.itemsize <= 4:
            swapped = f"as_{variable_type(x.dtype)}(read_lane(as_uint({x.text}), {other}))"
            return self.define(swapped, x.dtype, x)
        halves = (f"read_lane(as_uint2({x.text}).{half}, {other})" for half in "xy")
        return self.define(f"as_long(make_uint2({', '.join(halves)}))", x.dtype, x)

    def across(self, combine: Combine, value: Symbolic, columns: int = 1) -> Symbolic:
        """Reduce with shuffles. With `columns`, a power of two up to a warp, only threads that far
        apart are combined."""
        for bit in range(columns.bit_length() - 1, WARP.bit_length() - 1):
            value = combined(self, combine, value, self.swap_lanes(value, 1 << bit))
        if (warps := self.width // WARP) > 1:
            slots = self.shared(
                FLOAT32 if value.dtype.kind == "f" else value.dtype, self.width, "all"
            )
            self.write(slots, self.thread, value)
            self.barrier()
            parts = [self.read(slots, self.thread % columns + WARP * i) for i in range(warps)]
            self.barrier()
            total = functools.reduce(functools.partial(combined, self, combine), parts)
            value = self.cast(total, value.dtype)
        return self.spread(value, self.width if columns > 1 else 1)

    def _activation(self, a: Symbolic, integer_bits: int | None) -> Symbolic:
        own = integer_bits is not None and integer_bits < 2
        start, count = (
            (tables.centre(integer_bits), 1 << 15)
            if own
            else (tables.SHARED_START, tables.SHARED_COUNT)
        )
        table = self._table(start, count)
        if table is None:
            return super()._activation(a, integer_bits)
        magnitude = self.define(f"abs({a.text})", INT32, a)
        if integer_bits is None:  # below zero it is 32767 less the upper value
            upper = self.read(table, magnitude)
            return self.where(a < 0, upper ^ 32767, upper)
        shift = max(integer_bits - 2, 0)
        upper = self.read(table, self.minimum(magnitude, (count - 1) >> shift) << shift)
        if not own:  # entries are even, but for the one that saturates
            upper = self.define(f"2 * {upper.text} - 32768 | {upper.text} & 1", INT16, a)
        return self.define(f"{a.text} < 0 ? -{upper.text} : {upper.text}", INT16, a)

    def _table(self, start: int, count: int) -> Buffer | None:
        """Some of `activations` in shared memory, if there is room."""
        if start not in self._tables and 2 * count <= self._spare:
            self._spare -= 2 * count
            table, name = self.shared(INT16, count, "table").text, self.name("table")
            self._tables[start] = Buffer(self, name, INT16)
            self.prologue += [
                f"for (int i = 8 * get_local_id(0); i < {count}; i += {8 * self.width})",
                f"    copy16({table} + i, activations + {start} + i, 1);",
                f"local short *{name} = (local short *)pin_local({table});",
            ]
        return self._tables.get(start)


class GateCode(NvidiaCode):
    """Code for recurrent cells, whose fast sigmoid and tanh are within 3e-7 of the true ones."""

    def math(self, function: str, *operands: Value) -> Symbolic:
        if function not in ("sigmoid", "tanh"):
            return super().math(function, *operands)
        scaled = operands[0] * (-math.log2(math.e) * (2 if function == "tanh" else 1))
        logistic = f"quick_inverse(1.0f + quick_exp2({scaled.text}))"
        text = f"fma({logistic}, 2.0f, -1.0f)" if function == "tanh" else logistic
        return self.define(text, FLOAT32, scaled)
