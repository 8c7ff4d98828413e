"""Times whole networks at their published sizes beside ONNX Runtime and PyTorch.

    python -m benchmarks.whole [--threads N] [--tails] [--folder KEEP] [NAME ...]

Every network runs at batch 1 and at a large batch, and every result is checked against the
rival's. Each mode has its own mean, since their targets differ:

    float     the ONNX file, against the faster of ONNX Runtime and PyTorch
    int8      ONNX Runtime's `quantize_dynamic` file, against the fastest of that and the above
    float16   the ONNX file with `float16=True` at batch 1, against the rivals' float32

"p99" is the 99th percentile over the median, where there were enough calls to tell. On one
thread, "bound" is the least time that the network's matrix products can take on this core (see
`bounds.py`), "reached" is that as a share of cellgate's time, and "at most" is the ratio that
cellgate would have if it took no longer.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import cellgate
from cellgate.text import table

from . import networks
from .bounds import Bound
from .timing import geometric_mean, samples

# The largest difference from the rival's float32, as a share of the largest output.
TOLERANCES = {"float": 1e-3, "int8": 0.2, "float16": 0.01}
# The geometric mean and the least ratio to reach, by mode and number of threads.
TARGETS = {
    ("float", 1): (1.4, 1.0),
    ("int8", 1): (1.5, 1.1),
    ("float16", 1): (2.0, 1.3),
    ("float", 8): (2.0, 1.0),
    ("int8", 8): (3.0, 1.5),
}


def export(module, stem):
    """Write the float file and the dynamic int8 file, unless they are there."""
    paths = stem.with_suffix(".onnx"), stem.with_suffix(".int8.onnx")
    if not paths[1].exists():
        from onnxruntime.quantization import quantize_dynamic

        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module, (networks.example(module),), paths[0], dynamo=False, **names)
        # Its integer convolutions are slower than its float ones, and it has no integer GRU.
        quantize_dynamic(*paths, op_types_to_quantize=["LSTM", "MatMul"])
    return paths


def onnx_runtime(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})


def contenders(module, stem, modes, threads):
    """Functions of an input array: cellgate's by mode, and the rivals' by name."""
    real, integer = export(module, stem)
    found = {
        mode: cellgate.Session(
            cellgate.load(integer if mode == "int8" else real),
            threads=threads,
            float16=mode == "float16",
        ).run
        for mode in modes
    }
    found["ORT"] = onnx_runtime(real, threads)
    found["PyTorch"] = lambda x: [module(torch.from_numpy(x))]
    if "int8" in modes:
        found["ORT int8"] = onnx_runtime(integer, threads)
    return found


def measure(module, graph, runs, x, options):
    """For each mode: the ratio, the ratio at the bound if there is one, and the cells of a row."""
    modes = [mode for mode in options.modes if mode != "float16" or len(x) == 1]
    if not modes:
        return
    (wanted,) = runs["ORT"](x)
    for mode in modes:
        error = np.abs(runs[mode](x)[0] - wanted).max() / np.abs(wanted).max()
        assert error < TOLERANCES[mode], (mode, error)
    timed = {name: partial(run, x) for name, run in runs.items() if name not in TOLERANCES}
    timed |= {mode: partial(runs[mode], x) for mode in modes}
    bound = Bound(module, graph, x, options.tails) if options.threads == 1 else None
    timed |= bound.probes(modes) if bound else {}
    times = samples(timed, options.rounds, options.burst, pause=0.03 * (options.threads > 1))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for mode in modes:
        rival = min(["ORT", "PyTorch", *["ORT int8"] * (mode == "int8")], key=medians.get)
        ours, theirs = medians[mode], medians[rival]
        cells = (*summary(times[mode]), rival, *summary(times[rival]))
        if least := bound and bound.seconds(mode, medians):
            cells += f"{least * 1e3:.2f}", f"{least / ours:.0%}", f"{theirs / least:.2f}"
        yield mode, theirs / ours, least and theirs / least, cells


def summary(times):
    median = statistics.median(times)
    p99 = f"{np.percentile(times, 99) / median:.2f}" if len(times) >= 100 else ""
    return f"{median * 1e3:.2f}", p99


def report(results, threads):
    for mode, rows in results.items():
        ratios, _, _, bounds, _ = zip(*rows, strict=True)
        heads = (mode, "batch", "ratio", "ms", "p99", "rival", "ms", "p99")
        heads += ("bound", "reached", "at most") if all(bounds) else ()
        print(table(heads, [(name, n, f"{r:.2f}", *rest) for r, name, n, _, rest in sorted(rows)]))
        line = f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
        line += f", target {TARGETS[mode, threads]}" if (mode, threads) in TARGETS else ""
        if all(bounds):
            line += f"; at most {geometric_mean(bounds):.2f}, least {min(bounds):.2f}"
        print(line, end="\n\n")


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="of the networks to time")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--modes", type=lambda text: text.split(","), default=list(TOLERANCES))
    parser.add_argument("--rows", type=int, help="the most in a batch; 8 for each thread if unset")
    parser.add_argument("--tails", action="store_true", help="long-tailed weights, as if trained")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--burst", type=float, default=0.05, help="the least seconds of a turn")
    parser.add_argument("--folder", type=Path, help="keeps the ONNX files for the next run")
    return parser.parse_args()


def main():
    options, results = parse(), {}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for kind in networks.named(options.names):
            module, name = networks.build(kind, tails=options.tails), kind.__name__
            stem = Path(options.folder or temporary, name + "-tails" * options.tails)
            runs = contenders(module, stem, options.modes, options.threads)
            graph = cellgate.load(stem.with_suffix(".onnx")).graph
            for batch in sorted({1, min(kind.batch, options.rows or 8 * options.threads)}):
                x = networks.example(module, batch).numpy()
                for mode, ratio, bound, rest in measure(module, graph, runs, x, options):
                    results.setdefault(mode, []).append((ratio, name, batch, bound, rest))
    report(results, options.threads)


if __name__ == "__main__":
    main()
