"""A real dispatcher and real cores in one process, so that a crash and its restart cost next to nothing."""

import asyncio
import contextlib

from in_process import Frontend, load_untimed_core

from headway import EngineConfig, SchedulingParams
from headway.engine import worker
from headway.engine.black_box import BlackBox
from headway.engine.compiler import GrammarCompiler
from headway.engine.dispatcher import Dispatcher
from headway.engine.fleet import Fleet
from headway.engine.intake import Intake
from headway.engine.link import EngineLink
from headway.engine.metrics import Metrics
from headway.engine.outputs import join_choices
from headway.engine.process import EngineCrash
from headway.engine.requests import RequestFactory
from headway.engine.submission import Submission
from headway.engine.tokenizer import load_tokenizer


class Crash(BaseException):
    pass


class Rig:
    """`crashes` is asked before each part of a step, with its draws. The engines in `frozen` take no steps."""

    def __init__(self, model, *, overlap=False, replicas=1, slots=4, **settings):
        drafts = 0 if overlap else 3
        config = EngineConfig(
            model, max_num_seqs=slots, max_num_batched_tokens=24, speculative_ngram=drafts, **settings
        )
        cores, models = zip(*(load_untimed_core(config, overlap=overlap) for _ in range(replicas)), strict=True)
        factory = RequestFactory(config, models[0], load_tokenizer(models[0].folder, None, optional=False))
        self.metrics = Metrics(config, lambda: self.dispatcher)
        self.dispatcher = Dispatcher(config, models[0], Fleet(models, start_s=5), factory, self.metrics)
        self.crashes, self.was_killed, self.lives, self.frozen = lambda draws: False, False, 0, set()
        self._engines = [Engine(self, number, core) for number, core in enumerate(cores)]

    @contextlib.asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(engine.run()) for engine in self._engines]
            await asyncio.sleep(0)
            yield self.dispatcher
            for task in tasks:
                task.cancel()
        for link in list(self.dispatcher.fleet.links):
            self.dispatcher.fleet.leave(link)

    async def answers(self, requests):
        async with self.running():
            return await asyncio.gather(*(self.answer(*request) for request in requests), return_exceptions=True)

    async def answer(self, prompt, params, priority=0, scheduling=None):
        targets = (scheduling or SchedulingParams()).to_targets(streamed=True)
        with self.dispatcher.opened(Submission([prompt], params, priority, targets)) as request:
            choices = join_choices([output async for output in request.outbox])
        return [(each.text, each.token_ids, each.logprobs, each.prompt_logprobs) for each in choices]


class Engine(Frontend):
    """To its core, it is the frontend."""

    def __init__(self, rig, number, core):
        self._rig, self._number, self._core = rig, number, core
        super().__init__(lambda message: self._intake.receive(message))
        runner = core._runner.runner
        submit = runner.submit

        def submit_or_crash(plan, draws, *rest):
            if rig.crashes([own[0] for own in draws.values()]):
                raise Crash
            submit(plan, draws, *rest)

        runner.submit = submit_or_crash

    async def run(self):
        rig, core = self._rig, self._core
        while True:
            rig.lives += 1
            inbox, black_box = [], BlackBox()
            core.reset()
            core.record_in(black_box)
            core.compiler = GrammarCompiler(rig.dispatcher.factory.vocabulary(), black_box)
            link = EngineLink(self._number, inbox.append, rig.dispatcher.model, fcfs=False)
            self._intake = Intake(rig.dispatcher, link, rig.metrics)
            rig.dispatcher.fleet.join(link)
            try:
                while True:
                    while inbox:
                        worker.obey(inbox.pop(0), core, self, black_box)
                    if self._number not in rig.frozen:
                        self.send(core.step(self))
                    await asyncio.sleep(0)
            except Crash:
                self._intake.note_crash(EngineCrash("It crashed.", black_box.at_work, was_killed=rig.was_killed))
                await asyncio.sleep(0)
