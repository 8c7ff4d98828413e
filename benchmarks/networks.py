"""Recurrent networks at their published sizes, in PyTorch, with random weights.

`PUBLISHED` lists them. Each has `shape`, that of an input of one row, and `batch`, the number of
rows that it usually gets from a server. Those that take `n` are smaller for an `n` below 4.
"""

from itertools import pairwise

import torch
from torch import nn


def named(names):
    """Those of `PUBLISHED` that have these names, or all of them if there are none."""
    return [kind for kind in PUBLISHED if not names or kind.__name__ in names]


def build(kind, seed=0, tails=False):
    """One of `PUBLISHED`, with the same weights every time.

    PyTorch's weights are uniform. With `tails` they have the same variance but Laplace's
    distribution, which is near to what training gives.
    """
    torch.manual_seed(seed)
    module = kind().eval().requires_grad_(False)
    for weights in module.parameters():
        if tails and weights.ndim > 1:
            weights.copy_(
                torch.distributions.Laplace(0, weights.std() / 2**0.5).sample(weights.shape)
            )
    return module


def example(module, batch=1, seed=0):
    """An input of this many rows: word numbers if the network has `words`, or else noise."""
    shape, generator = (batch, *module.shape[1:]), torch.Generator().manual_seed(seed)
    if hasattr(module, "words"):
        return torch.randint(1, module.words.num_embeddings, shape, generator=generator)
    return torch.randn(shape, generator=generator)


def lstm(inputs, cells, **options):
    return nn.LSTM(inputs, cells, batch_first=True, **options)


def gru(inputs, cells, **options):
    return nn.GRU(inputs, cells, batch_first=True, **options)


def block(inputs, outputs, *window, conv=nn.Conv2d, act=nn.ReLU, **options):
    norm = nn.BatchNorm1d if conv is nn.Conv1d else nn.BatchNorm2d
    return nn.Sequential(conv(inputs, outputs, *window, **options), norm(outputs), act())


def dense(*widths, act=nn.ReLU):
    """Linear layers with an activation between each two."""
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def frames(x):
    """[batch, channels, time, bands] as [batch, time, features]."""
    return x.transpose(1, 2).flatten(2)


class Diarizer(nn.Module):
    """Who speaks when, in 10 seconds of sound, after pyannote's segmentation model."""

    shape, batch = (1, 1, 160_000), 32

    def __init__(self):
        super().__init__()
        self.norm, self.filters = nn.InstanceNorm1d(1, affine=True), nn.Conv1d(1, 80, 251, 10)
        self.convs = nn.Sequential(
            *(*self.pool(80), nn.Conv1d(80, 60, 5), *self.pool(60)),
            *(nn.Conv1d(60, 60, 5), *self.pool(60)),
        )
        self.rnn = lstm(60, 128, num_layers=4, bidirectional=True)
        self.out = dense(256, 128, 128, 7, act=nn.LeakyReLU)

    @staticmethod
    def pool(channels):
        return nn.MaxPool1d(3), nn.InstanceNorm1d(channels, affine=True), nn.LeakyReLU()

    def forward(self, x):
        x = self.convs(self.filters(self.norm(x)).abs())
        return self.out(self.rnn(x.transpose(1, 2))[0]).log_softmax(2)


class SpeakerEncoder(nn.Module):
    """A voice's embedding from 1.6 seconds, after the GE2E encoder."""

    shape, batch = (1, 160, 40), 64

    def __init__(self):
        super().__init__()
        self.rnn, self.out = lstm(40, 256, num_layers=3), nn.Linear(256, 256)

    def forward(self, x):
        return nn.functional.normalize(self.out(self.rnn(x)[0][:, -1]).relu())


class TextReader(nn.Module):
    """The characters in the picture of a word, after CRNN."""

    shape, batch = (1, 1, 32, 100), 32

    def __init__(self, n=4):
        super().__init__()
        c = 16 * n
        self.convs = nn.Sequential(
            *(block(1, c, 3, 1, 1), nn.MaxPool2d(2), block(c, 2 * c, 3, 1, 1), nn.MaxPool2d(2)),
            *(block(2 * c, 4 * c, 3, 1, 1), block(4 * c, 4 * c, 3, 1, 1), nn.MaxPool2d((2, 1))),
            *(block(4 * c, 8 * c, 3, 1, 1), block(8 * c, 8 * c, 3, 1, 1), nn.MaxPool2d((2, 1))),
            block(8 * c, 8 * c, 2),
        )
        self.rnn = lstm(8 * c, 4 * c, num_layers=2, bidirectional=True)
        self.out = nn.Linear(8 * c, 37)

    def forward(self, x):
        return self.out(self.rnn(self.convs(x).squeeze(2).transpose(1, 2))[0]).log_softmax(2)


class BaseCaller(nn.Module):
    """DNA bases from 2,000 samples of a nanopore's current, after Bonito."""

    shape, batch = (1, 1, 2000), 128

    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(
            block(1, 4, 5, 1, 2, conv=nn.Conv1d, act=nn.SiLU),
            block(4, 16, 5, 1, 2, conv=nn.Conv1d, act=nn.SiLU),
            block(16, 384, 19, 5, 9, conv=nn.Conv1d, act=nn.SiLU),
        )
        self.rnns = nn.ModuleList(nn.LSTM(384, 384) for _ in range(5))
        self.out = nn.Linear(384, 1024)

    def forward(self, x):
        x = self.convs(x).permute(2, 0, 1)
        for i, rnn in enumerate(self.rnns):
            x = rnn(x)[0] if i % 2 else rnn(x.flip(0))[0].flip(0)
        return (5 * self.out(x).tanh()).transpose(0, 1)


class Denoiser(nn.Module):
    """Gains for 200 frames of a spectrum, after NSNet2."""

    shape, batch = (1, 200, 257), 64

    def __init__(self):
        super().__init__()
        self.first, self.rnn = nn.Linear(257, 400), gru(400, 400, num_layers=2)
        self.out = dense(400, 600, 600, 257)

    def forward(self, x):
        return self.out(self.rnn(self.first(x).relu())[0]).sigmoid()


class Enhancer(nn.Module):
    """An encoder and a decoder with skips around an LSTM, after the CRN speech enhancer."""

    batch = 16

    def __init__(self, n=4):
        super().__init__()
        self.shape, widths = (1, 1, 25 * n, 159), [1, *(4 * n << i for i in range(5))]
        pairs, window = list(pairwise(widths)), ((2, 3), (1, 2))
        self.down = nn.ModuleList(block(a, b, *window, (1, 0), act=nn.ELU) for a, b in pairs)
        self.up = nn.ModuleList(
            block(2 * b, a, *window, conv=nn.ConvTranspose2d, act=nn.ELU) for a, b in pairs[::-1]
        )
        self.rnn = lstm(256 * n, 256 * n, num_layers=2)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := layer(x)[:, :, :-1])
        x = self.rnn(frames(x))[0].unflatten(2, (-1, 4)).transpose(1, 2)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1))[:, :, :-1]
        return x


class SpeechSeparator(nn.Module):
    """LSTMs within chunks of 2 seconds of sound and across them, after DPRNN."""

    batch = 8

    def __init__(self, n=4):
        super().__init__()
        c = 16 * n
        self.chunks, self.shape = (c, 5 * n, 25 * n), (1, 1, 1000 * n * n + 8)
        self.encode, self.decode = nn.Conv1d(1, c, 16, 8), nn.ConvTranspose1d(c, 1, 16, 8)
        self.rnns = nn.ModuleList(lstm(c, 2 * c, bidirectional=True) for _ in range(3 * n))
        self.mixes = nn.ModuleList(nn.Linear(4 * c, c) for _ in self.rnns)
        self.norms = nn.ModuleList(nn.GroupNorm(1, c) for _ in self.rnns)
        self.mask = nn.Sequential(nn.PReLU(), nn.Conv1d(c, c, 1), nn.Sigmoid())

    def forward(self, x):
        encoded = self.encode(x).relu()
        x = encoded.reshape(-1, *self.chunks)
        c, rows, steps = self.chunks
        for rnn, mix, norm in zip(self.rnns, self.mixes, self.norms, strict=True):
            y = mix(rnn(x.permute(0, 2, 3, 1).reshape(-1, steps, c))[0])
            y = y.reshape(-1, rows, steps, c).permute(0, 3, 1, 2)
            x, rows, steps = (x + norm(y)).transpose(2, 3), steps, rows
        return self.decode(encoded * self.mask(x.flatten(2)))


class MusicSeparator(nn.Module):
    """One instrument's part of 6 seconds of a stereo spectrum, after Open-Unmix."""

    shape, batch = (1, 255, 2, 2049), 16

    def __init__(self):
        super().__init__()
        self.first, self.rnn = (
            nn.Linear(2974, 512),
            lstm(512, 256, num_layers=3, bidirectional=True),
        )
        self.out = dense(1024, 512, 4098)

    def forward(self, x):
        y = self.first(x[..., :1487].flatten(2)).tanh()
        return x * self.out(torch.cat([y, self.rnn(y)[0]], 2)).relu().reshape(x.shape)


class SpeechRecognizer(nn.Module):
    """Letters from 2 seconds of a spectrum, after Deep Speech 2."""

    batch = 16

    def __init__(self, n=4):
        super().__init__()
        self.shape, c = (1, 1, 50 * n, 161), 8 * n
        self.convs = nn.Sequential(
            block(1, c, (11, 41), 2, (5, 20), act=nn.ReLU6),
            block(c, c, (11, 21), (1, 2), (5, 10), act=nn.ReLU6),
        )
        self.rnn = gru(41 * c, 16 * c, num_layers=1 + n, bidirectional=True)
        self.out = nn.Linear(32 * c, 29)

    def forward(self, x):
        return self.out(self.rnn(frames(self.convs(x)))[0]).log_softmax(2)


class KeywordSpotter(nn.Module):
    """One of 12 commands in a second of sound, after the large LSTM of "Hello Edge"."""

    shape, batch = (1, 49, 10), 64

    def __init__(self):
        super().__init__()
        self.rnn, self.out = lstm(10, 344), nn.Linear(344, 12)

    def forward(self, x):
        return self.out(self.rnn(x)[0][:, -1]).softmax(1)


class LanguageModel(nn.Module):
    """The next word after each of 35, after the medium Penn Treebank model of Zaremba et al."""

    shape, batch = (1, 35), 20

    def __init__(self, n=4):
        super().__init__()
        words, c = 2500 * n, 650 * n // 4
        self.words, self.rnn = nn.Embedding(words, c), lstm(c, c, num_layers=2)
        self.out = nn.Linear(c, words)

    def forward(self, x):
        return self.out(self.rnn(self.words(x))[0]).log_softmax(2)


class Tagger(nn.Module):
    """A label for each of 40 words, after Flair's sequence tagger."""

    shape, batch = (1, 40), 32

    def __init__(self, n=4):
        super().__init__()
        self.words, self.rnn = nn.Embedding(5000, 25 * n), lstm(25 * n, 64 * n, bidirectional=True)
        self.out = nn.Linear(128 * n, 17)

    def forward(self, x):
        return self.out(self.rnn(self.words(x))[0]).log_softmax(2)


PUBLISHED = [
    *(Diarizer, SpeakerEncoder, TextReader, BaseCaller, Denoiser, Enhancer, SpeechSeparator),
    *(MusicSeparator, SpeechRecognizer, KeywordSpotter, LanguageModel, Tagger),
]
