"""Keras's attention layers, and its softmax under a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...errors import UnsupportedError
from ...graph.tensor import BOOL
from ...ops import indexing, products
from ...ops.activations import softmax
from ...ops.values import Value, apply, where
from .layer_call import KerasCall
from .masks import MASKS, mask_of, merged_masks, with_mask

_MASKED_SCORE = -1e9  # the score that Keras gives to what a mask hides


def masked_softmax(
    call: KerasCall, scores: Value, mask: Value | None, axis: Any = -1, fused: bool = False
) -> Value:
    """A softmax over the scores that the mask allows.

    A row that is wholly masked gets equal weights in tf-keras and in `fused` attention, and zeros
    otherwise.
    """
    if mask is None:
        return softmax(scores, axis)
    weights = softmax(where(mask, scores, _MASKED_SCORE), axis)
    return weights if call.is_legacy or fused else where(mask, weights, 0.0)


def _with_scores(call: KerasCall, y: Value, weights: Value) -> Any:
    return [y, weights] if call.arguments.get("return_attention_scores") else y


def _causal(call: KerasCall, scores: Value) -> Value | None:
    return indexing.lower_triangle(scores) if call.arguments.get("use_causal_mask") else None


def _attention(additive: bool, call: KerasCall, inputs: list[Value]) -> Any:
    query, value, key = [*inputs, inputs[1]][:3]
    scale = call.weight("scale")
    if additive or call.layer.score_mode == "concat":
        sums = query.unsqueeze(-2) + key.unsqueeze(-3)
        inner, outer = (None, scale) if additive else (scale, call.weight("concat_score_weight"))
        terms = apply("tanh", sums if inner is None else sums * inner)
        scores = (terms if outer is None else terms * outer).reduce("sum", -1)
    else:
        scores = products.matmul(query, key.swap_axes(-1, -2))
        scores = scores if scale is None else scores * scale
    query_mask, value_mask = [*call.masks, None][:2]
    mask = merged_masks("and", [value_mask and value_mask.unsqueeze(-2), _causal(call, scores)])
    weights = masked_softmax(call, scores, mask)
    y = products.matmul(weights, value)
    y = where(query_mask.unsqueeze(-1), y, 0.0) if query_mask else y
    return _with_scores(call, with_mask(y, query_mask), weights)


def _multi_head_attention(call: KerasCall, query: Value) -> Any:
    layer, given = call.layer, call.arguments
    value = given["value"]
    key = given.get("key") or value
    if (
        query.rank != 3
        or getattr(layer, "_use_gate", False)
        or getattr(layer, "_sliding_window", None)
    ):
        raise UnsupportedError("a gate, a sliding window, or attention over several axes")
    q, k, v = (
        call.walker.call(dense, x).swap_axes(1, 2)  # [batch, heads, steps, width]
        for dense, x in (
            (layer._query_dense, query),
            (layer._key_dense, key),
            (layer._value_dense, value),
        )
    )
    scores = products.matmul(q * layer._key_dim**-0.5, k.swap_axes(2, 3))
    masks = [_causal(call, scores)]
    for name, x, axis in (("query", query, 3), ("value", value, 2), ("key", key, 2)):
        mask = given.get(f"{name}_mask") or mask_of(x)
        masks.append(mask and mask.cast(BOOL).unsqueeze(1, axis))
    if explicit := given.get("attention_mask"):
        masks.append(explicit.cast(BOOL).unsqueeze(*[1] * (explicit.rank == 3)))
    fused = not layer._dropout and not given.get("return_attention_scores")
    weights = masked_softmax(call, scores, merged_masks("and", masks), fused=fused)
    y = call.walker.call(layer._output_dense, products.matmul(weights, v).swap_axes(1, 2))
    y = with_mask(y, mask_of(query))
    for x in () if call.is_legacy else (query, value, key):
        MASKS.pop(x, None)  # Keras 3 takes them off its inputs for good
    return _with_scores(call, y, weights)


# These set the masks of their outputs.
ATTENTION: dict[str, Callable[..., Any]] = {
    "Attention": functools.partial(_attention, False),
    "AdditiveAttention": functools.partial(_attention, True),
    "MultiHeadAttention": _multi_head_attention,
}
