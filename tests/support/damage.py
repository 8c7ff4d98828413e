"""Damages model files, and takes each copy through to a run in a process that is allowed to die."""

import multiprocessing
import os
import resource
import signal
import tempfile
import traceback
import warnings
from typing import NamedTuple

import numpy as np

import cellgate

MEMORY = 2 * 2**30  # bytes of address space
SECONDS = 20  # of processor time for one copy, compiling included
COPIES_PER_PROCESS = 400  # compiled code is never freed
LARGEST_INPUT = 2**22  # elements; a model that asks for more is only loaded and compiled

AWKWARD = [0, 1, -1, 2, 3, 7, 127, 128, 255, 256, 65535, 10**6, 2**30, 2**31 - 1, -(2**31)]


class Fault(NamedTuple):
    index: int
    data: bytes
    report: str

    def __repr__(self):
        return f"copy {self.index}: {self.report}"


def damage_bytes(data, rng):
    """A few changes of the kinds that disks, downloads and faulty writers make."""
    copy = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other = (int(n) for n in rng.integers(len(copy), size=2))
        span = int(rng.integers(1, 17))
        match rng.choice(7, p=[0.35, 0.25, 0.2, 0.08, 0.05, 0.05, 0.02]):
            case 0:
                copy[at] ^= 1 << int(rng.integers(8))
            case 1:
                copy[at] = int(rng.integers(256))
            case 2:
                word = int(rng.choice(AWKWARD)).to_bytes(4, "little", signed=True)
                copy[at & ~3 : (at & ~3) + 4] = word
            case 3:
                piece = copy[other : other + span]
                copy[at : at + len(piece)] = piece
            case 4:
                del copy[at + 1 : at + 1 + span]
            case 5:
                copy[at:at] = rng.bytes(span)
            case 6:
                del copy[at + 1 :]
    return bytes(copy)


def copies(originals, count, seed=0, damages=(damage_bytes,)):
    """`count` damaged copies. Each depends only on the seed and its number."""
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        damage = damages[rng.integers(len(damages))]
        yield damage(originals[index % len(originals)], rng)


def exercise(data, backend="cpu"):
    """Load, run and stream. Free axes get one length, as they may have to agree."""
    model = cellgate.load(data)
    session = cellgate.Session(model, backend=backend, threads=1)
    shapes = [[3 if n is None else n for n in x.shape] for x in model.inputs]
    if sum(np.prod(shape, dtype=object) for shape in shapes) <= LARGEST_INPUT:
        arrays = tuple(np.ones(s, x.dtype) for s, x in zip(shapes, model.inputs, strict=True))
        session.run(arrays)
        session.stream().run(arrays)


class Campaign:
    """`faults` has each crash, hang, warning and foreign error. The rest ran or were refused."""

    def __init__(self, files, backend="cpu"):
        self.faults, self.ran, self.refused = [], 0, 0
        with tempfile.TemporaryDirectory() as cache:
            worker = _Worker(backend, cache)
            for index, data in enumerate(files):
                report = worker.try_out(data)
                self.ran += report == "ran"
                self.refused += report == "refused"
                if report not in ("ran", "refused"):
                    self.faults.append(Fault(index, data, report))
                if not worker.process.is_alive() or (index + 1) % COPIES_PER_PROCESS == 0:
                    worker.stop()
                    worker = _Worker(backend, cache)
            worker.stop()


class _Worker:
    def __init__(self, backend, cache):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, backend, cache), daemon=True)
        self.process.start()
        theirs.close()

    def try_out(self, data):
        self.pipe.send_bytes(data)
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            code = self.process.exitcode
            return "hang" if code == -signal.SIGPROF else f"crash with exit code {code}"

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe, backend, cache):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["CELLGATE_CACHE"] = cache
    warnings.simplefilter("error", RuntimeWarning)
    while True:
        data = pipe.recv_bytes()
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # ends the process, in native code too
        try:
            exercise(data, backend)
        except cellgate.Error:
            pipe.send("refused")
        except Exception:
            pipe.send(traceback.format_exc(limit=-6))
        else:
            pipe.send("ran")
