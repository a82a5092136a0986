"""Compiles grammars in the background, so that no step waits for one."""

import itertools
import math
import threading
import time
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial

from llguidance import LLTokenizer

from headway import host
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import Vocabulary
from headway.errors import one_line
from headway.sampling.compiling import NO_MEMORY, DeepThread
from headway.sampling.grammar import Grammar, Guide
from headway.sampling.matchers import MAX_GRAMMAR_CHARACTERS, GrammarError
from headway.scheduling.sorted_queue import SortedQueue

THREADS = 2  # a job waits while so many run that are no worse
MAX_THREADS = 8  # or so many of any kind, even unwanted ones, unless it is better than they all were
GRAMMARS_KEPT = 32
SHORT_GRAMMAR_CHARACTERS = 2**12
SHORT_JOB_S = 0.02
# On Linux, these leave a thread about a tenth and a quarter of a core that a step wants. Any less, and a thread that
# lost its core while it had the GIL would hold up the step for long.
NICENESS_BESIDE_BETTER, NICENESS_BESIDE_EQUAL = 10, 5

Rank = tuple[float, int]


@dataclass(eq=False, slots=True)
class CompileJob:
    """One grammar to compile."""

    grammar: Grammar
    number: int
    turn: int  # its key's
    sequence_ids: dict[int, int] = field(default_factory=dict)  # those that still want it, with their priorities
    priority: float = math.inf  # the best of those
    thread: DeepThread | None = None
    began_s: float = 0
    began_rank: Rank = (0, 0)
    niceness: int = 0
    result: Guide | GrammarError | None = None

    @property
    def rank(self) -> Rank:
        """Its priority, and then its length, to within a factor of two."""
        return self.priority, (len(self.grammar.lark) // SHORT_GRAMMAR_CHARACTERS).bit_length()


class GrammarCompiler:
    """Compiles each grammar on a thread: by priority, then short ones first, then with the keys taking turns.

    Sequences with the same grammar share the work. Nothing can interrupt llguidance, so a job starts beside worse
    ones and not after them, and the system's scheduler is asked to favour the steps of better requests.
    """

    def __init__(self, vocabulary: Vocabulary, heartbeat: SharedHeartbeat | None = None) -> None:
        """Building the tokenizer holds the GIL for up to a second, so it can't be left to the background."""
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = _tokenizer_for(vocabulary)
        except Exception as error:  # the model still serves requests without a grammar
            self._tokenizer = f"llguidance can't use this model's tokenizer ({one_line(error):.200})."
        self._vocab_size = vocabulary.size
        self._recent: OrderedDict[Grammar, Guide] = OrderedDict()
        self._jobs: dict[Grammar, CompileJob] = {}  # until they are taken, or dropped before they began
        self._job_of: dict[int, CompileJob] = {}
        self._numbers = itertools.count()
        self._turns: Counter[str] = Counter()
        self._waiting: SortedQueue[CompileJob] = SortedQueue()
        # Other threads touch only what follows.
        self._lock = threading.Lock()
        self._heartbeat = heartbeat or SharedHeartbeat()
        self._running: dict[CompileJob, list[int]] = {}  # with the sequences that each began for
        self._finished: deque[CompileJob] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._job_of)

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

    def submit(self, sequence_id: int, grammar: Grammar, priority: int, tenant: str = "") -> None:
        self.cancel(sequence_id)
        if grammar not in self._jobs:
            self._jobs[grammar] = CompileJob(grammar, next(self._numbers), self._next_turn_of(tenant))
        self._job_of[sequence_id] = self._jobs[grammar]
        self.reprioritise(sequence_id, priority)

    def reprioritise(self, sequence_id: int, priority: int) -> None:
        if job := self._job_of.get(sequence_id):
            job.sequence_ids[sequence_id] = priority
            self._refile(job)

    def cancel(self, sequence_id: int) -> None:
        if job := self._job_of.pop(sequence_id, None):
            del job.sequence_ids[sequence_id]
            self._refile(job)

    def give_way_to(self, priority: float) -> None:
        """Call it before a step, with the best priority in it."""
        for job in self._running.copy():
            if priority < job.priority:
                _lower(job, NICENESS_BESIDE_BETTER)
            elif priority == job.priority and time.monotonic() - job.began_s >= SHORT_JOB_S:
                _lower(job, NICENESS_BESIDE_EQUAL)

    def take_finished(self) -> list[CompileJob]:
        jobs = [self._finished.popleft() for _ in range(len(self._finished))]
        for job in jobs:
            del self._jobs[job.grammar]
            for sequence_id in job.sequence_ids:
                del self._job_of[sequence_id]
            if isinstance(job.result, Guide):
                self._remember(job.grammar, job.result)
        self._start_jobs()
        return jobs

    def _remember(self, grammar: Grammar, guide: Guide) -> None:
        self._recent[grammar] = guide
        if len(self._recent) > GRAMMARS_KEPT:
            self._recent.popitem(last=False)

    def _next_turn_of(self, tenant: str) -> int:
        """A key saves up no turns while it is idle."""
        now = self._waiting.first().turn if self._waiting else max(self._turns.values(), default=0)
        self._turns[tenant] = max(self._turns[tenant] + 1, now)
        return self._turns[tenant]

    def _refile(self, job: CompileJob) -> None:
        job.priority = min(job.sequence_ids.values(), default=math.inf)
        if job.thread and not job.sequence_ids:
            _lower(job, NICENESS_BESIDE_BETTER)
        elif not job.sequence_ids:
            self._waiting.discard(job)
            del self._jobs[job.grammar]
        elif not job.thread:
            self._waiting.put(job, (*job.rank, job.turn, job.number))
        self._start_jobs()

    def _start_jobs(self) -> None:
        """Only the core's thread calls it, since a new thread inherits its parent's niceness."""
        while self._waiting and self._may_start(job := self._waiting.first()):
            self._waiting.discard(job)
            job.thread = DeepThread(partial(self._run, job), job.grammar.lark[:MAX_GRAMMAR_CHARACTERS])
            job.began_s, job.began_rank = time.monotonic(), job.rank
            with self._lock:
                self._running[job] = list(job.sequence_ids)
                self._note_running()
            try:
                job.thread.start()
            except RuntimeError:
                self._finish(job, GrammarError(NO_MEMORY))

    def _may_start(self, job: CompileJob) -> bool:
        running = self._running.copy()
        if len(running) >= MAX_THREADS:
            return all(job.rank < min(each.rank, each.began_rank) for each in running)
        return sum(each.rank <= job.rank for each in running) < THREADS

    def _run(self, job: CompileJob) -> None:
        result: Guide | GrammarError
        try:
            result = self._compile(job.grammar)
        except BaseException as error:  # a panic in Rust is no `Exception`
            result = error if isinstance(error, GrammarError) else GrammarError(one_line(error))
        self._finish(job, result)

    def _finish(self, job: CompileJob, result: Guide | GrammarError) -> None:
        job.result = result
        with self._lock:
            del self._running[job]
            self._note_running()
        self._finished.append(job)

    def _note_running(self) -> None:
        self._heartbeat.note_compiling([each for ids in self._running.values() for each in ids])

    def _compile(self, grammar: Grammar) -> Guide:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return Guide.compiled(grammar, self._tokenizer, self._vocab_size)


def _lower(job: CompileJob, niceness: int) -> None:
    """Makes its thread so much nicer than this one. That can't be undone, so no thread serves a second job."""
    if niceness > job.niceness and job.result is None and job.thread:
        job.niceness = niceness
        host.make_nicer(job.thread, niceness)


def _tokenizer_for(vocabulary: Vocabulary) -> LLTokenizer:
    try:
        return LLTokenizer(vocabulary.tokenizer_json, vocabulary.size, vocabulary.eos_token_ids)
    except ValueError:  # llguidance pads a vocabulary, but won't cut one. Gemma 3's has an id for images too
        return LLTokenizer(vocabulary.tokenizer_json, None, vocabulary.eos_token_ids)
