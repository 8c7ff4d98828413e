"""Steps of the int16 logistic and tanh that x86 has a single instruction for."""

from __future__ import annotations

from ....arithmetic.activations16 import Activations16
from ....arithmetic.primitives import Value
from ....graph.tensor import INT16
from .x86_intrinsics import X86Intrinsics

# What the last Newton step adds, by the product's low three bits: it is from 8189 to 8194.
_LAST_STEPS = (0, 0, -4, 0, 0, 4, 4, 0)


class X86Activations(Activations16):
    """For values that fill whole registers of 128 bits or more."""

    lanes: X86Intrinsics

    def quarter_square(self, t2: Value) -> Value:
        """The term is only ever 0, 1 or 2, and a linear function gives the same final results."""
        return self.lanes.on_words("pmulhw", t2, 302)

    def halfway_to_one(self, y: Value) -> Value:
        return self.lanes.on_words("pavgw", y, 32767)

    def newton_step(self, v: Value, product: Value) -> Value:
        return self.lanes.fenced(super().newton_step(v, product))

    def last_newton_step(self, v: Value, product: Value, integer_bits: int) -> Value:
        """Only the finest scales come close enough to 0 for the step to depend on v."""
        code = self.lanes
        if code.isa.bytes < 64 or integer_bits < 3:
            return super().last_newton_step(v, product, integer_bits)
        steps = code.constant_vector(_LAST_STEPS * (product.width // 8), INT16)
        return v + code.on_words("vpermw", steps, product)

    def times_sign(self, x: Value, a: Value) -> Value:
        if self.lanes.isa.bytes < 64:
            return self.lanes.on_words("psignw", x, a)
        return super().times_sign(x, a)
