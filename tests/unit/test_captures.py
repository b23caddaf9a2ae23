import threading

from hvdsafe.gpu.captures import Captures
from tests.jobs.harness import LIMIT, wait_until


class Graph:
    pass


def may_probe(captures):
    with captures.held_off() as is_harmless:
        return is_harmless


def test_no_probe_runs_until_every_capture_has_ended_or_is_gone():
    captures, ended, dropped = Captures(), Graph(), Graph()
    captures.begin(ended)
    captures.begin(dropped)
    captures.end(ended)
    assert not may_probe(captures)
    del dropped
    assert may_probe(captures)


def test_a_capture_waits_for_a_probe_that_is_under_way():
    captures, graph = Captures(), Graph()
    capturing = threading.Thread(target=captures.begin, args=[graph])
    with captures.held_off() as is_harmless:
        capturing.start()
        wait_until(lambda: not may_probe(captures), lambda: "the capture")
        assert is_harmless and capturing.is_alive()
    capturing.join(LIMIT)
    assert not capturing.is_alive()
