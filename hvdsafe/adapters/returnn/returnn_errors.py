"""RETURNN catches the error that ends a training, saves the model, and exits with a plain status. This keeps it."""

from __future__ import annotations

from typing import Any

# What a rank raises on hearing of another's error, and how a user's callback asks for the end.
_NO_FAILURE = ("Some other Horovod peer failed", "CancelTrainingException")

caught: Exception | None = None


def note_end_of_run(runner: Any) -> None:
    global caught
    error = runner.run_exception
    is_failure = isinstance(error, Exception) and not any(words in repr(error) for words in _NO_FAILURE)
    caught = error if is_failure else None
