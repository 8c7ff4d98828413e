"""Everything that can be wrong with a file, model, array or device."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """Base class of every error that cellgate raises on purpose."""


class FileError(Error):
    """A file cannot be read or written, or is damaged."""


class ModelError(Error):
    """A model contradicts itself, or is past a stated limit."""


class UnsupportedError(Error):
    """A valid model needs something that cellgate, a backend or a target does not have."""


class InputError(Error):
    """An array or an option does not fit the model."""


class DeviceError(Error):
    """A backend or its device is missing, or failed."""


class OutOfMemoryError(Error, MemoryError):
    """The machine cannot hold a model, or a run at these shapes."""


@contextlib.contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"there is not enough memory to {purpose}") from error


class MissingPackageError(Error, ImportError):
    """A framework that cellgate does not install is needed."""


@contextlib.contextmanager
def needing_package(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise MissingPackageError(
            f"this needs {name}; install it with: pip install {name}"
        ) from None
