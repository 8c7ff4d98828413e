"""The layers that a `Builder` takes."""

from .graph.layers import *  # noqa: F403
from .graph.layers import __all__ as __all__
