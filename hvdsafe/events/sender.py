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
from typing import Callable

from hvdsafe.events.delivery import Receivers
from hvdsafe.events.event import JobEvent
from hvdsafe.util import codec, threads, values


def post(url: str, event: JobEvent) -> str:
    import requests

    try:
        # After a redirect the event would be dropped, or go to a host that the user did not name.
        answer = requests.post(url, json=event, allow_redirects=False, stream=True)
    except requests.exceptions.SSLError:
        return "TLS failed; for a private certificate authority, set REQUESTS_CA_BUNDLE"
    except requests.ConnectionError:
        return "no connection; compute nodes may need https_proxy"
    return "" if 200 <= answer.status_code < 300 else f"it answered with HTTP status {answer.status_code}"


def send_through_apprise(url: str, event: JobEvent) -> str:
    import apprise

    service = apprise.Apprise()
    if not service.add(url):
        return "Apprise does not accept the URL"
    is_sent = service.notify(event["text"], f"hvdsafe: {event['event']}", body_format=apprise.NotifyFormat.TEXT)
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
    sinks = [partial(post if values.is_web_url(url) else send_through_apprise, url, event) for url in receivers.urls]
    if receivers.command:
        sinks.append(partial(run_command, receivers, event))
    sending = [threads.start("send", partial(_send, name, sink)) for name, sink in zip(receivers.names, sinks)]
    if not all(threads.finishes(one, deadline - time.monotonic()) for one in sending):
        os.killpg(0, signal.SIGKILL)  # with the command, even if the monitor has gone by now


if __name__ == "__main__":
    main()
