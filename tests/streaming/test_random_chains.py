"""Random layers along time equal one long call in every form of stream, or are refused."""

import contextlib
import random
from collections import Counter

import numpy as np

import cellgate
from cellgate import streaming
from cellgate.graph import Tensor
from cellgate.graph.layers import CumulativeSum
from cellgate.ops.movement import pad_from_itself
from harness.lstm_models import assert_same

from .test_windows import ENDS, conv, model_of, normal, pad, pool, rnn, valid

STEPS = 48

# Each takes a random generator, a builder, and x [batch, steps, channels].
LAYERS = [
    lambda r, b, x: conv(b, x, r.randint(1, 3), (r.randint(0, 3), 0), r.choice([1, 1, 2])),
    lambda r, b, x: conv(b, x, r.randint(2, 3), dilation=r.randint(1, 2)),
    lambda r, b, x: b.take_range(conv(b, x, 3, (2, 2)), 1, 0, -2),
    lambda r, b, x: pool(b, x, r.choice(["max", "mean"]), 2, r.randint(0, 1), r.randint(1, 2)),
    lambda r, b, x: pad(b, x, r.randint(1, 2), fill=r.choice([0.0, 1.5])),
    lambda r, b, x: pad_from_itself(b, x, [(0, 0), (1, 0), (0, 0)], "edge"),
    lambda r, b, x: b.take_range(x, 1, r.randint(0, 2), r.choice([None, -1]), r.choice([1, 1, 2])),
    lambda r, b, x: b.subtract(x, pad(b, b.take_range(x, 1, 0, -1), 1)),
    lambda r, b, x: b.one(CumulativeSum(axis=1), x),
    lambda r, b, x: b.sigmoid(x),
    lambda r, b, x: rnn(b, x),
    lambda r, b, x: rnn(b, x, b.broadcast_to(Tensor.of(normal(4)), (x.shape[0], 4))),
]


def chain(seed, steps, end):
    def body(b, x):
        r = random.Random(seed)
        for layer in r.choices(LAYERS, k=r.randint(1, 4)):
            x = layer(r, b, x)
        return ENDS[end](b, x) if end else x

    return model_of(body, (1, steps, 3))


def session(model):
    return cellgate.Session(model, backend="reference")


def check(seed):
    """Return the forms that were not refused."""
    steps, end = (1, 2, 4, 12)[seed % 4], [None, None, None, None, *ENDS][seed % 7]
    model, x, forms = chain(seed, None, end), normal(1, STEPS, 3), []
    wanted = session(model).run(x)

    def compare(form, run, steps, warm_up=0):
        results = [run(chunk)[0] for chunk in np.split(x, STEPS // steps, 1)]
        assert_same([results[-1] if end else np.concatenate(results, 1)[:, warm_up:]], wanted, 1e-4)
        forms.append(form)

    with contextlib.suppress(cellgate.Error):
        compare("stream", session(model).stream().run, steps)
    with contextlib.suppress(cellgate.Error):
        compare("fixed length", session(chain(seed, 12, end)).stream().run, 12)
    with contextlib.suppress(cellgate.Error):
        calls = streaming.fixed_calls(model.graph, {"x[1]": steps}, chosen=True, stateful=True)
        saved, has_state = session(cellgate.Model(calls.graph)), calls.graph.variables
        run = saved.stream().run if has_state or calls.plan.layers else saved.run
        compare("saved", run, steps, *calls.warm_up)
    return forms


def test_random_chains():
    forms = Counter(form for seed in range(60) for form in check(seed))
    assert len(forms) == 3
    assert min(forms.values()) >= 20


def test_padding_that_makes_up_for_a_warm_up_leaves_none():
    model = model_of(lambda b, x: pad(b, valid(b, x, 2), 1), (1, None, 3))
    assert streaming.fixed_calls(model.graph, {"x[1]": 1}, chosen=True).warm_up == (0,)
