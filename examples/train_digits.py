"""Train an LSTM to read handwritten digits a row at a time, and save it in full int8.

    pip install torch scikit-learn
    python examples/train_digits.py
    cellgate run examples/digits_int8.tflite examples/digits.npy

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998): 1,797 images of 8 x 8 pixels.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import cellgate

EPOCHS, BATCH = 60, 64


class Reader(nn.Module):
    """From images [batch, 8, 8], with ink from 0 to 1, to the probability of each digit."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 48, batch_first=True)
        self.head = nn.Linear(48, 10)

    def scores(self, image: torch.Tensor) -> torch.Tensor:
        rows, _ = self.lstm(image)
        return self.head(rows[:, -1])

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"probabilities": self.scores(image).softmax(-1)}


def train(images: torch.Tensor, labels: torch.Tensor) -> Reader:
    module = Reader()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            noisy = images[rows] + 0.15 * torch.randn(len(rows), 8, 8)
            loss = nn.functional.cross_entropy(module.scores(noisy), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    default = Path(__file__).with_name("digits_int8.tflite")
    parser.add_argument("output", nargs="?", type=Path, default=default)
    output = parser.parse_args().output

    torch.manual_seed(0)
    digits = load_digits()
    images, held_out, labels, answers = train_test_split(
        digits.images.astype(np.float32) / 16, digits.target, test_size=0.2, random_state=0
    )
    module = train(torch.from_numpy(images), torch.from_numpy(labels))

    model = cellgate.from_torch(module, (torch.from_numpy(images[:1]),))
    cellgate.quantize(model, images, full_integer=True).save(output)

    for name, version in (("float32", model), ("int8", cellgate.load(output))):
        (probabilities,) = cellgate.Session(version).run(held_out)
        accuracy = np.mean(probabilities.argmax(1) == answers)
        print(f"{name}: {accuracy:.1%} of {len(answers)} held-out digits")
    print(f"saved {output} ({output.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()
