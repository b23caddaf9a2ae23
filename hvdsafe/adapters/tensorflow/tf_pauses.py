"""Tells the monitor when TensorFlow frees a tf.data iterator, at which it may sleep.

The thread that tunes the pipeline can miss its order to stop, and whoever frees the iterator then waits for that
thread's next turn. The time between two turns doubles up to a minute, so it is never more than the iterator's age.
"""

from __future__ import annotations

import time
import weakref
from typing import Any

from hvdsafe.adapters.late_hooks import Place
from hvdsafe.model.state import Phase
from hvdsafe.record.writer import recorder

_LONGEST_SLEEP = 60.0
_made_at: weakref.WeakKeyDictionary[Any, dict[object, float]] = weakref.WeakKeyDictionary()  # by session and op


def _note_freeing(made_at: float) -> None:
    # At exit, this runs long before Python frees the iterator, which grows older meanwhile.
    is_exiting = recorder.facts.phase >= Phase.EXITING
    recorder.note_pause(_LONGEST_SLEEP if is_exiting else min(time.monotonic() - made_at, _LONGEST_SLEEP))


def _note_iterator(iterator: Any, dataset: Any = None, *_: Any, **__: Any) -> None:
    if dataset is not None:  # or else it only stands for another inside a tf.function
        weakref.finalize(iterator, _note_freeing, time.monotonic())  # at the latest, as Python exits


def note_initializer(session: Any, key: object) -> None:
    # A Session frees an iterator when the op that made it runs again.
    made_at = _made_at.setdefault(session, {})
    if key in made_at:
        _note_freeing(made_at[key])
    made_at[key] = time.monotonic()


def _note_closing(session: Any) -> None:
    if session in _made_at:
        _note_freeing(min(_made_at.pop(session).values()))


PLACES = (
    Place("tensorflow.python.data.ops.iterator_ops", "OwnedIterator", "__init__", after=_note_iterator),
    Place("tensorflow.python.client.session", "BaseSession", "close", before=_note_closing),
)
