"""Runs many versions of one model and returns their inner tensors, for the quantizer's trials."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from ..backend import Backend, Options
from ..graph import Graph, Node
from .devices import Devices
from .runner import Runner

_VERSIONS = 3  # the cache has room for the layers of this many graphs


class KernelCache:
    """The packed weights and kernels of recently run layers, and the backends that they are for."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.backends: dict[str, Backend] = {}
        self.prepared: OrderedDict[Hashable, Any] = OrderedDict()


class WatchingRunner(Runner):
    """Its first `watched` outputs only look into the model, so they change nothing in a stream."""

    def __init__(self, graph: Graph, watched: int, cache: KernelCache) -> None:
        self._watched, self._cache = watched, cache
        super().__init__(graph, backend=cache.backend)

    def _new_devices(self, names: Sequence[str], options: Options) -> Devices:
        # The cached backends serve other graphs too, so they get no facts about this one.
        return _CachingDevices(self._graph, names, Options(), self._cache)


class _CachingDevices(Devices):
    """Prepares a layer again only if the types of its tensors, or its constants, have changed."""

    def __init__(
        self, graph: Graph, names: Sequence[str], options: Options, cache: KernelCache
    ) -> None:
        super().__init__(graph, names, options)
        self.backends = [cache.backends.setdefault(each.name, each) for each in self.backends]
        self._cached, self._room = cache.prepared, _VERSIONS * len(graph.nodes)

    def _prepare(self, node: Node) -> Any:
        tensors = (
            x if x is None or x.data is not None else (x.shape, x.dtype, x.quantization)
            for x in (*node.inputs, *node.outputs)
        )
        key = node.name, node.layer, self.backend_of(node).name, *tensors
        found = self._cached.pop(key) if key in self._cached else super()._prepare(node)
        self._cached[key] = found
        while len(self._cached) > self._room:
            self._cached.popitem(last=False)
        return found
