"""Compiles grammars in the background, so that no step waits for one."""

import heapq
import itertools
import math
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from llguidance import LLTokenizer

from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import Vocabulary
from headway.errors import one_line
from headway.sampling.grammar import Grammar, Guide
from headway.sampling.matchers import GrammarError

THREADS = 2  # so that one slow grammar doesn't hold up all others
GRAMMARS_KEPT = 32


@dataclass(order=True, slots=True)
class CompileJob:
    """One grammar to compile, at one priority."""

    priority: int
    number: int
    grammar: Grammar = field(compare=False)
    sequence_ids: set[int] = field(compare=False)  # those that still want it
    result: Guide | GrammarError | None = field(compare=False, default=None)


class GrammarCompiler:
    """A pool of compiler threads. Better priorities go first, and sequences with the same grammar share the work."""

    def __init__(self, vocabulary: Vocabulary, heartbeat: SharedHeartbeat | None = None) -> None:
        """Building the tokenizer holds the GIL for up to a second, so it can't be left to the background."""
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = _tokenizer_for(vocabulary)
        except Exception as error:  # the model still serves requests without a grammar
            self._tokenizer = f"llguidance can't use this model's tokenizer ({one_line(error):.200})."
        self._vocab_size = vocabulary.size
        self._recent: OrderedDict[Grammar, Guide] = OrderedDict()
        self._jobs: dict[tuple[int, Grammar], CompileJob] = {}  # those that are wanted, until they are taken
        self._job_of: dict[int, CompileJob] = {}
        self._numbers = itertools.count()
        # Other threads touch only what follows.
        self._threads = ThreadPoolExecutor(THREADS, "grammar")
        self._lock = threading.Lock()
        self._heartbeat = heartbeat or SharedHeartbeat()
        self._waiting: list[CompileJob] = []
        self._running: dict[int, list[int]] = {}  # the sequences of each job, by its number
        self._finished: deque[CompileJob] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def best_finished(self) -> float:
        """The best priority among the jobs that `take_finished` would give."""
        return min((job.priority for job in self._finished.copy()), default=math.inf)

    def recall(self, grammar: Grammar) -> Guide | None:
        if guide := self._recent.get(grammar):
            self._recent.move_to_end(grammar)
        return guide

    def compile_now(self, grammar: Grammar) -> None:
        """Compiles on this thread, for a caller that runs the steps itself, and so holds up nobody."""
        self._remember(grammar, self.recall(grammar) or self._compile(grammar))

    def submit(self, sequence_id: int, grammar: Grammar, priority: int) -> None:
        self.cancel(sequence_id)
        if job := self._jobs.get((priority, grammar)):
            job.sequence_ids.add(sequence_id)
        else:
            job = self._jobs[priority, grammar] = CompileJob(priority, next(self._numbers), grammar, {sequence_id})
            with self._lock:
                heapq.heappush(self._waiting, job)
            self._threads.submit(self._run_best)
        self._job_of[sequence_id] = job

    def reprioritise(self, sequence_id: int, priority: int) -> None:
        if job := self._job_of.get(sequence_id):
            self.submit(sequence_id, job.grammar, priority)

    def cancel(self, sequence_id: int) -> None:
        if job := self._job_of.pop(sequence_id, None):
            job.sequence_ids.remove(sequence_id)
            if not job.sequence_ids:
                del self._jobs[job.priority, job.grammar]

    def take_finished(self) -> list[CompileJob]:
        jobs = [self._finished.popleft() for _ in range(len(self._finished))]
        for job in jobs:
            if job.sequence_ids:
                del self._jobs[job.priority, job.grammar]
            for sequence_id in job.sequence_ids:
                del self._job_of[sequence_id]
            if isinstance(job.result, Guide):
                self._remember(job.grammar, job.result)
        return jobs

    def _remember(self, grammar: Grammar, guide: Guide) -> None:
        self._recent[grammar] = guide
        if len(self._recent) > GRAMMARS_KEPT:
            self._recent.popitem(last=False)

    def _run_best(self) -> None:
        with self._lock:
            job = heapq.heappop(self._waiting)
        if not job.sequence_ids:
            return
        self._note_running(job, list(job.sequence_ids))
        try:
            job.result = self._compile(job.grammar)
        except Exception as error:
            job.result = error if isinstance(error, GrammarError) else GrammarError(one_line(error))
        self._note_running(job, [])
        self._finished.append(job)

    def _note_running(self, job: CompileJob, sequence_ids: list[int]) -> None:
        with self._lock:
            self._running = {number: ids for number, ids in (self._running | {job.number: sequence_ids}).items() if ids}
            self._heartbeat.note_compiling([each for ids in self._running.values() for each in ids])

    def _compile(self, grammar: Grammar) -> Guide:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return Guide.compiled(grammar, self._tokenizer, self._vocab_size)


def _tokenizer_for(vocabulary: Vocabulary) -> LLTokenizer:
    try:
        return LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_token_ids)
    except ValueError:  # llguidance pads a vocabulary, but won't cut one. Gemma 3's has an id for images too
        return LLTokenizer(vocabulary.tokenizer_json, None, vocabulary.eos_token_ids)
