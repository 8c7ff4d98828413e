"""Finds the layers that a user means by `keep_float`."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from ..errors import InputError
from ..graph import Graph


def named_layers(graph: Graph, names: str | Iterable[str]) -> frozenset[str]:
    """A name is that of a layer or a framework's module, or a part, as `head` of `/head/Gemm`."""
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in given):
        raise InputError(f"keep_float is {names!r}, but needs to be a list of layers' names")
    layers, found = [node.name for node in graph.nodes], set[str]()
    scopes = [(layer, scope) for layer, scope in graph.scopes if layer in layers]
    for name in map(str, given):
        own = [layer for layer, scope in scopes if _path(name) in _path(scope)]
        own = own or ([name] if name in layers else [n for n in layers if _path(name) in _path(n)])
        if not own:
            known = {*layers, *(scope.rpartition("/")[2] for _, scope in scopes)}
            near = difflib.get_close_matches(name, sorted(known), 5, 0.0)
            raise InputError(
                f"keep_float names {name!r}, but the model has no such layer. The nearest "
                f"names are {', '.join(map(repr, near))}"
            )
        found.update(own)
    return frozenset(found)


def _path(name: str) -> str:
    return "/" + name.replace(".", "/").strip("/") + "/"
