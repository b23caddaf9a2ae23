"""The socket between a rank and its monitor."""

from __future__ import annotations

import itertools
import json
import socket
import threading
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple, TypeVar

from hvdsafe.model import messages
from hvdsafe.model.messages import Message
from hvdsafe.util import debug, linux, threads

Answer = TypeVar("Answer", bound=Message)
_WAIT = 1.0


class Request(NamedTuple):
    message: Message
    id: int | None  # None if no answer is expected


class Control:
    """Questions and answers in both directions, as lines of JSON. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket, is_intact: Callable[[], bool] = lambda: True) -> None:
        """`is_intact` says whether the descriptor is still ours. A program may close it and reuse the number."""
        self._connection, self._is_intact = connection, is_intact
        self._connection.settimeout(_WAIT)
        self._unread = bytearray()
        self._send_lock = threading.Lock()
        self._ids = itertools.count()
        self._open: dict[int, Future[Any]] = {}

    def tell(self, message: Message) -> None:
        self._send(False, None, message)

    def ask(self, message: Message, answer_kind: type[Answer]) -> Future[Answer | None]:
        """The future's result is None if the other side has no answer, or has gone."""
        number = next(self._ids)
        future = self._open[number] = Future()
        if not self._send(False, number, message):
            self._settle(number, None)
        return future

    def ask_within(self, seconds: float, message: Message, answer_kind: type[Answer]) -> Answer | None:
        return threads.result_within(self.ask(message, answer_kind), seconds)

    def answer(self, request: Request, answer: Message | None) -> None:
        if request.id is not None:
            self._send(True, request.id, answer)

    def receive(self, seconds: float = 0.0) -> Request | None:
        """Returns the next request, or None after an answer or a wait. Raises EOFError once the other side is gone."""
        if seconds and b"\n" not in self._unread:
            linux.pipe_events(self._connection.fileno(), seconds)
        line = self._next_line()
        with debug.ignoring(ValueError):  # a send that timed out left half a line
            if line:
                is_answer, number, packed = json.loads(line)
                if not is_answer:
                    return Request(messages.unpack(packed), number)
                self._settle(number, None if packed is None else messages.unpack(packed))
        return None

    def _next_line(self) -> bytearray | None:
        while b"\n" not in self._unread:
            chunk = b""
            try:
                if self._is_intact() and not linux.pipe_events(self._connection.fileno(), _WAIT):
                    return None
                chunk = self._connection.recv(1 << 16) if self._is_intact() else b""
            except socket.timeout:
                return None
            except (OSError, ValueError) as error:  # the second once it is detached
                debug.ignored(error)
            if not chunk:
                for number in list(self._open):
                    self._settle(number, None)
                raise EOFError
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def hang_up(self) -> None:
        """Ends the wait of the receiving thread."""
        with debug.ignoring(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def detach(self) -> None:
        """Stops using the descriptor, which its owner closes."""
        self._connection.detach()

    def _settle(self, number: int, answer: Message | None) -> None:
        future = self._open.pop(number, None)
        if future is not None:
            future.set_result(answer)

    def _send(self, is_answer: bool, number: int | None, message: Message | None) -> bool:
        line = json.dumps([is_answer, number, None if message is None else messages.pack(message)])
        if not self._is_intact() or not self._send_lock.acquire(timeout=_WAIT):
            return False
        try:
            self._connection.sendall(line.encode() + b"\n", socket.MSG_NOSIGNAL)
        except OSError as error:
            debug.ignored(error)
            return False
        finally:
            self._send_lock.release()
        return True
