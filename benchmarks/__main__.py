"""Runs every CPU benchmark, each in its own process: `python -m benchmarks`."""

import argparse
import os
import subprocess
import sys

from cellgate.backend.cpu import host


def run(name, *options, isa=None):
    print(f"== {' '.join([name, *options])} on {isa or host.chosen().name}", flush=True)
    environment = os.environ | ({host.VARIABLE: isa} if isa else {})
    command = [sys.executable, "-m", f"benchmarks.{name}", *options]
    subprocess.run(command, env=environment, check=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", default="1", help="of the random shapes and models")
parser.add_argument("--models", help="the folder of published models")
parser.add_argument("--chart", help="an image file to draw")
given = parser.parse_args()

run(
    "layers",
    "--seed",
    given.seed,
    "--threads",
    "1",
    *(["--chart", given.chart] * bool(given.chart)),
)
run("layers", "--seed", given.seed, "--threads", "2")
if "avx2" in [isa.name for isa in host.instruction_sets()[1:]]:
    run("layers", "--random", "0", isa="avx2")
run("variants")
if given.models:
    run("models", given.models)
run("untuned", "--seed", given.seed)
run("accelerate")
run("overheads")
