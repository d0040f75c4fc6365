"""Errors that reach the user as a message and an exit status, never as a traceback."""

import contextlib
from collections.abc import Iterator

GATE_FAILED = 1  # the exit status where a check that the user asked for fails
OUT_OF_MEMORY = (
    "The engine ran out of memory. Stop what else uses the device, or lower --kv-fraction or "
    "--max-num-tokens."
)


class BatchscopeError(Exception):
    exit_status = 2


class InputError(BatchscopeError):
    """A flag, file or setting is wrong."""


class DoesNotFit(InputError):
    """The settings need more memory than the device has."""


class ServerError(BatchscopeError):
    """The server could not be reached, or died."""

    exit_status = 3


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:  # a full disk, a folder that cannot be written
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)


def is_out_of_memory(error: Exception) -> bool:
    # torch has a class for its GPU allocator's; the driver's, cuBLAS's and the CPU's are told by their words.
    words = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(each in str(error) for each in words)


@contextlib.contextmanager
def as_our_errors() -> Iterator[None]:
    """Around a command or a function of the API: what the system or the device refuses is no bug of ours."""
    try:
        yield
    except OSError as error:
        raise InputError(describe(error)) from error
    except RuntimeError as error:  # of an engine in this process
        if is_out_of_memory(error):
            raise ServerError(OUT_OF_MEMORY) from error
        raise


def refuse_newer_format(place: object, version: int, supported: int) -> None:
    if version > supported:
        raise InputError(
            f"{place} has format version {version}, and this batchscope reads up to {supported}. "
            "Upgrade batchscope."
        )
