"""Draw the digits 0 to 9 with a round pen, and save them as digits.npy for digits_int8.tflite.

Like the images that the model learnt from, each is 32 x 32 dots counted in blocks of 4 x 4.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np

PEN = 3.0  # radius, in dots

# The path of each digit, as "x,y" from the top left.
STROKES = [
    "16,3 10,6 8,16 10,26 16,29 22,26 24,16 22,6 16,3",
    "13,10 18,3 17,16 17,29",
    "9,8 12,3 17,3 19,9 17,18 11,28 26,29",
    "9,5 15,2 21,5 16,14 23,18 24,24 18,29 10,28",
    "18,2 7,19 25,19 22,11 18,30",
    "24,3 10,3 9,13 18,14 22,20 18,28 10,29",
    "16,2 11,9 9,20 13,28 21,29 25,24 21,18 11,19",
    "9,3 22,3 22,10 17,19 12,30 17,17 9,17 26,16",
    "16,2 10,6 12,12 20,20 21,26 16,30 11,26 12,20 21,10 21,4 16,2",
    "21,5 15,2 9,6 10,13 16,15 22,12 21,5 24,18 22,27 11,29",
]


def draw(stroke: str) -> np.ndarray:
    corners = np.array([point.split(",") for point in stroke.split()], float)
    path = np.concatenate([np.linspace(a, b, 50) for a, b in pairwise(corners)])
    y, x = np.mgrid[:32, :32, :1][:2] + 0.5
    ink = (np.hypot(x - path[:, 0], y - path[:, 1]) <= PEN).any(-1)
    return ink.reshape(8, 4, 8, 4).mean((1, 3), dtype=np.float32)


if __name__ == "__main__":
    np.save(Path(__file__).with_name("digits.npy"), np.stack([draw(s) for s in STROKES]))
