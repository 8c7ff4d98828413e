"""Reads sound files for the speech examples, which need `pip install soundfile soxr`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

RATE = 16_000  # what the models were trained on
WIDE_ENOUGH = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")  # anything else is written as 16 bits

Samples = NDArray[np.float32]  # [channels, time], from -1 to 1


@dataclass(frozen=True)
class Recording:
    """The samples at `RATE`, and how the file had them."""

    samples: Samples
    rate: int
    length: int
    subtype: str

    @staticmethod
    def read(path: Path) -> "Recording":
        with path.open("rb") as file:
            try:
                with soundfile.SoundFile(file) as sound:
                    stored = sound.read(dtype="float32", always_2d=True)
            except soundfile.LibsndfileError as error:
                raise ValueError(f"{path} is not a sound file: {error.error_string}") from None
        if not np.isfinite(stored).all():
            raise ValueError(f"{path} has samples that are not numbers")
        samples = soxr.resample(stored, sound.samplerate, RATE).T
        return Recording(samples, sound.samplerate, len(stored), sound.subtype)

    def write_like(self, path: Path, samples: Samples) -> None:
        """A WAV file of other samples, with this recording's rate and length."""
        stored = soxr.resample(np.pad(samples.T, [(0, 2), (0, 0)]), RATE, self.rate)
        subtype = self.subtype if self.subtype in WIDE_ENOUGH else "PCM_16"
        with path.open("wb") as file:
            soundfile.write(file, stored[: self.length], self.rate, subtype, format="WAV")


def frames(samples: Samples, size: int, hop: int, after: int = 0) -> Samples:
    """[frames, channels, size]: the last `hop` samples of each are new, and silence lies around."""
    margins = (size - hop, after + hop)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, [(0, 0), margins]), size, 1)
    return windows[:, : samples.shape[1] + after : hop].swapaxes(0, 1)
