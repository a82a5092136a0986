"""Takes in what one engine says, and how it ends."""

import logging
import time

from headway.engine.dispatcher import INTERNAL_ERROR, Dispatcher
from headway.engine.link import EngineLink
from headway.engine.messages import Fault, FromEngine, Listing, NewToken, Started, StepReport
from headway.engine.metrics import Metrics
from headway.engine.open_requests import Choice
from headway.engine.process import EngineCrash
from headway.errors import RequestFailedError
from headway.sampling.grammar import blame
from headway.scheduling.plan import Move

logger = logging.getLogger(__name__)


class Intake:
    """A choice that a message names may have ended, or moved to another engine, before the message came."""

    def __init__(self, dispatcher: Dispatcher, link: EngineLink, metrics: Metrics) -> None:
        self._dispatcher = dispatcher
        self._link = link
        self._metrics = metrics
        self._has_had_tokens = False

    def receive(self, message: FromEngine) -> None:
        match message:
            case Started(choice_ids):
                for choice in filter(None, map(self._link.choices.get, choice_ids)):
                    self._link.settle(choice.request.ticket)
                    self._dispatcher.note_started(choice)
            case StepReport():
                self._note_step(message)
            case Listing(standings):
                self._link.answer(standings)
            case Fault(traceback, choice_id):
                logger.error("The engine raised an exception.\n%s", traceback.rstrip())
                if choice_id is not None and (failed := self._link.choices.get(choice_id)):
                    self._dispatcher.fail(failed.request, RequestFailedError(INTERNAL_ERROR))

    def note_crash(self, crash: EngineCrash) -> bool:
        """Returns whether the engine got anywhere: it gave tokens, or showed who crashes it."""
        found_culprit = self._blame(crash)
        requests = list(self._link.requests.values())
        self._dispatcher.fleet.leave(self._link)
        for request in requests:
            self._dispatcher.timeline.update(request, time.monotonic())
        return found_culprit or self._has_had_tokens

    def _blame(self, crash: EngineCrash) -> bool:
        alone, doubtful = len(crash.at_work) == 1, crash.was_killed and self._has_had_tokens
        for choice in list(filter(None, map(self._link.choices.get, crash.at_work))):
            if choice.record.add_crash(choice.length, alone=alone, doubtful=doubtful):
                problem = f"The request crashed the engine, also when it ran alone. {crash}"
                self._dispatcher.fail(choice.request, RequestFailedError(problem, "engine_crashed"))
                return True
        return False

    def _note_step(self, report: StepReport) -> None:
        choices, sequences = self._link.choices, self._link.sequences
        self._metrics.record_step(report.size, self._link.waits.load, report.load)
        self._link.waits.load = report.load
        self._has_had_tokens |= bool(report.tokens)
        for move in report.moves:
            if choice := choices.get(move.sequence_id):
                self._note_move(choice, move, report.planned_s)
        for choice_id, tokens in report.recomputed.items():
            if choice := choices.get(choice_id):
                self._metrics.record_recompute(choice.request.ticket.priority, tokens)
        for token in report.tokens:
            # A request that has left and come back may get a token from its first stay too.
            if (choice := choices.get(token.request_id)) and token.position == choice.length:
                with self._dispatcher.containing_errors_to(choice.request):
                    self._deliver(choice, token)
        for choice_id, problem in report.failures.items():
            if choice := choices.get(choice_id):
                self._dispatcher.fail(choice.request, blame(choice.request.submission.grammar_param, problem))
        if self._link.sequences < max(sequences, self._link.slots):
            self._dispatcher.fleet.top_up(self._link)

    def _note_move(self, choice: Choice, move: Move, at_s: float) -> None:
        self._link.settle(choice.request.ticket)
        choice.set_slot(not move.preemption)
        self._dispatcher.timeline.update(choice.request, at_s)
        if move.preemption:
            choice.preemptions += 1
            self._metrics.record_preemption(choice.request.ticket.priority, move.preemption)

    def _deliver(self, choice: Choice, token: NewToken) -> None:
        output, now_s = choice.builder.advance(token), time.monotonic()
        if choice.builder.completion_tokens == 1:
            choice.first_scheduled_s, choice.first_token_s = token.first_scheduled_s, now_s
        self._metrics.record_token(choice, output, now_s)
        choice.last_token_s = now_s
        choice.request.outbox.put(output, now_s)
        if output.finish_reason:
            self._link.drop(choice, in_engine=not token.finish_reason)  # the core knows nothing of stop strings
            self._dispatcher.note_finished(choice)
        else:
            self._link.waits.note_token(choice, ahead=token.ahead)
