"""One monitor's place in the tree: states and answers go up, questions go down.

Only `post` may be used from other threads than the one that calls `exchange`.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Callable

import zmq

from hvdsafe.link import topology, wire
from hvdsafe.link.client import Client
from hvdsafe.link.interface import Link
from hvdsafe.link.roster import Roster, Round
from hvdsafe.link.sockets import LOOPBACK, Sockets, local_addresses
from hvdsafe.link.wire import Answer, Beat, Bye, News, PackedState, Question
from hvdsafe.model import messages
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.messages import Connect, Endpoint, Listen, Message, Notify
from hvdsafe.model.state import NEVER, Phase, Process, RankState
from hvdsafe.options import Options
from hvdsafe.util import debug
from hvdsafe.util.codec import Malformed
from hvdsafe.util.text import pack_ranks, unpack_ranks

_BATCH_DELAY = 0.02
_MESSAGES_PER_TURN = 512  # a flood cannot keep the monitor from its rank
_MAX_CHILDREN = 1024
_BEAT = wire.encode(Beat())


@dataclass
class _Uplink:
    """A superior, with a client for each of its addresses until one has answered."""

    rank: int
    clients: list[Client]
    heard_at: float = NEVER
    has_left: bool = False
    states: dict[int, PackedState] = field(default_factory=dict)
    answers: dict[tuple[str, Evidence], list[int]] = field(default_factory=dict)


class Node(Link):
    """`on_question` gets each question of a leader's, with the id to give to `answer`."""

    def __init__(
        self, rank: int, size: int, silence: Callable[[], float], on_question: Callable[[Message, str], None]
    ) -> None:
        self.rank, self.size = rank, size
        self.roster = Roster()
        self.poller = zmq.Poller()
        self.has_met_other_version = False
        self.notify = Notify()  # the first that any monitor has shared
        self._silence, self._on_question = silence, on_question
        self._server: zmq.Socket[bytes] | None = None
        self._uplinks: list[_Uplink] = []
        self._hosts: dict[int, str] = {}
        self._children: dict[bytes, None] = {}
        self._askers: dict[str, _Uplink | None] = {}  # where each recent question came from
        self._question_prefix, self._question_numbers = os.urandom(4).hex(), itertools.count()
        self._rounds: dict[str, Round] = {}
        self._flush_at: float | None = None
        self._connected_at = NEVER
        self._posted: collections.deque[Callable[[], object]] = collections.deque()
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.poller.register(self._wake_reader, zmq.POLLIN)

    def listen_if_hub(self, sockets: Sockets, order: Listen, options: Options) -> Endpoint:
        """Raises LinkError."""
        if not topology.is_hub(self.rank, self.size):
            return Endpoint(sockets.public_key)
        addresses = [LOOPBACK] if order.one_host else local_addresses(options.interface)
        is_everywhere = not order.one_host and not options.interface
        ports = (order.port, order.port) if order.port else options.ports
        self._server, port = sockets.listen("0.0.0.0" if is_everywhere else addresses[0], ports)
        self.poller.register(self._server, zmq.POLLIN)
        return Endpoint(sockets.public_key, tuple(addresses), port, is_everywhere)

    def connect(self, sockets: Sockets, order: Connect, now: float) -> None:
        self._connected_at = now
        sockets.admit(order.admitted)
        for hub in order.hubs:
            self._hosts[hub.rank] = hub.host
            if hub.endpoint is not None and hub.endpoint.port is not None:
                key, port = hub.endpoint.public_key, hub.endpoint.port
                addresses = [LOOPBACK] if hub.is_here and hub.endpoint.is_everywhere else hub.endpoint.addresses
                uplink = _Uplink(hub.rank, [sockets.connect(key, to, port) for to in addresses])
                for client in uplink.clients:
                    self.poller.register(client.socket, zmq.POLLIN)
                    self.poller.register(client.events, zmq.POLLIN)
                self._uplinks.append(uplink)

    def _hears(self, uplink: _Uplink, now: float) -> bool:
        return not uplink.has_left and now - max(uplink.heard_at, self._connected_at) <= self._silence()

    def leads(self, now: float) -> bool:
        return not any(self._hears(uplink, now) for uplink in self._uplinks)

    def own_state(self) -> RankState:
        return self.roster.states[self.rank]

    def states(self, now: float) -> list[RankState]:
        known, placeholder = self.roster.states, self._placeholder(now)
        return [
            known.get(rank) or placeholder._replace(rank=rank, host=self._hosts.get(rank, ""))
            for rank in range(self.size)
        ]

    def _placeholder(self, now: float) -> RankState:
        """Returns the state to assume for a rank that reports elsewhere, going by what is known of our superiors."""
        last_contact = max((uplink.heard_at for uplink in self._uplinks), default=NEVER)
        state = RankState(-1, seen_at=last_contact)
        if not self._uplinks or not all(uplink.has_left for uplink in self._uplinks):
            return state
        if any(self.roster.states[uplink.rank].process.is_unwatched for uplink in self._uplinks):
            return state._replace(process=Process(is_unwatched=True))
        return state._replace(phase=Phase.FINALIZING, process=Process(died_at=min(last_contact, now), status=0))

    def alarms(self) -> int:
        return self.roster.alarms

    def _relays(self, now: float) -> bool:
        # A standby stays quiet while its group's hub does the work.
        hub = topology.hubs_of(self.rank, self.size)[0]
        return not any(uplink.rank == hub and self._hears(uplink, now) for uplink in self._uplinks)

    def post(self, action: Callable[[], object]) -> None:
        """Runs `action` on the link's thread."""
        self._posted.append(action)
        with debug.ignoring(OSError):
            os.write(self._wake_writer, b".")

    def publish(self, state: RankState, now: float) -> None:
        self.roster.update(state)
        packed = wire.pack_state(state, now)
        for uplink in self._uplinks:
            uplink.states[state.rank] = packed
        self._flush_at = now

    def share(self, notify: Notify) -> None:
        """Passes on what is new in it to all other monitors, and later to those that connect."""
        completed = self.notify.completed_by(notify)
        if completed != self.notify:
            self.notify = completed
            self._send_down(wire.encode(completed))
            for uplink in self._uplinks:
                for client in uplink.clients:
                    client.send(wire.encode(completed))

    def ask(self, question: Message, ranks: Collection[int]) -> Round:
        question_id, answers = f"{self._question_prefix}-{next(self._question_numbers)}", Round(ranks)
        self._rounds = {question_id: answers}
        self._take_question(Question(question_id, messages.pack(question)), None, pass_down=True)
        return answers

    def answer(self, question_id: str, evidence: Evidence, now: float, state: RankState | None = None) -> None:
        if state is not None:
            self.roster.update(state)
            asker = self._askers.get(question_id)
            if asker:
                asker.states[state.rank] = wire.pack_state(state, now)
        self._take_answer(question_id, [self.rank], evidence)
        self._flush_at = now

    def leave(self, state: RankState, now: float) -> None:
        last = state._replace(process=state.process._replace(has_monitor_left=True))
        self._send_down(wire.encode(Bye(wire.pack_state(last, now))))
        self.publish(last, now)
        self.flush()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for uplink in self._uplinks:
            for client in uplink.clients:
                client.close()
        writer, self._wake_writer = self._wake_writer, -1
        os.close(writer)
        os.close(self._wake_reader)

    def exchange(self, seconds: float, clock: Callable[[], float]) -> list[int]:
        """Waits at most `seconds` for traffic, and deals with it. Returns the caller's descriptors that are ready."""
        if self._flush_at is not None:
            seconds = min(seconds, self._flush_at - clock())
        ready = dict(self.poller.poll(max(0, math.ceil(seconds * 1000))))
        now = clock()
        if self._wake_reader in ready:
            os.read(self._wake_reader, 4096)
        while self._posted:
            self._posted.popleft()()
        if self._server is not None and self._server in ready:
            for sender, message in self._receive(self._server):
                if isinstance(message, News):
                    self.take_news(sender, message, now)
                elif isinstance(message, Notify):
                    self.share(message)
        for uplink in self._uplinks:
            self._serve_uplink(uplink, ready, now)
        if self._flush_at is not None and clock() >= self._flush_at:
            self.flush()
        return [source for source in ready if isinstance(source, int) and source != self._wake_reader]

    def _serve_uplink(self, uplink: _Uplink, ready: Collection[object], now: float) -> None:
        for client in uplink.clients:
            if client.events in ready:
                client.read_events()
            if client.is_new and self.rank in self.roster.states:
                client.is_new = False
                self.publish(self.own_state(), now)
                client.send(wire.encode(self.notify))
        for client in [client for client in uplink.clients if client.socket in ready]:
            for _, message in self._receive(client.socket):
                uplink.heard_at = now
                self._keep_only(uplink, client)
                self._from_above(uplink, message, now)

    def _keep_only(self, uplink: _Uplink, client: Client) -> None:
        for other in uplink.clients:
            if other is not client:
                self.poller.unregister(other.socket)
                self.poller.unregister(other.events)
                other.close(linger=0)
        uplink.clients = [client]

    def _from_above(self, uplink: _Uplink, message: Message, now: float) -> None:
        with debug.ignoring(Malformed):
            if isinstance(message, Question):
                self._take_question(message, uplink, pass_down=self._relays(now))
            elif isinstance(message, Notify):
                self.share(message)
            elif isinstance(message, Bye):
                self._take_state(wire.unpack_state(message.state, now, self.size))
                uplink.has_left = True

    def take_news(self, sender: bytes, news: News, now: float) -> None:
        assert self._server is not None
        if sender not in self._children:
            self._server.send_multipart([sender, wire.encode(self.notify)], zmq.NOBLOCK)
        self._children.pop(sender, None)
        self._children[sender] = None
        if len(self._children) > _MAX_CHILDREN:
            del self._children[next(iter(self._children))]
        self._server.send_multipart([sender, _BEAT], zmq.NOBLOCK)
        if news.answers:  # those to a poll go to the asker alone, which halves the traffic at its peak
            asker = self._askers.get(news.answers[0].question_id)
            relay_to = [asker] if asker else []
        else:
            relay_to = self._uplinks if self._relays(now) else []
        with debug.ignoring(Malformed):
            for packed in news.states:
                state = wire.unpack_state(packed, now, self.size)
                self._take_state(state)
                for uplink in relay_to:
                    uplink.states[state.rank] = packed
        for answer in news.answers:
            self._take_answer(answer.question_id, sorted(unpack_ranks(answer.ranks, self.size)), answer.evidence)
        if self._flush_at is None and self._uplinks:
            self._flush_at = now + _BATCH_DELAY

    def _take_state(self, state: RankState) -> None:
        self.roster.update(state)
        if state.process.has_monitor_left:
            for answers in self._rounds.values():
                answers.stop_waiting_for(state.rank)

    def _take_question(self, question: Question, asker: _Uplink | None, pass_down: bool) -> None:
        if question.id in self._askers:
            return
        self._askers[question.id] = asker
        if len(self._askers) > 64:
            del self._askers[next(iter(self._askers))]
        if pass_down:
            self._send_down(wire.encode(question))
        self._on_question(messages.unpack(question.packed), question.id)

    def _take_answer(self, question_id: str, ranks: list[int], evidence: Evidence) -> None:
        asker = self._askers.get(question_id)
        if question_id in self._rounds:
            self._rounds[question_id].add(ranks, evidence)
        elif asker is not None:
            # Equal answers travel once, so thousands of waiting ranks cost the leader a few stacks.
            asker.answers.setdefault((question_id, evidence), []).extend(ranks)

    def _receive(self, socket: zmq.Socket[bytes]) -> Iterator[tuple[bytes, Message]]:
        for _ in range(_MESSAGES_PER_TURN):
            if socket.closed:
                return
            try:
                frames = socket.recv_multipart(zmq.NOBLOCK)
                message = wire.decode(frames[-1])
            except zmq.Again:
                return
            except Malformed as error:
                debug.ignored(error)
                self.has_met_other_version |= isinstance(error, wire.OtherVersion)
                continue
            yield frames[0], message

    def _send_down(self, raw: bytes) -> None:
        for child in self._children:
            assert self._server is not None
            self._server.send_multipart([child, raw], zmq.NOBLOCK)

    def flush(self) -> None:
        self._flush_at = None
        for uplink in self._uplinks:
            for raw in _batches(uplink):
                for client in uplink.clients:
                    client.send(raw)


def _batches(uplink: _Uplink) -> Iterator[bytes]:
    """Empties the uplink's queues into messages within the size limit. States go before the answers they belong to."""
    states, uplink.states = list(uplink.states.values()), {}
    queued, uplink.answers = uplink.answers, {}
    answers = [Answer(question_id, pack_ranks(ranks), evidence) for (question_id, evidence), ranks in queued.items()]
    if states or answers:
        yield from _split(states, answers)


def _split(states: list[PackedState], answers: list[Answer]) -> Iterator[bytes]:
    raw = wire.encode(News(tuple(states), tuple(answers)))
    if len(raw) <= wire.MAX_MESSAGE - 1024:
        yield raw
    elif states and answers:
        yield from _split(states, [])
        yield from _split([], answers)
    elif len(states) + len(answers) > 1:
        half = (len(states) + len(answers)) // 2
        yield from _split(states[:half], answers[:half])
        yield from _split(states[half:], answers[half:])
