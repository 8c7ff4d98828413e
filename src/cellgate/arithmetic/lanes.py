"""`Lanes`, which equations are written over: the primitives, and the int16 activations."""

from .activations16 import Activations16
from .primitives import Primitives, Value


class Lanes(Primitives):
    """Each backend has a subclass, whose operations compute with NumPy or generate code."""

    def activations16(self, a: Value) -> Activations16:
        """The steps of `sigmoid16` and `tanh16`, for values like this one."""
        return Activations16(self)

    def sigmoid16(self, a: Value) -> Value:
        """The logistic function from Q3.12 to Q0.15."""
        return self.activations16(a).sigmoid(a)

    def tanh16(self, a: Value, integer_bits: int) -> Value:
        """tanh from int16 with 0 to 6 integer bits to Q0.15."""
        return self.activations16(a).tanh(a, integer_bits)
