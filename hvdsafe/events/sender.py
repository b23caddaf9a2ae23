"""The process that delivers one event to all receivers at once. It prints `[name, failure]` as each one is done.

A library's error may quote the URL, so no error's text is ever passed on.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from typing import Any, Callable

import requests
from requests.adapters import HTTPAdapter

from hvdsafe.events import services
from hvdsafe.events.delivery import Receivers
from hvdsafe.events.event import JobEvent
from hvdsafe.util import codec, debug, threads
from hvdsafe.util.text import printable

_FIRST_PAUSE = 0.5  # it doubles with each try


class _PatientAdapter(HTTPAdapter):
    """Sends again after a 429 or a 5xx, for as long as the next try comes before the deadline."""

    deadline = 0.0

    def send(self, *arguments: Any, **keywords: Any) -> requests.Response:
        pause = _FIRST_PAUSE
        while True:
            answer = super().send(*arguments, **keywords)
            with debug.ignoring(KeyError, ValueError):  # Discord gives fractions, which urllib3's Retry refuses
                pause = max(pause, float(answer.headers["Retry-After"]))
            is_passing = answer.status_code == 429 or answer.status_code >= 500
            if not is_passing or time.monotonic() + pause + _FIRST_PAUSE > self.deadline:
                return answer
            answer.close()
            time.sleep(pause)
            pause *= 2


def send_to(url: str, event: JobEvent) -> str:
    known = services.for_apprise(url)
    return post(url, event) if known is None else send_through_apprise(known, event)


def post(url: str, event: JobEvent) -> str:
    try:
        # After a redirect the event would be dropped, or go to a host that the user did not name.
        answer = requests.post(url, json=event, allow_redirects=False, stream=True)
    except requests.exceptions.SSLError:
        return "TLS failed; for a private certificate authority, set REQUESTS_CA_BUNDLE"
    except requests.ConnectionError:
        return "no connection; compute nodes may need https_proxy"
    return "" if 200 <= answer.status_code < 300 else f"it answered with HTTP status {answer.status_code}"


def send_through_apprise(url: str, event: JobEvent) -> str:
    try:
        import apprise
    except ImportError:
        return "it needs Apprise: pip install 'hvdsafe[notify]'"

    service = apprise.Apprise()
    if not service.add(url):
        return "Apprise does not accept the URL; a newer Apprise may"
    # The title has the name too, since a service's limit on the length cuts the text off before it.
    title = services.without_markup(printable(f"hvdsafe: {event['event']} {event['name']}".rstrip()))
    is_sent = service.notify(event["text"], title, body_format=apprise.NotifyFormat.TEXT)
    return "" if is_sent else "Apprise could not send it"


def run_command(receivers: Receivers, event: JobEvent) -> str:
    python_path = {} if receivers.python_path is None else {"PYTHONPATH": receivers.python_path}
    status = subprocess.run(
        receivers.command,
        shell=True,
        input=json.dumps(event).encode() + b"\n",
        stdout=sys.stderr,
        cwd=receivers.directory,
        env={**os.environ, **python_path},
        check=False,
    ).returncode
    return f"it ended with status {status}" if status else ""


def _send(name: str, send: Callable[[], str]) -> None:
    try:
        failure = send()
    except Exception as error:  # noqa: BLE001 - it becomes the one warning
        failure = f"sending failed with {type(error).__name__}"
    os.write(1, json.dumps([name, failure]).encode() + b"\n")


def main() -> None:
    order = json.load(sys.stdin.buffer)
    event, receivers = order["event"], codec.decode(Receivers, order["receivers"])
    deadline = time.monotonic() + receivers.seconds
    # Apprise makes its own sessions, and does not say why a service has refused.
    _PatientAdapter.deadline, vars(requests.sessions)["HTTPAdapter"] = deadline, _PatientAdapter
    sinks = [partial(send_to, url, event) for url in receivers.urls]
    if receivers.command:
        sinks.append(partial(run_command, receivers, event))
    sending = [threads.start("send", partial(_send, name, sink)) for name, sink in zip(receivers.names, sinks)]
    if not all(threads.finishes(one, deadline - time.monotonic()) for one in sending):
        os.killpg(0, signal.SIGKILL)  # with the command, even if the monitor has gone by now


if __name__ == "__main__":
    main()
