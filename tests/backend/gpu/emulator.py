"""The tuned kernels' PTX instructions in plain OpenCL C, so that they run on any device.

Lanes see each other's registers through local memory, between barriers. Fragments are laid out as
the PTX manual has them for mma.m16n8k16 and mma.m16n8k32.
"""

import dataclasses
import re

from cellgate.backend.gpu.kernels.source import render as plain_render
from cellgate.backend.gpu.nvidia import ptx

_PRELUDE = """
float upper_f16(uint pair) { ushort bits = pair >> 16; return vload_half(0, (half *)&bits); }
uint to_f16(float x) { ushort bits; vstore_half(x, 0, (half *)&bits); return bits; }
#define pair_f16(a, b) (to_f16(a) << 16 | to_f16(b))
uint permute(uint a, uint b, uint s) {
    uint r = 0;
    for (int i = 0; i < 4; i++) r |= (upsample(b, a) >> 8 * (s >> 4 * i & 7) & 255) << 8 * i;
    return r;
}
#define quick_exp2 exp2
#define quick_inverse(x) (1.0f / (x))
#define post16(to, x, wanted) if (wanted) (*(volatile global ushort *)(to) = (x))
#define post32(to, x, wanted) if (wanted) (*(volatile global uint *)(to) = (x))
#define post64(to, x, wanted) if (wanted) (*(volatile global long *)(to) = (x))
#define peek128(from) (*(volatile global uint4 *)(from))
#define peek64(from) (*(volatile global long *)(from))
#define copy4(to, from, wanted) (*(local uint *)(to) = (wanted) ? *(global uint *)(from) : 0)
#define copy16(to, from, wanted) \\
    (*(local uint4 *)(to) = (wanted) ? *(global uint4 *)(from) : (uint4)(0))
#define cached_copy16 copy16
#define converge()
#define commit_copies()
#define await_copies(left)

uint swap_through(local uint *shown, uint x, int lane) {
    barrier(CLK_LOCAL_MEM_FENCE);
    shown[get_local_id(0)] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    return shown[get_local_id(0) / 32 * 32 + lane];
}
#define read_lane(x, lane) swap_through(shown, x, lane)
#define lane_ahead(x, lanes) read_lane(x, (get_local_id(0) + lanes) % 32)
#define pin(x) (x)
#define pin_local(x) (x)
#define pin_global(x) (x)
#define prefetch_l2(pointer)
#define pause(cycles)
#define any_of(a, b, c) (a | b | c)
#define unequal(a, b, c) ((a ^ c) | (b ^ c))

__attribute__((noinline)) float dot_words(uint a, uint b, int kind) {
    if (kind == 2) return upper_f16(a) * upper_f16(b) + upper_f16(a << 16) * upper_f16(b << 16);
    return dot(convert_float4(as_char4(a)),
               kind ? convert_float4(as_uchar4(b)) : convert_float4(as_char4(b)));
}
__attribute__((noinline)) float4 tile_product(local uint *warp, int lane, int kind) {
    float sums[4] = {0};
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++)
            sums[i] += dot_words(warp[(lane / 4 * 4 + k % 4) * 8 + k / 4 * 2 + i / 2],
                                 warp[((lane % 4 * 2 + i % 2) * 4 + k % 4) * 8 + 4 + k / 4], kind);
    return vload4(0, sums);
}
float4 mma_through(local uint *shown, uint4 a, uint2 b, int kind) {
    int lane = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore8((uint8)(a, b, b), lane, shown);
    barrier(CLK_LOCAL_MEM_FENCE);
    return tile_product(shown + lane / 32 * 256, lane % 32, kind);
}
#define mma_s8(a, b, c) (convert_int4(mma_through(shown, a, b, 0)) + c)
#define mma_u8(a, b, c) (convert_int4(mma_through(shown, a, b, 1)) + c)
#define mma_f16(a, b, c) (mma_through(shown, a, b, 2) + c)
"""


def render(*arguments):
    source = plain_render(*arguments)
    if ptx.PRELUDE not in source.text:
        return source
    scratch = f"\\g<0>    local uint shown[{8 * source.threads}];\n"
    text = re.sub(rf"\n{source.function}\([^)]*\) {{\n", scratch, source.text)
    return dataclasses.replace(source, text=text.replace(ptx.PRELUDE, _PRELUDE))
