"""The exceptions that hvdsafe raises."""

from __future__ import annotations

from collections.abc import Sequence


class Error(Exception):
    """Base class of hvdsafe's exceptions."""


class OptionError(Error, ValueError):
    """An option or argument has an unknown name or a bad value."""


class UsageError(Error, RuntimeError):
    """A call was made where it cannot work, such as before `init`."""


class MismatchError(Error, RuntimeError):
    """Ranks met in different barriers or votes, and nothing ended the job."""


class PeerError(Error, RuntimeError):
    """The data of another rank raised an exception. `ranks` lists those ranks."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class CudaError(Error, RuntimeError):
    """The CUDA driver reported an error."""


class CudaTimeout(Error, TimeoutError):
    """The GPU did not finish its work in time."""


class FileError(Error):
    """A report or job folder is missing, damaged or from a newer release."""


class ForeignFileError(FileError):
    """The file is whole, but another program's or a newer release's, so it must not be overwritten."""
