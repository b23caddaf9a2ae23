"""The wire format, and the tree on real sockets on loopback."""

import json
import time

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.link import topology, wire
from hvdsafe.link.node import Node
from hvdsafe.link.sockets import LOOPBACK, LinkError, Sockets, local_addresses
from hvdsafe.model.evidence import Evidence
from hvdsafe.model.messages import Connect, End, Hub, Listen, Message, Notify, Poll
from hvdsafe.model.state import Process, RankState
from hvdsafe.options import Options
from hvdsafe.util.codec import Malformed
from tests.unit.states import job, situations, state
from tests.unit.test_codec import json_values

pytestmark = pytest.mark.portable
FIELDS = [*RankState._fields, *(name for part in RankState(0) for name in getattr(part, "_fields", ()))]


def enveloped(kind, body, version=wire.VERSION):
    return json.dumps({"version": version, "message": [kind, body]}).encode()


@given(
    st.binary()
    | st.builds(enveloped, st.sampled_from(["News", "Question", "Bye"]) | json_values, json_values)
    | st.sampled_from([b"[" * 10**5, b" " * 10**7, b"9" * 10**4])
)
def test_any_bytes_decode_or_are_malformed(raw):
    try:
        assert isinstance(wire.decode(raw), Message)
    except Malformed as error:
        assert str(error)


@given(st.dictionaries(st.sampled_from([*FIELDS, "other"]), json_values, max_size=3))
def test_any_state_is_well_typed_or_malformed(fields):
    try:
        state = wire.unpack_state({"rank": 1, "seen_at": 0, **fields}, 10.0, size=4)
    except Malformed as error:
        assert str(error)
    else:
        assert 0 <= state.rank < 4 and isinstance(state.active_at, float) and isinstance(state.work.name, str)


@given(situations)
def test_states_arrive_on_the_receiver_s_clock(situation):
    for sent in job(50.0, *situation):
        packed = wire.decode(wire.encode(wire.Bye(wire.pack_state(sent, 50.0)))).state
        assert wire.unpack_state(packed, 50.0, 9) == sent
        assert wire.unpack_state(packed, 1050.0, 9).pace.progress_at == sent.pace.progress_at + 1000


def test_no_two_parts_of_a_state_share_a_field_s_name():
    assert len(FIELDS) == len(set(FIELDS))


def test_a_long_list_of_members_arrives_whole():
    sent = state(0, 1.0, among=",".join(map(str, range(0, 65536, 2))))
    assert wire.unpack_state(wire.pack_state(sent, 1.0), 1.0, 65536) == sent


@pytest.mark.parametrize("size", [1, 2, 3, 256, 257, 258, 16384])
def test_everyone_reaches_rank_0_and_nobody_has_too_many_connections(size):
    below = [hub for rank in range(size) for hub in topology.superiors(rank, size)]
    assert all(topology.is_hub(hub, size) for hub in below) and topology.superiors(0, size) == []
    assert all(0 in topology.superiors(rank, size) or 0 in topology.superiors(topology.superiors(rank, size)[0], size)
               for rank in range(1, size))  # fmt: skip
    assert max(map(below.count, set(below)), default=0) < 400


def exchange_until(condition, *nodes):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        for node in nodes:
            node.exchange(0.002, time.monotonic)


KEY = "01" * 32  # the simulated monitors of a test share one


class Tree:
    def __init__(self, ranks, size):
        self.sockets, self.nodes, endpoints = Sockets(KEY), {}, {}
        for rank in ranks:
            node = Node(rank, size, lambda: 0.5, lambda _, asked, rank=rank: self.answer(rank, asked))
            endpoints[rank] = node.listen_if_hub(self.sockets, Listen(rank, size, KEY, one_host=True), Options())
            self.nodes[rank] = node
        self.ports = {rank: endpoint.port for rank, endpoint in endpoints.items() if endpoint}
        for rank, node in self.nodes.items():
            hubs = [Hub(hub, "host", True, endpoints[hub]) for hub in topology.superiors(rank, size)]
            node.connect(self.sockets, Connect("job", tuple(hubs), (self.sockets.public_key,)), time.monotonic())

    def answer(self, rank, question_id):
        self.nodes[rank].answer(question_id, Evidence(missing=(str(rank % 2),)), time.monotonic())

    def run_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            for node in self.nodes.values():
                node.publish(RankState(node.rank, seen_at=time.monotonic()), time.monotonic())
                node.exchange(0.002, time.monotonic)

    def ask(self, leader):
        rounds = []

        def all_answer():
            rounds.append(self.nodes[leader].ask(Poll(), self.nodes))
            give_up = time.monotonic() + 1
            self.run_until(lambda: rounds[-1].is_complete() or time.monotonic() > give_up)
            return rounds[-1].is_complete()

        self.run_until(all_answer)
        return rounds[-1].answers


@pytest.fixture
def tree():
    made = Tree([0, 7, 255, 256, 300, 301, 511], size=512)
    yield made
    for node in made.nodes.values():
        node.close()
    made.sockets.context.term()


def test_answers_pass_through_hubs_and_standbys_take_over(tree):
    assert tree.ask(0) == {rank: Evidence(missing=(str(rank % 2),)) for rank in tree.nodes}
    for lost in (0, 256):
        tree.nodes.pop(lost).close()
    tree.run_until(lambda: [rank for rank, node in tree.nodes.items() if node.leads(time.monotonic())] == [255])
    assert set(tree.ask(255)) == {7, 255, 300, 301, 511}


@pytest.fixture
def two_processes():
    """The sockets of each. Ending a context waits until its connections are closed."""
    both = Sockets(KEY), Sockets(KEY)
    for sockets in both:
        sockets.admit([sockets.public_key])
    yield both
    for sockets in both:
        sockets.context.term()


def test_the_last_words_of_a_hub_are_heard_after_it_has_closed(two_processes):
    sockets, hub_sockets = two_processes
    orders = []
    hub = Node(0, 3, lambda: 60.0, lambda *_: None)
    member = Node(1, 3, lambda: 60.0, lambda order, _: orders.append(order))
    endpoint = hub.listen_if_hub(hub_sockets, Listen(0, 3, KEY, one_host=True), Options())
    member.publish(RankState(1, seen_at=time.monotonic()), time.monotonic())
    member.connect(sockets, Connect("job", (Hub(0, "host", True, endpoint),), (sockets.public_key,)), time.monotonic())
    exchange_until(lambda: 1 in hub.roster.states, hub, member)
    hub.ask(End(75, True, ""), [1])
    now = time.monotonic()
    hub.leave(RankState(0, seen_at=now, process=Process(died_at=now, status=0)), now)
    hub.close()
    hub_sockets.context.term()
    exchange_until(lambda: member.leads(time.monotonic()), member)
    assert orders == [End(75, True, "")] and member.roster.states[0].dead
    member.close()


def test_a_round_does_not_wait_for_a_monitor_that_leaves_without_an_answer(tree):
    tree.ask(0)
    leaver = tree.nodes.pop(300)
    answers = tree.nodes[0].ask(Poll(), [*tree.nodes, 300])
    tree.run_until(lambda: set(answers.answers) == set(tree.nodes))
    assert not answers.is_complete()
    leaver.leave(RankState(300, seen_at=time.monotonic()), time.monotonic())
    leaver.close()
    tree.run_until(answers.is_complete)
    assert 300 not in answers.answers


def test_a_hub_that_comes_back_gets_nothing_that_was_sent_in_its_absence(two_processes):
    sockets, hub_sockets = two_processes
    server, port = hub_sockets.listen(LOOPBACK, None)
    client = sockets.connect(hub_sockets.public_key, LOOPBACK, port)
    assert client.events.poll(10_000) and client.is_connected()
    server.close()
    hub_sockets.context.term()
    assert client.events.poll(10_000) and not client.is_connected()
    client.send(b"stale")
    server, _ = sockets.listen(LOOPBACK, (port, port))
    assert client.events.poll(10_000) and client.is_connected() and client.is_new
    client.send(b"fresh")
    assert server.poll(10_000) and server.recv_multipart()[-1] == b"fresh"
    server.close()
    client.close()


def test_a_stranger_who_knows_every_public_key_gets_nothing_in_or_out(tree):
    forged = wire.encode(wire.News(({"rank": 9, "seen_at": 0, "failure": "requested"},)))
    wrong_key = Sockets("02" * 32, tree.sockets.context).connect(tree.sockets.public_key, LOOPBACK, tree.ports[0])
    no_key = tree.sockets.context.socket(zmq.DEALER)
    no_key.connect(f"tcp://{LOOPBACK}:{tree.ports[0]}")
    no_key.send(forged)
    wrong_key.socket.send(forged)
    tree.ask(0)
    assert not wrong_key.socket.poll(300) and not wrong_key.is_connected() and not no_key.poll(0)
    wrong_key.close(linger=0)
    no_key.close(linger=0)
    assert 9 not in tree.nodes[0].roster.states


def test_receivers_that_any_one_monitor_knows_reach_all(tree):
    tree.nodes[300].share(Notify(urls=("https://chat.example/a",)))
    tree.nodes[0].share(Notify(command="tell"))
    both = Notify(("https://chat.example/a",), "tell")
    tree.run_until(lambda: all(node.notify == both for node in tree.nodes.values()))
    assert "example" not in repr(both)


def test_one_hub_is_not_taken_for_another(tree):
    astray = tree.sockets.connect(Sockets("02" * 32, tree.sockets.context).public_key, LOOPBACK, tree.ports[255])
    assert astray.events.poll(10_000) and not astray.is_connected()
    astray.close()


def test_junk_and_floods_from_inside_are_dropped(tree):
    insider = tree.sockets.connect(tree.sockets.public_key, LOOPBACK, tree.ports[0])
    tree.run_until(insider.is_connected)
    bodies = [{}, {"states": 3, "answers": [[]]}, {"states": [7], "answers": [["a", "0-999999999999", {}]]}]
    junk = [b"", b"\xff", *(enveloped("News", body) for body in bodies)]
    for raw in [*junk * 200, bytes(wire.MAX_MESSAGE + 1)]:
        while not insider.socket.poll(0, zmq.POLLOUT):
            tree.nodes[0].exchange(0.001, time.monotonic)
        insider.send(raw)
    assert set(tree.ask(0)) == set(tree.nodes[0].roster.states) == set(tree.nodes)
    insider.close()


def test_another_version_is_noticed_and_not_believed(tree):
    newer = tree.sockets.connect(tree.sockets.public_key, LOOPBACK, tree.ports[0])
    tree.run_until(newer.is_connected)
    newer.send(enveloped("News", {"states": [{"rank": 9, "seen_at": 0}]}, version=wire.VERSION + 1))
    tree.run_until(lambda: tree.nodes[0].has_met_other_version)
    assert 9 not in tree.nodes[0].roster.states
    newer.close()


def test_choosing_an_interface():
    assert local_addresses("lo") == local_addresses("127.0.0.0/8") == [LOOPBACK]
    with pytest.raises(LinkError, match=r"matches none of .*lo \(127"):
        local_addresses("ib7")
