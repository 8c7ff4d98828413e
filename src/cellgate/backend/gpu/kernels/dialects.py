"""The two languages that a kernel is rendered in. This needs no device.

Generators write the part of OpenCL C that a few macros and types turn into CUDA C++. Vectors are
built with `make_uint4(...)` and the like, and have the components x, y, z and w but no swizzles.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

from .code import SharedArray

_VECTORS = list(itertools.product(("char", "uchar", "short", "int", "uint", "float"), (2, 4)))

# `round_to_half` and `rescale` are the same in both languages.
_COMMON = """
float round_to_half(float x) {
    ushort bits;
    vstore_half(x, 0, (half *)&bits);
    return vload_half(0, (half *)&bits);
}

int rescale(int x, int mantissa, int right) {
    long nudge = ((long)1 << 30) + (right ? (long)1 << (30 + right) : 0);
    long below_zero = (long)(int)((uint)x >> 31) * (long)(right ? INT_MIN : 0);
    return (int)(((long)x * (long)mantissa + (below_zero + nudge)) >> (31 + right));
}
"""

_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF

// PoCL takes a branch that shares its block with one barrier, and nothing else, to be the same in
// every lane. Lanes past a loop's end then run its body. A second barrier prevents that.
#ifdef POCL_DEVICE_ADDRESS_BITS
#define barrier(flags) (barrier(flags), barrier(flags))
#endif

#define noinline_function __attribute__((noinline))
#define local_address(pointer) ((uint)(size_t)(pointer))
#define local_pointer(address) ((local char *)(size_t)(address))
#define global_pointer(address) ((global char *)(address))
#define await_previous_kernel()

float divide(float a, float b) {
    float q = a / b;
#ifdef APPROXIMATE_DIVISION
    float correction = fma(-q, b, a) / b;
    q += isfinite(correction) ? correction : -0.0f;
#endif
    return q;
}
""" + "".join(f"#define make_{kind}{n} ({kind}{n})\n" for kind, n in _VECTORS)

# The few definitions that need an NVIDIA GPU. With programmatic dependent launch, a kernel starts
# while the previous one is still running, and waits for it before it touches a tensor.
CUDA_INTRINSICS = """\
#define __asm__ asm
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define INT_MIN (-2147483647 - 1)
#define local_address(pointer) ((uint)__cvta_generic_to_shared(pointer))
#define local_pointer(address) ((char *)__cvta_shared_to_generic(address))
#define global_pointer(address) ((char *)__cvta_global_to_generic(address))
#if __CUDA_ARCH__ >= 900
#define await_previous_kernel() \\
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#else
#define await_previous_kernel()
#endif
extern __shared__ __align__(128) unsigned char shared_memory[];
float from_half(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
unsigned short to_half(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
"""

_CUDA_TYPES = """
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
#define ulong unsigned long
#define long long long
#define char signed char
#define global
#define local
#define noinline_function __noinline__
#define barrier(flags) __syncthreads()
#define get_local_id(axis) threadIdx.x
#define get_group_id(axis) blockIdx.x
#define mul_hi __umulhi
#define mul24(a, b) ((a) * (b))
#define divide(a, b) ((a) / (b))

#define OPERATORS(each) each(+) each(-) each(*) each(<<)
#define ON_TWO(op) friend Two operator op(Two a, Two b) { return Two(a.x op b.x, a.y op b.y); }
#define ON_FOUR(op) friend Four operator op(Four a, Four b) { \\
    return Four(a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w); }
template <class T> struct alignas(2 * sizeof(T)) Two {
    T x, y;
    Two(T all = 0) : x(all), y(all) {}
    Two(T x, T y) : x(x), y(y) {}
    OPERATORS(ON_TWO)
};
template <class T> struct alignas(4 * sizeof(T)) Four {
    T x, y, z, w;
    Four(T all = 0) : x(all), y(all), z(all), w(all) {}
    Four(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
    template <class U> explicit Four(Four<U> v) : x(v.x), y(v.y), z(v.z), w(v.w) {}
    OPERATORS(ON_FOUR)
};
template <class To, class From> To with_bits(From from) {
    static_assert(sizeof(To) == sizeof(From), "");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
template <class T> int clz(T x) {
    return x ? __clzll((ulong)x << (64 - 8 * sizeof x)) : 8 * sizeof x;
}
template <class T> void vstore4(Four<T> v, int, T *to) { *(Four<T> *)to = v; }

struct half { ushort bits; };
float vload_half(int i, const half *from) { return from_half(from[i].bits); }
void vstore_half(float x, int, half *to) { to->bits = to_half(x); }
Four<float> vloada_half4(int, const half *from) {
    Four<ushort> v = *(const Four<ushort> *)from;
    return Four<float>(from_half(v.x), from_half(v.y), from_half(v.z), from_half(v.w));
}
"""


def _cuda_names() -> str:
    lines = [f"#define as_{kind} with_bits<{kind}>" for kind in ("int", "uint", "long", "float")]
    for kind, n in _VECTORS:
        name, template = f"{kind}{n}", f"{'Two' if n == 2 else 'Four'}<{kind}>"
        lines += [f"#define {call}{name} {template}" for call in ("", "make_", "convert_")]
        lines.append(f"#define as_{name} with_bits<{template}>")
    return "\n".join(lines)


class Dialect(ABC):
    prelude: str

    @abstractmethod
    def pointer(self, kind: str, name: str) -> tuple[str, str]:
        """A buffer's parameters, and the statement that makes `name` of them."""

    @abstractmethod
    def shared_arrays(self, arrays: Sequence[SharedArray]) -> list[str]:
        """Their declarations."""

    @abstractmethod
    def attributes(self, threads: int, resident: int) -> str:
        """What stands before the kernel's name. See `Traits.resident`."""


class Opencl(Dialect):
    """OpenCL C 1.2. A buffer is passed as a memory object and an offset in bytes."""

    prelude = _OPENCL + _COMMON

    def pointer(self, kind: str, name: str) -> tuple[str, str]:
        return (
            f"global char *{name}_base, long {name}_offset",
            f"global {kind} *{name} = (global {kind} *)({name}_base + {name}_offset);",
        )

    def shared_arrays(self, arrays: Sequence[SharedArray]) -> list[str]:
        return [f"local {a.kind} {a.name}[{a.count}] __attribute__((aligned(16)));" for a in arrays]

    def attributes(self, threads: int, resident: int) -> str:
        return f"kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void"


class Cuda(Dialect):
    """CUDA C++. Every parameter has 8 bytes, and all shared memory is dynamic."""

    prelude = CUDA_INTRINSICS + _CUDA_TYPES + _cuda_names() + _COMMON

    def pointer(self, kind: str, name: str) -> tuple[str, str]:
        return f"{kind} *{name}", ""

    def shared_arrays(self, arrays: Sequence[SharedArray]) -> list[str]:
        starts = itertools.accumulate((a.size for a in arrays), initial=0)
        return [
            f"{a.kind} *{a.name} = ({a.kind} *)(shared_memory + {start});"
            for a, start in zip(arrays, starts, strict=False)
        ]

    def attributes(self, threads: int, resident: int) -> str:
        """`__global__` is itself a macro, whose text has the word `global`."""
        bounds = f"{threads}, {resident}" if resident else threads
        attributes = f'extern "C" __global__ void __launch_bounds__({bounds})'
        return f"#undef global\n{attributes}\n#define global"


OPENCL, CUDA = Opencl(), Cuda()
