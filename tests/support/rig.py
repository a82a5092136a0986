"""A real engine whose cores run in the test's process, so that a crash and its restart cost next to nothing."""

import asyncio
import contextlib
from functools import partial

from in_process import Frontend, SteppedEngine, load_untimed_core

from headway import AsyncLLMEngine, EngineConfig, SchedulingParams
from headway.engine.core.main import handle_message
from headway.engine.process.engine_process import EngineCrash
from headway.engine.process.heartbeat import SharedHeartbeat
from headway.engine.process.messages import Fetched
from headway.engine.processing.outputs import join_choices


class Crash(BaseException):
    pass


class Rig:
    """`crashes` is asked before each part of a step, with its draws. The engines in `frozen` take no steps."""

    def __init__(self, model, *, overlap=False, replicas=1, slots=4, **settings):
        settings |= {"max_num_seqs": slots, "max_num_batched_tokens": 24, "speculative_ngram": 0 if overlap else 3}
        self._config = EngineConfig(model, **settings)
        self.loaded = [load_untimed_core(self._config, overlap=overlap) for _ in range(replicas)]
        self.crashes, self.was_killed, self.lives = lambda draws: False, False, 0
        self.frozen, self.dead = set(), set()
        for core, _ in self.loaded:
            runner = core._runner.runner
            runner.submit = partial(self._submit_or_crash, runner.submit)

    @contextlib.asynccontextmanager
    async def running(self):
        launchers = [partial(CrashingEngine, self, number) for number in range(len(self.loaded))]
        async with AsyncLLMEngine.on_replicas(self._config, launchers) as self.engine:
            yield self.engine

    async def kill(self, *numbers):
        """They don't come back."""
        self.dead.update(numbers)
        while self.engine.load().replicas > len(self.loaded) - len(self.dead):  # noqa: ASYNC110
            await asyncio.sleep(0)

    async def answers(self, requests):
        async with self.running():
            return await asyncio.gather(*(self.answer(*request) for request in requests), return_exceptions=True)

    async def answer(self, prompt, params, priority=0, scheduling=None):
        outputs = self.engine.generate(prompt, params, priority=priority, scheduling=scheduling or SchedulingParams())
        choices = join_choices([output async for output in outputs])
        return [(each.text, each.token_ids, each.logprobs, each.prompt_logprobs) for each in choices]

    def _submit_or_crash(self, submit, plan, draws, *rest):
        if self.crashes([own[0] for own in draws.values()]):
            raise Crash
        submit(plan, draws, *rest)


class CrashingEngine(SteppedEngine):
    """One life of a replica. Every life has the same core, reset."""

    def __init__(self, rig, number):
        super().__init__(None)
        self._rig, self._number = rig, number

    async def start(self, config):
        core, info = self._rig.loaded[self._number]
        if self._number not in self._rig.dead:
            self._rig.lives += 1
            self._sent.put_nowait(Fetched(info.folder))
            self._sent.put_nowait(info)
        self._running = asyncio.create_task(self._run(core))

    async def _run(self, core):
        rig, frontend, heartbeat = self._rig, Frontend(self._sent.put_nowait), SharedHeartbeat()
        if self._number in rig.dead:
            return
        core.reset()
        core.record_in(heartbeat)
        await self._has_mail.wait()
        is_first = True  # the supervisor waits for that step's report
        with contextlib.suppress(Crash):
            while self._number not in rig.dead:
                while self._inbox:
                    handle_message(self._inbox.pop(0), core, frontend, heartbeat)
                if is_first or self._number not in rig.frozen:
                    frontend.send(core.step(frontend))
                is_first = False
                await asyncio.sleep(0)
        frontend.send(EngineCrash("It crashed.", heartbeat.at_work, was_killed=rig.was_killed))
