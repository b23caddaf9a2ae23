"""Lets the ranks of a Gloo job exchange a few values through horovodrun's rendezvous store, before Horovod is up."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import os
from typing import Any

from hvdsafe.adapters.polling import poll

_REQUEST_LIMIT = 30.0
_rounds = itertools.count()


class GlooStore:
    """Raises OSError if the store cannot be reached, or a rank does not come within `patience` seconds."""

    def __init__(self, rank: int, size: int, patience: float) -> None:
        self._rank, self._size, self._patience = rank, size, patience
        self._host = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        self._port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])

    def exchange(self, item: Any) -> list[Any]:
        """Returns every rank's item, in order. Rank 0 collects them, so that the store gets few requests."""
        scope = f"/hvdsafe-{next(_rounds)}"
        if self._rank:
            self._request("PUT", f"{scope}/{self._rank}", json.dumps(item).encode())
            return list(self._await(f"{scope}/all"))
        items = [item, *(self._await(f"{scope}/{rank}") for rank in range(1, self._size))]
        self._request("PUT", f"{scope}/all", json.dumps(items).encode())
        return items

    def _await(self, path: str) -> Any:
        return json.loads(poll(lambda: self._request("GET", path), self._patience))

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        # Not urllib, which would go through the proxy that many clusters set.
        connection = http.client.HTTPConnection(self._host, self._port, timeout=_REQUEST_LIMIT)
        with contextlib.closing(connection):
            try:
                connection.request(method, path, body)
                response = connection.getresponse()
                return response.read() if response.status == http.client.OK else b""
            except http.client.HTTPException as error:
                raise ConnectionError(repr(error)) from error
