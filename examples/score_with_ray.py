"""Scores a data set with Ray Data, on this machine or on the cluster that Ray is pointed at.

pip install "ray[data]"
python examples/score_with_ray.py MODEL ROWS.npy SCORES.npy
"""

import argparse

import numpy as np
import ray

import cellgate


class Scorer:
    """Each worker gets the model as a pickle, and compiles it for its own processor."""

    def __init__(self, model):
        self.session = cellgate.Session(model, threads=1)

    def __call__(self, batch):
        return {"row": batch["row"], "score": self.session.run(batch["x"])[0]}


def score(model, rows, workers=2):
    """The model's first output for each row, in order."""
    data = ray.data.from_items([{"row": i, "x": x} for i, x in enumerate(rows)])
    scored = data.map_batches(
        Scorer,
        fn_constructor_args=(model,),
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    return np.stack([item["score"] for item in sorted(scored.take_all(), key=lambda i: i["row"])])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "rows", "scores"):
        parser.add_argument(name)
    options = parser.parse_args()
    np.save(options.scores, score(cellgate.load(options.model), np.load(options.rows)))
