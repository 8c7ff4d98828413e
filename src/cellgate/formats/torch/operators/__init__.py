"""The translations of PyTorch's functions, by family. Parameters have PyTorch's names."""

from .arithmetic import ARITHMETIC
from .fake_quantization import FAKE_QUANTIZATION
from .fourier import OF_COMPLEX, TO_COMPLEX
from .layers import LAYERS
from .movement import FACTORIES, MOVEMENT
from .packed import PACKING
from .recurrent import RECURRENT

__all__ = ["OF_COMPLEX", "OF_PACKED", "OF_REAL", "OPERATORS"]

OF_PACKED = RECURRENT | PACKING  # these take a packed sequence as it is
OF_REAL = ARITHMETIC | MOVEMENT | FACTORIES | LAYERS | OF_PACKED | TO_COMPLEX | FAKE_QUANTIZATION
OPERATORS = OF_COMPLEX | OF_REAL
