"""The monitor's main loop: look at the rank, keep the link, advance the leader, and leave when the rank has gone."""

from __future__ import annotations

import dataclasses
import os
import resource
import socket
from concurrent.futures import Future
from functools import partial
from typing import Callable, NoReturn

import psutil
import zmq

from hvdsafe.diagnosis.certain import chose_its_end, died_violently
from hvdsafe.launchers import launcher
from hvdsafe.link import wire
from hvdsafe.link.control import Control, Request
from hvdsafe.link.node import Node
from hvdsafe.link.sockets import LinkError, Sockets
from hvdsafe.model.evidence import NO_EVIDENCE, Evidence
from hvdsafe.model.messages import (
    AskUnfinished,
    Collect,
    Configure,
    Connect,
    End,
    Examine,
    Hold,
    Listen,
    Look,
    Measure,
    Message,
    Notify,
    Poll,
    Release,
    Retire,
    Save,
    Setup,
    TidyUp,
    WrapUp,
)
from hvdsafe.model.stages import Stage
from hvdsafe.model.state import NEVER, Doing, Failure, RankState
from hvdsafe.monitor import termination
from hvdsafe.monitor.assignment import Assignment
from hvdsafe.monitor.clock import AwakeClock
from hvdsafe.monitor.collect import collectors
from hvdsafe.monitor.collect.examination import examine
from hvdsafe.monitor.collect.gpu_dump import DumpTaker
from hvdsafe.monitor.collect.last_work import LastWork
from hvdsafe.monitor.collect.stacks import StackTaker
from hvdsafe.monitor.descendants import Descendants
from hvdsafe.monitor.exit_delay import ExitDelay
from hvdsafe.monitor.finish_notice import FinishNotice
from hvdsafe.monitor.folder_keeper import FolderKeeper, View
from hvdsafe.monitor.lead.leader import Leader
from hvdsafe.monitor.lead.output import Output
from hvdsafe.monitor.watch.process import RankProcess
from hvdsafe.monitor.watch.watcher import Watcher
from hvdsafe.util import debug, linux, scrub, threads
from hvdsafe.util.text import duration, say, unpack_ranks


class Monitor:
    def __init__(self, rank_pid: int, setup: Setup, control: Control) -> None:
        self._control, self._signals, self._mailbox = control, setup.descriptors.signals, setup.descriptors.mailbox
        self._assignment = Assignment(setup.rank, setup.size, setup.folder, setup.settings)
        self._clock = AwakeClock(longest_gap=lambda: self._assignment.tick + min(self._assignment.tick, 0.3) + 0.1)
        self._reassign()
        self._process = RankProcess(rank_pid)
        self._watcher = Watcher(
            self._process, setup.descriptors, control, self._current_assignment, self._clock, self._look_soon
        )
        self._stacks = StackTaker(self._process, control, setup.descriptors.dump)
        self._dumps = DumpTaker(self._process, self._current_assignment)
        self._descendants = Descendants(self._process, setup.descriptors.record, setup.owner)
        self._terminator = termination.Terminator(self._process, setup.descriptors, self._descendants)
        self._last_work: LastWork | None = None
        self._keeper = FolderKeeper(
            self._view, partial(self._stacks.ask, 0.3), self._watcher.tracker.timings, self._wake
        )
        self._output = Output(self._current_assignment, self._keeper.pending_requests, self._wake)
        self._exit_delay = ExitDelay(setup.descriptors.hold_pipe)
        self._sockets: Sockets | None = None
        self._broken_by: BaseException | None = None
        self._published: tuple[float, tuple[object, ...]] = (NEVER, ())
        self._is_done = self._is_ending = self._was_reported = self._warned_of_version = False
        self._finish = FinishNotice(self._current_assignment, lambda: self._leader)
        self._node = self._joining = self._new_node(setup.rank, setup.size)
        self._leader = Leader(self._node, self._output, self._current_assignment, self._clock)

    def _current_assignment(self) -> Assignment:
        return self._assignment

    def _reassign(self, **changes: object) -> None:
        self._assignment = dataclasses.replace(self._assignment, **changes)  # type: ignore[arg-type]
        scrub.hide_in_full(self._assignment.options.notify)
        debug.configure(self._assignment.options.debug, f"monitor {self._assignment.rank}")
        debug.log(f"assigned to a job of {self._assignment.size}, with {self._assignment.options}")

    def _view(self) -> View:
        return View(self._assignment, self._watcher.state, self._node.roster.states, self._node.leads(self._clock()))

    def _new_node(self, rank: int, size: int) -> Node:
        return Node(rank, size, lambda: self._assignment.limits.silence, self._take_question)

    def _wake(self) -> None:
        self._node.post(lambda: None)

    def _look_soon(self) -> None:
        self._node.post(self._look)

    def run(self) -> None:
        self._look()
        duties = {"control": self._serve_rank, "folder": self._keeper.run, **self._watcher.duties()}
        for name, duty in duties.items():
            threads.start(name, duty).add_done_callback(self._note_failure)
        while not self._is_done:
            state = self._look()
            if self._broken_by and not self._is_ending and self._leader.stage is Stage.WATCHING:
                _give_up(self._broken_by)
            if state.dead and not self._is_ending:
                is_judging = self._leader.stage is not Stage.WATCHING
                if self._exit_delay.is_over(state, is_judging or self._finish.is_undecided):
                    break
                self._exit_delay.hold_supervisor()
            next_look = min(state.seen_at + self._assignment.tick, self._watcher.tracker.next_deadline)
            self._serve_until(self._clock() + 0.02 if state.dead else max(next_look, self._clock() + 0.02))
        self._leave()

    def _note_failure(self, duty: Future[None]) -> None:
        self._broken_by = self._broken_by or duty.exception()

    def _serve_until(self, next_look: float) -> None:
        node = self._node
        # Its death and the first signal of each tick are seen at once. A timer may send a thousand signals a second.
        watched = [] if self._watcher.state.dead else [self._process.pidfd, self._signals]
        for descriptor in filter(None, watched):
            node.poller.register(descriptor, zmq.POLLIN)
        while not self._is_done and self._node is node and self._clock() < next_look:
            due = min(self._leader.advance(), next_look)
            for descriptor in node.exchange(due - self._clock(), self._clock):
                node.poller.unregister(descriptor)
                watched.remove(descriptor)
                if self._look().dead:
                    next_look = NEVER
        for descriptor in filter(None, watched):
            node.poller.unregister(descriptor)
        self._leader.advance()
        if node.has_met_other_version and not self._warned_of_version:
            self._warned_of_version = True
            self._output.say("warning: the ranks run different versions of hvdsafe, so protection is local only.")

    def _look(self, publish: bool = True) -> RankState:
        self._share_receivers()
        state = self._watcher.look(self._stacks.is_tracing)
        news = (
            state.phase,
            state.finished,
            state.dead,
            state.stopped,
            state.trouble.failure,
            state.limit.overdue,
            state.limit.excused_until > state.seen_at,
            state.process.signalled_at,
            state.liveness._replace(waiting_since=NEVER, reason="", alive_at=NEVER),
            state.process.is_saving,
            state.work.doing in (Doing.VOTE, Doing.COLLECTIVE) and state.work.since < state.seen_at,
        )
        published_at, published_news = self._published
        if publish and (news != published_news or state.seen_at - published_at >= self._assignment.news_period):
            self._published = (state.seen_at, news)
            self._node.publish(state, state.seen_at)
            if debug.is_on():
                debug.log(f"saw {wire.pack_state(state, state.seen_at)}")
        else:
            self._node.roster.update(state)
        return state

    def _share_receivers(self) -> None:
        # Any monitor may have to send events, so one whose rank was given no receivers takes those of another.
        settings, options = self._assignment.settings, self._assignment.options
        own = Notify(options.notify, options.notify_command)
        self._node.share(own)
        completed = own.completed_by(self._node.notify)
        if completed != own:
            options = dataclasses.replace(options, notify=completed.urls, notify_command=completed.command)
            self._reassign(settings=dataclasses.replace(settings, options=options))

    def _leave(self) -> None:
        state = self._watcher.look(is_being_traced=False)
        if state.dead:
            self._finish.send_if_true()
        self._node.leave(state, state.seen_at)
        was_interrupted = (
            state.trouble.failure is Failure.INTERRUPT or state.process.signalled_at > state.pace.progress_at
        )
        was_cut_short = state.dead and (died_violently(state) or was_interrupted or (state.process.status or 0) < 0)
        if was_cut_short and not chose_its_end(state) and self._assignment.options.action == "abort":
            self._kill_what_is_left()
        if state.dead or self._watcher.facts.is_restarting:
            threads.run_within("dumps", 2.0, self._dumps.clean_up)
        # A job that was cancelled while it hung has no report, but one can be put together from its snapshots.
        threads.run_within("close", 2.0, partial(self._keeper.close, was_cut_short and not self._was_reported))
        self._output.close(has_ended_well=not (was_cut_short or self._was_reported))
        debug.log(f"leaving after step {state.pace.step}; the rank {'has ended' if state.dead else 'lives on'}")
        self._node.close()
        if self._sockets is not None:
            threads.run_within("linger", 0.3, self._sockets.context.term)
        self._exit_delay.release_supervisor()
        if state.dead and self._mailbox is not None:
            with debug.ignoring(OSError):
                launcher.hold_connection(self._mailbox, self._terminator.connections)

    def _tidy_up(self) -> None:
        self._finish.await_stragglers()
        self._finish.send_if_true()
        self._keeper.close(keeps_stall=False)
        self._output.close(has_ended_well=not self._was_reported)

    def _kill_what_is_left(self) -> None:
        killed = self._terminator.kill_descendants()
        if killed and not self._was_reported:  # a report says that the job is being ended
            more = f" and {len(killed) - 1} more" if len(killed) > 1 else ""
            message = f"killed {killed[0]}{more}, which rank {self._node.rank} left behind when it was ended."
            threads.run_within("say", 1.0, partial(say, message))

    # What the rank tells its monitor.

    def _serve_rank(self) -> None:
        is_retired = False
        with debug.ignoring(EOFError):
            while True:
                request = self._control.receive(seconds=60.0)
                if request is not None:
                    is_retired |= isinstance(request.message, Retire)
                    self._node.post(partial(self._take_request, request))
        # The rank is dying, or is done with this monitor, or has called exec or closed our socket.
        while not self._process.wait_for_death(0.2):
            if not self._process.look().is_exiting:
                if not is_retired and not self._watcher.facts.is_restarting:
                    say(
                        f"warning: pid {self._process.pid} has called exec or closed hvdsafe's descriptors. "
                        "It is unprotected until it calls hvdsafe.init()."
                    )
                self._node.post(partial(self._take_request, Request(Retire(), None)))
                return
        self._look_soon()

    def _take_request(self, request: Request) -> None:
        message, answer = request.message, None
        if isinstance(message, Configure):
            self._reassign(settings=message)
        elif isinstance(message, Listen):
            answer = self._listen(message)
        elif isinstance(message, Connect):
            self._connect(message)
        elif isinstance(message, Look):
            self._look()
        elif isinstance(message, TidyUp):
            self._look()
            threads.start("close", self._tidy_up).add_done_callback(lambda _: self._control.answer(request, None))
            return
        elif isinstance(message, Retire):
            self._is_done = True
        self._control.answer(request, answer)

    def _listen(self, order: Listen) -> Message | None:
        self._joining = self._new_node(order.rank, order.size)
        if order.size == 1:
            return None
        try:
            self._sockets = Sockets(order.private_key)
            return self._joining.listen_if_hub(self._sockets, order, self._assignment.options)
        except LinkError as error:
            self._output.say(
                f"warning: the monitor of rank {order.rank} has no link: {error}. Protection is local only."
            )
            return None

    def _connect(self, order: Connect) -> None:
        node = self._joining
        if self._sockets is not None:
            node.connect(self._sockets, order, self._clock())
        self._reassign(rank=node.rank, size=node.size, folder_name=order.job, is_linked=True)
        self._node, self._published = node, (NEVER, ())
        self._look()
        if not self._is_ending:
            self._leader = Leader(node, self._output, self._current_assignment, self._clock, self._leader)
        self._keeper.wake()

    # What the leader asks of every monitor.

    def _take_question(self, question: Message, question_id: str) -> None:
        node, state = self._node, self._watcher.state
        if isinstance(question, Poll):
            state = self._look(publish=False)
            node.answer(question_id, NO_EVIDENCE, state.seen_at, state)
        elif isinstance(question, Collect):
            self._exit_delay.extend(self._clock() + collectors.time_limit(question))
            if state.dead or state.failed:
                self._leader.note_that_a_leader_knows()
            if question.ranks is None or node.rank in unpack_ranks(question.ranks, node.size):
                self._answer_later(question_id, partial(collectors.collect, self._sources(), question))
        elif isinstance(question, Measure):
            self._watcher.stall_watch.hurry()
        elif isinstance(question, Examine):
            is_done = self._watcher.stall_watch.examined_at > self._clock() - question.seconds_late
            if not is_done and node.rank in unpack_ranks(question.ranks, node.size):
                self._watcher.stall_watch.order_examination(partial(examine, self._sources()), self._look_soon)
        elif isinstance(question, Hold):
            self._exit_delay.extend(self._clock() + question.seconds)
            self._control.tell(question)
        elif isinstance(question, Save) and question.rank == node.rank:
            self._answer_later(question_id, partial(termination.save, self._watcher, self._control, question))
        elif isinstance(question, WrapUp):
            self._was_reported = True
            self._finish.cancel()
            self._exit_delay.extend(self._clock() + question.seconds + self._assignment.options.notify_timeout)
            self._answer_later(question_id, partial(self._wrap_up, question))
        elif isinstance(question, AskUnfinished):
            if not question.skipped or node.rank not in unpack_ranks(question.skipped, node.size):
                limit = self._assignment.limits.exit_timeout
                work = self._last_work or LastWork(self._watcher, self._control, self._descendants, self._clock, limit)
                self._last_work = work
                self._answer_later(question_id, work.look)
        elif isinstance(question, Release):
            self._exit_delay.is_released = state.dead
        elif isinstance(question, End) and not self._is_ending:
            self._is_ending = True
            node.post(self._leader.stand_down)  # not from here, which may be inside the leader's own step
            threads.start("end", partial(self._end, question, self._look(publish=False)))

    def _wrap_up(self, order: WrapUp) -> None:
        threads.run_within("files", 1.0, partial(termination.tell_launcher, order, self._watcher.state))
        threads.run_within("files", 1.0, partial(termination.tell_logs, order, self._watcher.facts.log_files))
        termination.wrap_up(self._watcher, self._control, order)

    def _sources(self) -> collectors.Sources:
        options, folder = self._assignment.options, self._assignment.folder
        return collectors.Sources(self._watcher, self._stacks, self._dumps, self._control, options, folder)

    def _answer_later(self, question_id: str, work: Callable[[], Evidence | None]) -> None:
        def answer(future: Future[Evidence | None]) -> None:
            evidence = threads.result_within(future, 0) or NO_EVIDENCE
            node.post(lambda: node.answer(question_id, evidence, self._clock()))

        node = self._node
        threads.start("answer", work).add_done_callback(answer)

    def _follows_root_cause(self, order: End) -> bool:
        root_causes = unpack_ranks(order.root_causes, self._node.size)
        is_one_nearby = any(rank in root_causes for rank in launcher.summarized_ranks())
        return is_one_nearby and self._node.rank not in root_causes

    def _end(self, order: End, state: RankState) -> None:
        debug.log(f"ending the rank with status {order.status}")
        try:
            kills_descendants = order.is_abort or not chose_its_end(state)
            if kills_descendants and state.dead and not order.is_abort:
                self._kill_what_is_left()
            if not self._terminator.end(order.status, kills_descendants):
                waited = duration(termination.RELEASE_LIMIT)
                say(f"rank {self._node.rank} is still there {waited} after SIGKILL; its host may need a reboot.")
            if order.misses_ranks and order.is_abort:
                self._terminator.end_through_launcher(order.status)
            if self._follows_root_cause(order):
                self._exit_delay.await_end_of_supervisor()
        finally:
            self._node.post(partial(self._take_request, Request(Retire(), None)))


def _give_up(error: BaseException) -> NoReturn:
    # A monitor that is partly broken could misjudge. The rank notices that it has gone, and starts another.
    file, line = debug.place_of(error)
    say(f"internal error in a monitor: {error!r} at {file}:{line}")
    os._exit(os.EX_SOFTWARE)


def main(rank_pid: int, socket_number: int) -> NoReturn:
    with debug.ignoring(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    control = Control(socket.socket(fileno=socket_number))
    try:
        request = None
        while request is None:
            request = control.receive()
        assert isinstance(request.message, Setup)
        # A monitor that was stopped would hold the launcher's pipes open for ever.
        linux.resume_on_activity(request.message.descriptors.signals)
        Monitor(rank_pid, request.message, control).run()
    except (EOFError, FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess) as error:
        debug.ignored(error)  # the rank was gone before its monitor was up
    except Exception as error:  # noqa: BLE001 - said once; training goes on
        _give_up(error)
    os._exit(0)
