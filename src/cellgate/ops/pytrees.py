"""Pytrees: arguments and results that nest in lists, tuples, dicts and slices."""

from collections.abc import Callable
from typing import Any


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves in order. Those of a dict are sorted by their keys, as in Keras."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    elif isinstance(tree, slice):
        tree = [tree.start, tree.stop, tree.step]
    return (
        [x for part in tree for x in tree_leaves(part)]
        if isinstance(tree, list | tuple)
        else [tree]
    )


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same structure, with `function` applied to each leaf."""
    if isinstance(tree, dict):
        return {key: tree_map(function, part) for key, part in tree.items()}
    if isinstance(tree, slice):
        return slice(*map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(tree_map(function, x) for x in tree)
    return function(tree)
