"""The public view of a graph, and the ways to get one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .. import files
from ..errors import InputError, ModelError, needing_memory, needing_package
from ..graph import DType, Graph, GraphBuilder, Node, Tensor
from ..graph.graph import input_problems, labelled
from ..graph.layers import Layer
from . import loading

if TYPE_CHECKING:
    from ..passes.axes.request import Free
    from ..streaming.saved_shapes import Shapes


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int | None, ...]  # None is any length
    dtype: DType
    scale: float | None
    zero_point: int | None

    @staticmethod
    def of(name: str, tensor: Tensor) -> TensorInfo:
        shape = tuple(n if isinstance(n, int) else None for n in tensor.shape)
        if tensor.quantization is None:
            return TensorInfo(name, shape, tensor.dtype, None, None)
        return TensorInfo(name, shape, tensor.dtype, tensor.scale, tensor.zero_point)


@dataclass(frozen=True, eq=False)
class Model:
    """An immutable network, from `load`, `from_torch`, `from_keras`, `quantize` or a `Builder`."""

    graph: Graph
    metadata: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # the file's strings

    @property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo.of(x.name, x) for x in self.graph.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(map(TensorInfo.of, self.graph.output_names, self.graph.outputs))

    @property
    def layers(self) -> list[Node]:
        """In running order. Each has a `name`, `kind` and `dtype`, and parameters in `layer`."""
        return list(self.graph.nodes)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        target: Literal["litert", "micro", "cellgate"] = "litert",
        shapes: Shapes = None,
        stateful: bool | None = None,
        axis: int | None = None,
    ) -> None:
        """Write a .tflite file that `target` runs correctly, or raise and leave any old file whole.

        Args:
            shapes: the inputs' shapes, by name or in order, for runtimes that need them fixed.
            stateful: whether the file's calls follow each other as a stream's do, or else each
                computes what `Session.run` does. By default they do if the model has state of its
                own, was calibrated as a stream, or is saved for one step a call.
            axis: as for `Session.stream`.
        """
        from ..formats.tflite.write import writer

        if files.path_of(path).suffix.lower() == ".onnx":  # it may be the model's own source
            raise InputError(f"models are saved as .tflite, so {os.fspath(path)!r} would mislead")
        graph = self.graph.called(stateful=stateful, axis=axis)
        files.save(path, writer.write(graph, target, shapes, self.metadata))

    def __repr__(self) -> str:
        inputs, outputs = [x.name for x in self.inputs], list(self.graph.output_names)
        return f"<cellgate.Model: {inputs} to {outputs}, {len(self.graph.nodes)} layers>"


def graph_of(model: Model) -> Graph:
    """Check that a user's argument is a model, and return its graph."""
    if not isinstance(model, Model):
        raise InputError(f"a model from cellgate.load is needed, not {type(model).__name__}")
    return model.graph


class Builder(GraphBuilder):
    """Makes a model from layers. It takes invalid ones too, so that `support` can judge them."""

    def model(self, *outputs: Tensor, **named: Tensor) -> Model:
        """Outputs without a name are called `output_0`, `output_1` and so on."""
        names = [*(f"output_{i}" for i in range(len(outputs))), *named]
        return Model(self.graph([*outputs, *named.values()], names))

    def _outputs(
        self, name: str, layer: Layer, inputs: tuple[Tensor | None, ...]
    ) -> tuple[Tensor, ...]:
        problems = input_problems(layer, inputs)
        if not problems:
            return layer.outputs(*inputs)
        with contextlib.suppress(
            ArithmeticError, AttributeError, LookupError, TypeError, ValueError
        ):
            return layer.outputs(*inputs)
        raise ModelError("\n".join(labelled(name, problems)))  # too wrong to have outputs at all


@needing_memory("load the model")
def load(
    source: str | os.PathLike[str] | bytes,
    *,
    fixed: Mapping[str, Any] | None = None,
    free: Free = None,
    signature: str | None = None,
) -> Model:
    """Read a .tflite or ONNX model, told apart by content.

    Args:
        source: a path, or the file's bytes.
        fixed: values for inputs, by name, which become constants.
        free: "steps", "batch" or both. It is your word that the model works the same at other
            sizes of that axis than the one that it was exported with.
        signature: which signature of a .tflite file to read, if not the only or default one.
    """
    graph, header = loading.read(source, fixed, free, signature)
    return Model(graph, metadata=header.metadata)


def from_torch(module: Any, example: Any, *, free: Free = None) -> Model:
    """Trace a PyTorch module for inference, given a tuple of example arguments.

    An axis whose length the code reads as a plain number keeps the example's size, unless `free`
    names it, as for `load`.
    """
    from ..passes.axes.request import requested

    with needing_package("torch"):
        from ..formats import torch

    return Model(torch.read(module, example, requested(free)))


def from_keras(model: Any, *, free: Free = None) -> Model:
    """Read a built Keras 3 or tf-keras model. `free` is as for `load`."""
    from ..passes.axes.request import requested

    with needing_package("keras"):
        from ..formats import keras

    return Model(keras.read(model, requested(free)))
