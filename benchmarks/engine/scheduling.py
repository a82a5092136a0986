"""Times the scheduler inside real steps: as a share of the step, and with a short and a long backlog."""

import argparse
import gc
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from headway import EngineConfig, LLMEngine, SamplingParams

SLOTS = 16
CASES = {"1 stream": (1, 0), "16 streams, 300 waiting": (SLOTS, 300), "16 streams, 30,000 waiting": (SLOTS, 30_000)}


class TimedEngine:
    def __init__(self, model: str, streams: int, waiting: int) -> None:
        self._engine = LLMEngine(EngineConfig(model, max_num_seqs=SLOTS))
        self._scheduling_s = 0.0
        scheduler = self._engine._core.scheduler
        scheduler.schedule, scheduler.commit = self._timed(scheduler.schedule), self._timed(scheduler.commit)
        rng = random.Random(0)
        for number in range(streams + waiting):
            # With a backlog, requests end and start all the time, so that the queues are worked on.
            params = SamplingParams(max_tokens=rng.randint(50, 90) if waiting else None, temperature=0, ignore_eos=True)
            self._engine.add_request(rng.choices(range(1000, 30000), k=8), params, priority=int(number >= streams))

    def step(self) -> tuple[float, float]:
        """The seconds spent on scheduling, and on the whole step."""
        self._scheduling_s, start_s = 0.0, time.perf_counter()
        self._engine.step()
        return self._scheduling_s, time.perf_counter() - start_s

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start_s = time.perf_counter()
            result = method(*arguments)
            self._scheduling_s += time.perf_counter() - start_s
            return result

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    engines = {name: TimedEngine(arguments.model, *case) for name, case in CASES.items()}
    gc.freeze()
    samples = defaultdict(list)
    for _ in range(arguments.steps):  # in turn, so that all see the same machine
        for name, engine in engines.items():
            samples[name].append(engine.step())

    print("| Case | Scheduling, µs a step | Share of the step |\n|---|---|---|")
    for name, pairs in samples.items():
        scheduling_s, step_s = map(statistics.mean, zip(*pairs, strict=True))
        print(f"| {name} | {1e6 * scheduling_s:.0f} | {scheduling_s / step_s:.2%} |")


if __name__ == "__main__":
    main()
