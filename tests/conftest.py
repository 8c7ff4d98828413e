"""`engine`: every compiled backend that this machine has, each instruction set apart."""

import shutil

import pytest

import cellgate
from cellgate.api import loading
from cellgate.backend.cpu.isa import host
from harness.shared import need

ENGINES = [*(isa.name for isa in host.instruction_sets()), "opencl"]
ENGINES += ["cuda"] * bool(shutil.which("nvidia-smi"))
GPUS = ("opencl", "cuda")


@pytest.fixture(autouse=True, scope="session")
def without_cached_models():
    """Every load runs the readers and the passes. tests/api/test_loading.py turns the cache on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "LARGEST_CACHED", -1)
        yield


# Each engine compiles every kernel again, so only this machine's own are among the quick tests.
@pytest.fixture(
    params=[
        pytest.param(e, marks=[pytest.mark.slow] * (e not in (ENGINES[0], "cuda"))) for e in ENGINES
    ]
)
def engine(request, monkeypatch):
    """`engine(model, **options)` makes a session; `engine.name` says of what."""
    if request.param in GPUS:
        found = cellgate.backends()[request.param]
        need(found.available, f"a device for {request.param} ({found.detail})")
    else:
        monkeypatch.setenv(host.VARIABLE, request.param)

    def session(model, **options):
        return cellgate.Session(
            model, backend=request.param if request.param in GPUS else "cpu", **options
        )

    session.name, session.on_gpu = request.param, request.param in GPUS
    return session
