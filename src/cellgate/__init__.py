"""Runs and quantizes LSTM networks."""

from . import layers
from .arithmetic.functions import Activation
from .errors import DeviceError, Error, FileError, InputError, ModelError, UnsupportedError
from .graph import Quantization, Tensor
from .model import Builder, Model, TensorInfo, load
from .running import Session, backends, support
from .session.stream import Stream

__all__ = [
    "Activation",
    "Builder",
    "DeviceError",
    "Error",
    "FileError",
    "InputError",
    "Model",
    "ModelError",
    "Quantization",
    "Session",
    "Stream",
    "Tensor",
    "TensorInfo",
    "UnsupportedError",
    "backends",
    "layers",
    "load",
    "support",
]
