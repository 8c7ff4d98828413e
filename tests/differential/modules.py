"""Random PyTorch modules over [batch, steps, channels], made of the parts that people use."""

import copy
import math
import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


class Part(nn.Module):
    """`function(part, x)`, with the layers, parameters and buffers that it uses."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def _channels_first(function, x):
    return function(x.transpose(1, 2)).transpose(1, 2)


def _learned(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def convolution(r, width):
    size, stride, dilation = r.choice([1, 2, 3, 3]), r.choice([1, 1, 1, 2]), r.choice([1, 1, 2])
    span = (size - 1) * dilation
    padding = r.choice([(span, 0), (span, 0), (0, 0), (span // 2, span - span // 2)])
    conv = nn.Conv1d(width, width, size, stride, dilation=dilation, groups=r.choice([1, width]))
    return Part(lambda m, x: _channels_first(lambda x: m.conv(F.pad(x, padding)), x), conv=conv)


def chomped_convolution(r, width):
    conv = nn.Conv1d(width, width, 3, padding=2)
    return Part(lambda m, x: _channels_first(lambda x: m.conv(x)[..., :-2], x).relu(), conv=conv)


def pool(r, width):
    function, stride = r.choice([F.max_pool1d, F.avg_pool1d]), r.choice([1, 2])
    padding = r.choice([(0, 0), (1, 0)])
    return Part(lambda m, x: _channels_first(lambda x: function(F.pad(x, padding), 2, stride), x))


def dense(r, width):
    after = r.choice([nn.Tanh(), nn.ReLU(), nn.Sigmoid(), nn.LayerNorm(width), nn.Identity()])
    return nn.Sequential(nn.Linear(width, width), after)


def _layer(r, inputs, outputs, **options):
    return r.choice([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN])(inputs, outputs, **options)


def along_time(r, width):
    ways, first, residual = r.choice([1, 1, 1, 2]), r.random() < 0.7, r.random() < 0.3
    rnn = _layer(r, width, width // ways, bidirectional=ways == 2, batch_first=first)

    def forward(m, x):
        y = m.rnn(x)[0] if first else m.rnn(x.transpose(0, 1))[0].transpose(0, 1)
        return x + y if residual else y

    return Part(forward, rnn=rnn)


def along_frequency(r, width):
    ways = r.choice([1, 2])
    rnn = _layer(r, 2, 2 // ways, bidirectional=ways == 2, batch_first=True)

    def forward(m, x):
        batch, steps, _ = x.shape
        y = m.rnn(x.reshape(batch * steps, width // 2, 2))[0]
        return x + y.reshape(batch, steps, width)

    return Part(forward, rnn=rnn)


def learned_state(r, width):
    def forward(m, x):
        start = tuple(s.expand(1, x.size(0), width).contiguous() for s in (m.h, m.c))
        return m.rnn(x, start)[0]

    rnn = nn.LSTM(width, width, batch_first=True)
    return Part(forward, rnn=rnn, h=_learned(1, 1, width), c=_learned(1, 1, width))


def across_steps(r, width):
    function = r.choice(
        [
            lambda x: x.cumsum(1) / 4,
            lambda x: x.flip(1),
            lambda x: x - x.mean(1, keepdim=True),
            lambda x: x - F.pad(x, (0, 0, 1, 0))[:, :-1],
            lambda x: x[:, ::2],
            lambda x: x[:, 1:],
            lambda x: x.repeat_interleave(2, 1),
            lambda x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
            lambda x: x + torch.arange(x.size(1))[:, None].float().sin(),
        ]
    )
    return Part(lambda m, x: function(x))


def _lstm_by_hand(m, x, h, c):
    i, f, g, o = (m.w(x) + m.u(h)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _normed_lstm(m, x, h, c):
    i, f, g, o = (m.norm(m.w(x)) + m.norm(m.u(h) + 0.5 * m.w.bias)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _minimal_gru(m, x, h, c):
    z, new, *_ = m.w(x).chunk(4, 1)
    return (1 - z.sigmoid()) * h + z.sigmoid() * new, c


def _leaky_sum(m, x, h, c):
    return 0.8 * h + 0.3 * x, c


def _lstm_cell(m, x, h, c):
    return m.cell(x, (h, c))


def loop(r, width):
    step = r.choice([_lstm_by_hand, _normed_lstm, _minimal_gru, _leaky_sum, _lstm_cell])
    if (style := r.random()) > 0.7:
        return random_cell(random.Random(style), width)
    unbound = style < 0.5

    def forward(m, x):
        h = c = x.new_zeros(x.size(0), width)
        outputs = []
        for frame in x.unbind(1) if unbound else (x[:, t] for t in range(x.size(1))):
            h, c = step(m, frame, h, c)
            outputs.append(h)
        return torch.stack(outputs, 1)

    w, u = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)
    return Part(forward, w=w, u=u, norm=nn.LayerNorm(4 * width), cell=nn.LSTMCell(width, width))


_CELL_FUNCTIONS = (
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: torch.maximum(a - 0.3, b),
    lambda m, a, b: torch.exp(a - torch.maximum(a, b)),
    lambda m, a, b: m.w(a),
    lambda m, a, b: m.u(a) + b,
    lambda m, a, b: m.joined(torch.cat([a, b], 1)).tanh(),
    lambda m, a, b: m.norm(a + m.offset),
    lambda m, a, b: a * m.gate(b).sigmoid(),
    lambda m, a, b: a - b.mean(1, keepdim=True),
    lambda m, a, b: a / (1 + b.abs().sum(1, keepdim=True)),
    lambda m, a, b: (a[:, :, None] * b[:, None]).tanh().mean(2),
    lambda m, a, b: a.softmax(1),
    lambda m, a, b: a.roll(1, 1),
)


def random_cell(r, width):
    """A loop whose body is a random graph: its states may form one cycle, several or none."""
    count, program = r.randint(1, 4), []
    for made in range(count + 1, count + r.randint(3, 11)):
        program.append((r.choice(_CELL_FUNCTIONS), r.randrange(made), r.randrange(made)))
    picks = [r.randrange(len(program) + count + 1) for _ in range(count + 1)]
    starts = [r.choice([0, 0, 0.5]) for _ in range(count)]

    def forward(m, x):
        states, outputs = [x.new_full((x.size(0), width), start) for start in starts], []
        for t in range(x.size(1)):
            values = [x[:, t], *states]
            for function, a, b in program:
                values.append(function(m, values[a], values[b]))
            states = [0.5 * values[i].tanh() + 0.1 * values[0] for i in picks[1:]]
            outputs.append(values[picks[0]] + values[-1] + states[0])
        return torch.stack(outputs, 1)

    return Part(
        forward,
        w=nn.Linear(width, width),
        u=nn.Linear(width, width, bias=False),
        joined=nn.Linear(2 * width, width),
        gate=nn.Linear(width, 1),
        norm=nn.LayerNorm(width),
        offset=nn.Parameter(torch.linspace(-2, 2, width)),
    )


def reads_its_length(r, width):
    """The result depends on the sizes in a way that a trace at one of them cannot show."""
    function = r.choice(
        [
            lambda x: x * (8 / x.size(1)),
            lambda x: x * 3 / math.sqrt(x.size(1)),
            lambda x: x * 2 / len(x),
            lambda x: F.pad(x, (0, 0, 0, -x.size(1) % 4)),
            lambda x: x[:, :14],
            lambda x: x[:, -14:],
            lambda x: x[:, :14] if len(x[0]) > 14 else x,
            lambda x: x * 2 if x.size(1) > 14 else x,
            lambda x: x[:, x.size(1) // 2 :],
            lambda x: torch.cat([part - part.mean(1, keepdim=True) for part in x.split(14, 1)], 1),
        ]
    )
    return Part(lambda m, x: function(x))


def _stored_in_an_attribute(m, x):
    y, m.state = m.rnn(x, m.state)
    return y


def _stored_in_a_buffer(m, x):
    y, h = m.gru(x, m.h)
    m.h.copy_(h)
    return y


def _running_level(m, x):
    m.level.mul_(0.5).add_(x.mean(1, keepdim=True))
    return x - m.level


def _cached_context(m, x):
    joined = torch.cat([m.cache, x], 1)
    m.cache = joined[:, -2:]
    return _channels_first(m.conv, joined)


def stored_state(r, width, batch):
    rnn, conv = _layer(r, width, width, batch_first=True), nn.Conv1d(width, width, 3)
    return r.choice(
        [
            Part(_stored_in_an_attribute, rnn=rnn, state=None),
            Part(
                _stored_in_a_buffer,
                gru=nn.GRU(width, width, batch_first=True),
                h=torch.zeros(1, batch, width),
            ),
            Part(_running_level, level=torch.full((batch, 1, width), 0.25)),
            Part(_cached_context, conv=conv, cache=torch.zeros(batch, 2, width)),
        ]
    )


BODIES = {
    convolution: 5, chomped_convolution: 1, pool: 2, dense: 3, along_time: 6, along_frequency: 2,
    learned_state: 1, across_steps: 2, loop: 2, reads_its_length: 2,
}  # fmt: skip
SUMMARIES = {
    "last": lambda y: y[:, -1],
    "first": lambda y: y[:, 0],
    "mean": lambda y: y.mean(1),
    "sum": lambda y: y.sum(1),
    "max": lambda y: y.amax(1),
    "attention": lambda y: (y[..., :1].softmax(1) * y).sum(1),
}


@dataclass(frozen=True)
class Draw:
    module: nn.Module
    shape: tuple[int, int, int]  # of the example
    parts: tuple[str, ...]

    @property
    def keeps_state(self):
        return "stored_state" in self.parts

    @property
    def reads_lengths(self):
        return "reads_its_length" in self.parts

    @property
    def needs_steps(self):
        """Whether it has a part that leaves no trace in an export of one step."""
        return not self.by_step or bool({"loop", "across_steps"} & set(self.parts))

    @property
    def by_step(self):
        return self.parts[-1] not in SUMMARIES


def draw(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        batch, steps, width = r.choice([1, 1, 2]), r.choice([1, 4, 6, 8, 8]), r.choice([4, 6])
        makers = r.choices(list(BODIES), list(BODIES.values()), k=r.randint(1, 3))
        parts = [(make.__name__, make(r, width)) for make in makers]
        if r.random() < 0.15:
            parts.insert(r.randint(0, len(parts)), ("stored_state", stored_state(r, width, batch)))
        parts.append(("linear", nn.Linear(width, 3)))
        if r.random() < 0.35:
            name = r.choice([*SUMMARIES, "last", "last"])
            parts.append((name, Part(lambda m, y, name=name: SUMMARIES[name](y))))
        names, members = zip(*parts, strict=True)
        drawn = Draw(nn.Sequential(*members).eval(), (batch, steps, width), names)
        if Judge(drawn).alone(torch.zeros(drawn.shape).numpy()) is not None:
            return drawn


class Judge:
    """PyTorch's results, from a copy of the module as it was drawn. None where it has none."""

    def __init__(self, drawn):
        self._drawn = drawn

    def chunks(self, chunks):
        """The result of calling one copy on each chunk in turn."""
        module = (
            copy.deepcopy(self._drawn.module) if self._drawn.keeps_state else self._drawn.module
        )
        try:
            with torch.no_grad():
                results = [module(torch.from_numpy(x)).numpy().copy() for x in chunks]
        except (RuntimeError, IndexError):
            return None
        return results if all(y.size for y in results) else None

    def alone(self, x):
        results = self.chunks([x])
        return results and results[0]
