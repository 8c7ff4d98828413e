"""Every CPU benchmark, each in its own process: `python -m benchmarks [--seed N]`."""

import os
import subprocess
import sys

from cellgate.backend.cpu import host

SHAPES = ["layers", *sys.argv[1:]]
RUNS = [
    (SHAPES, None),
    ([*SHAPES, "--threads", "2"], None),
    *(
        ([*SHAPES, "--random", "0"], isa.name)
        for isa in host.instruction_sets()[1:]
        if isa.name == "avx2"
    ),
    *(([name], None) for name in ("variants", "models", "accelerate", "overheads")),
]

for (name, *options), isa in RUNS:
    print(f"== {' '.join([name, *options])} on {isa or host.chosen().name}", flush=True)
    environment = os.environ | ({host.VARIABLE: isa} if isa else {})
    subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *options], env=environment, check=True
    )
