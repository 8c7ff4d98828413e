"""Recurrent networks of the kinds that people ship, with random weights.

Each is made from `n`, which scales its widths, and has `shape`: that of one input.
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def lstm(inputs, cells, **options):
    return nn.LSTM(inputs, cells, batch_first=True, **options)


def gru(inputs, cells, **options):
    return nn.GRU(inputs, cells, batch_first=True, **options)


def block(inputs, outputs, *window, conv=nn.Conv2d, act=nn.ReLU, **options):
    norm = nn.BatchNorm1d if conv is nn.Conv1d else nn.BatchNorm2d
    return nn.Sequential(conv(inputs, outputs, *window, **options), norm(outputs), act())


def frames(x):
    """[batch, channels, time, bands] as [batch, time, features]."""
    return x.transpose(1, 2).flatten(2)


class Crnn(nn.Module):
    """Text recognition with a VGG stack."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 1, 32, 50 + 25 * n), 16 * n
        self.convs = nn.Sequential(
            *(block(1, c, 3, 1, 1), nn.MaxPool2d(2), block(c, 2 * c, 3, 1, 1), nn.MaxPool2d(2)),
            *(block(2 * c, 4 * c, 3, 1, 1), nn.MaxPool2d((2, 1))),
            *(block(4 * c, 4 * c, 3, 1, 1), nn.MaxPool2d((2, 1)), block(4 * c, 4 * c, 2)),
        )
        self.rnn = lstm(4 * c, 3 * c, num_layers=2, bidirectional=True)
        self.out = nn.Linear(6 * c, 37)

    def forward(self, x):
        return self.out(self.rnn(self.convs(x).squeeze(2).transpose(1, 2))[0]).log_softmax(2)


class Cldnn(nn.Module):
    """A keyword spotter."""

    def __init__(self, n):
        super().__init__()
        self.shape = (1, 1, 49 + 17 * (n - 1), 40)
        self.convs = nn.Sequential(block(1, 12 * n, (5, 8), (1, 2)), nn.MaxPool2d((1, 3)))
        self.rnn = lstm(60 * n, 48 * n)
        self.out = nn.Sequential(nn.Linear(48 * n, 64), nn.ReLU(), nn.Linear(64, 12))

    def forward(self, x):
        return self.out(self.rnn(frames(self.convs(x)))[0][:, -1]).softmax(1)


class DeepSpeech(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 1, 50 * n, 81), 8 * n
        self.convs = nn.Sequential(
            block(1, c, (11, 21), 2, (5, 10), act=nn.ReLU6),
            block(c, c, (11, 11), (1, 2), 5, act=nn.ReLU6),
        )
        self.rnn = gru(21 * c, 100 * n, num_layers=3, bidirectional=True)
        self.out = nn.Linear(200 * n, 29)

    def forward(self, x):
        return self.out(self.rnn(frames(self.convs(x)))[0]).log_softmax(2)


class Rnnoise(nn.Module):
    """Band gains for a noise suppressor: one frame when small."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, n * n, 42), 24 * n
        self.first, self.out = nn.Linear(42, c), nn.Linear(4 * c, 22)
        self.voice, self.noise = gru(c, c), gru(2 * c + 42, 2 * c)
        self.gains = gru(3 * c + 42, 4 * c)

    def forward(self, x):
        first = self.first(x).tanh()
        voice = self.voice(first)[0]
        noise = self.noise(torch.cat([first, voice, x], 2))[0]
        return self.out(self.gains(torch.cat([voice, noise, x], 2))[0]).sigmoid()


class Crn(nn.Module):
    """Speech enhancement: an encoder and a decoder with skips, around an LSTM."""

    def __init__(self, n):
        super().__init__()
        self.shape, widths = (1, 1, 10 * n, 159), [1, 8 * n, 16 * n, 16 * n, 8 * n]
        pairs, window = list(pairwise(widths)), ((2, 3), (1, 2))
        self.down = nn.ModuleList(block(a, b, *window, (1, 0), act=nn.ELU) for a, b in pairs)
        self.up = nn.ModuleList(
            block(2 * b, a, *window, conv=nn.ConvTranspose2d, act=nn.ELU) for a, b in pairs[::-1]
        )
        self.rnn = lstm(72 * n, 72 * n, num_layers=2)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := layer(x)[:, :, :-1])
        x = self.rnn(frames(x))[0].unflatten(2, (-1, 9)).transpose(1, 2)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1))[:, :, :-1]
        return x


class Dprnn(nn.Module):
    """Speech separation: LSTMs within chunks and across them."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 1, 8 * 20 * 5 * n + 8), 16 * n
        self.encode, self.decode = nn.Conv1d(1, c, 16, 8), nn.ConvTranspose1d(c, 1, 16, 8)
        self.rnns = nn.ModuleList(lstm(c, 2 * c, bidirectional=True) for _ in range(4))
        self.mixes = nn.ModuleList(nn.Linear(4 * c, c) for _ in range(4))
        self.norms = nn.ModuleList(nn.GroupNorm(1, c) for _ in range(4))
        self.mask = nn.Sequential(nn.PReLU(), nn.Conv1d(c, c, 1), nn.Sigmoid())

    def forward(self, x):
        encoded = self.encode(x).relu()
        x = encoded.unflatten(2, (-1, 20))
        for rnn, mix, norm in zip(self.rnns, self.mixes, self.norms, strict=True):
            y = mix(rnn(x[0].permute(1, 2, 0))[0]).permute(2, 0, 1)[None]
            x = (x + norm(y)).transpose(2, 3)
        return self.decode(encoded * self.mask(x.flatten(2)))


class Tagger(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.shape, self.words = (n, 23), nn.Embedding(5000, 50 * n)
        self.rnn, self.out = lstm(50 * n, 64 * n, bidirectional=True), nn.Linear(128 * n, 17)

    def forward(self, x):
        return self.out(self.rnn(self.words(x))[0]).log_softmax(2)


class LanguageModel(nn.Module):
    """The ten likeliest next words after each one."""

    def __init__(self, n):
        super().__init__()
        self.shape, self.words = (1, 5 * n), nn.Embedding(5000 * n, 64 * n)
        self.rnn, self.out = lstm(64 * n, 100 * n, num_layers=2), nn.Linear(100 * n, 5000 * n)

    def forward(self, x):
        return self.out(self.rnn(self.words(x))[0]).softmax(2).topk(10)[0]


class AttentionPooling(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 60 * n), 40 * n
        self.words, self.rnn = nn.Embedding(5000, 2 * c), gru(2 * c, c, bidirectional=True)
        self.score = nn.Sequential(nn.Linear(2 * c, c), nn.Tanh(), nn.Linear(c, 1), nn.Softmax(1))
        self.out = nn.Linear(2 * c, 5)

    def forward(self, x):
        x = self.rnn(self.words(x))[0]
        return self.out((x * self.score(x)).sum(1))


class Seq2seq(nn.Module):
    """An encoder, and a decoder that attends to it. The input is a source and then a target."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (2, 15 * n), 64 * n
        self.words, self.encode, self.decode = nn.Embedding(2000, c), lstm(c, c), lstm(c, c)
        self.out = nn.Sequential(nn.Linear(2 * c, c), nn.Tanh(), nn.Linear(c, 500 * n))

    def forward(self, x):
        memory, state = self.encode(self.words(x[:1]))
        y = self.decode(self.words(x[1:]), state)[0]
        context = (y @ memory.transpose(1, 2)).softmax(2) @ memory
        return self.out(torch.cat([y, context], 2)).log_softmax(2)


class Speaker(nn.Module):
    """An embedding from the mean and the deviation over time."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 80 * n, 40), 64 * n
        self.rnn, self.out = lstm(40, c, num_layers=3), nn.Linear(2 * c, 128)

    def forward(self, x):
        x = self.rnn(x)[0]
        return nn.functional.normalize(self.out(torch.cat([x.mean(1), x.std(1)], 1)))


class Packed(nn.Module):
    """Classifies padded sentences, whose lengths are found from their zeros."""

    def __init__(self, n):
        super().__init__()
        self.shape, self.words = (4 * n, 40), nn.Embedding(5000, 32 * n)
        self.rnn, self.out = gru(32 * n, 48 * n, bidirectional=True), nn.Linear(96 * n, 3)

    def forward(self, x):
        rows = pack_padded_sequence(self.words(x), (x > 0).sum(1), True, enforce_sorted=False)
        rows = pad_packed_sequence(self.rnn(rows)[0], True)[0]
        return self.out(rows.amax(1))


class Sensor(nn.Module):
    """Activity recognition from inertial sensors."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 9, 64 * n), 24 * n
        self.convs = nn.Sequential(
            block(9, c, 5, conv=nn.Conv1d), block(c, c, 5, conv=nn.Conv1d), nn.MaxPool1d(2)
        )
        self.rnn, self.out = lstm(c, 32 * n, num_layers=2), nn.Linear(32 * n, 6)

    def forward(self, x):
        return self.out(self.rnn(self.convs(x).transpose(1, 2))[0][:, -1]).softmax(1)


class SelfAttention(nn.Module):
    """Emotion recognition: an LSTM, then attention with four heads."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 70 * n, 39), 64 * n
        self.rnn, self.out = lstm(39, c // 2, bidirectional=True), nn.Linear(c, 7)
        self.attend, self.norm = nn.MultiheadAttention(c, 4, batch_first=True), nn.LayerNorm(c)

    def forward(self, x):
        x = self.rnn(x)[0]
        return self.out(self.norm(x + self.attend(x, x, x)[0]).amax(1))


class SoundEvents(nn.Module):
    """Events in each frame, from separable convolutions with squeeze and excitation."""

    def __init__(self, n):
        super().__init__()
        self.shape, c = (1, 1, 32 * n, 64), 16 * n
        self.convs = nn.Sequential(
            *(block(1, c, 3, 1, 1, act=nn.SiLU), nn.AvgPool2d((1, 4))),
            *(block(c, c, 3, 1, 1, groups=c), block(c, 2 * c, 1, act=nn.GELU), nn.AvgPool2d(2)),
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), block(2 * c, 2 * c, 1, act=nn.Sigmoid))
        self.rnn, self.out = gru(2 * c, 2 * c, bidirectional=True), nn.Linear(4 * c, 10)

    def forward(self, x):
        x = self.convs(x)
        return self.out(self.rnn((x * self.excite(x)).mean(3).transpose(1, 2))[0]).sigmoid()


ALL = [
    *(Crnn, Cldnn, DeepSpeech, Rnnoise, Crn, Dprnn, Tagger, LanguageModel, AttentionPooling),
    *(Seq2seq, Speaker, Packed, Sensor, SelfAttention, SoundEvents),
]
