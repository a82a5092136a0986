import random

import pytest
from simulation import Simulation
from traffic import record_calls

from headway.scheduling.admission.forecast import MAX_PLAYED, Demand, Forecast, PriorityTotals
from headway.scheduling.admission.playback import Playback
from headway.scheduling.admission.prefixes import pieces_of
from headway.scheduling.admission.routing import Replica
from headway.scheduling.sequence import Tenant

CPU = (0.02, 3e-4, 1.2e-3, 2e-6, 6e-7)  # seconds for a step, a chunk, a token, a key and a pair
GPU = (0.025, 2e-5, 2e-4, 2e-7, 5e-9)


class Server(Simulation):
    """A simulation with the frontend's forecast, which sees only prompts, tokens and the engine's load."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.forecast, self.demands = Forecast(self.limits, self.scheduler.load), {}
        self.replica = Replica(self.limits.slots, self.limits.blocks * self.limits.block_size, None)

    def add(self, *arguments, **settings):
        new = super().add(*arguments, **settings)
        pieces = pieces_of(new.token_ids, new.cache_scope)
        lengths = new.prompt_length, new.max_length - new.prompt_length
        traits = bool(new.stop_token_ids), new.targets.streamed, self.replica.remember(pieces), pieces
        self.demands[new.id] = Demand(new.id, new.priority, new.tenant, *lengths, *traits)
        self.forecast.put(self.demands[new.id])
        return new

    def step(self):
        for number in (tokens := super().step()):
            if number not in self.live:
                self.forecast.discard(number)
            elif self.outputs[number]:
                self.demands[number].output_tokens = len(self.outputs[number])
                self.forecast.put(self.demands[number])
        self.forecast.note_load(self.scheduler.load)
        return tokens

    def _run(self, plan):
        """No answer is checked here, so this skips the fake KV cache, which is slow for long prompts."""
        sampling = (chunk.sequence_id for chunk in plan.chunks if chunk.samples)
        self._sampled = {number: [self.expected[number][len(self.outputs[number])]] for number in sampling}
        return self._sampled


def shared_prefixes(rng):
    prefixes = [range(10_000 * number, 10_000 * number + rng.randint(250, 700)) for number in range(1, 5)]
    while True:
        prefix = rng.choice(prefixes) if rng.random() < 0.9 else ()
        yield len(prefix) + rng.randint(10, 90), rng.randint(4, 40), prefix


def short_of_kv(rng):
    while True:
        yield rng.randint(50, 300), rng.randint(10, 90), ()


def ratios_of_waits(server, mix, rng, *, requests, backlog, streamed):
    """Expected over real waits, but for those that are both below a full step. Bursts come as the backlog runs out."""
    full_step_s, pairs = server.cost.alone_s(0, server.limits.step_tokens, server.limits.step_tokens), []
    while len(pairs) < requests:
        for _ in range(rng.randint(1, backlog)):
            prompt_length, output_length, prefix = next(mix)
            expected_s = server.forecast.wait_s(0, Tenant())
            pairs.append(
                (expected_s, server.add(prompt_length, output_length, prefix=prefix, scope=b"1", streamed=streamed))
            )
            server.run_until(server.now_s + rng.expovariate(1 / full_step_s) * (rng.random() < 0.3))
        until = rng.randint(1, server.limits.slots + backlog // 2)
        while len(server.live) > until:
            server.step()
    server.drain()
    waits = ((expected_s, each.first_scheduled_s - each.arrival_s) for expected_s, each in pairs)
    return [expected_s / max(real_s, 1e-9) for expected_s, real_s in waits if max(expected_s, real_s) > full_step_s]


SHAPES = {
    "few slots": ({"slots": 4, "step_tokens": 64, "machine": CPU}, 12),
    "many slots": ({"slots": 32, "step_tokens": 64, "machine": CPU}, 25),
    "long queue": ({"slots": 8, "step_tokens": 128, "machine": CPU}, 150),
    "gpu": ({"slots": 16, "step_tokens": 512, "machine": GPU, "prompts_run_alone": False}, 50),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("mix", "blocks", "share"),
    [(shared_prefixes, 2000, 0.9), (short_of_kv, 50, 0.9), (shared_prefixes, 120, 0.75)],
    ids=["shared", "short", "both"],
)
def test_most_waits_are_within_half_of_the_forecast(mix, blocks, share, shape, streamed):
    """With both, the prefixes alone would fill the cache, and the frontend can only guess which are left."""
    (settings, backlog), ratios = SHAPES[shape], []
    for seed in range(2):
        rng, server = random.Random(seed), Server(blocks=blocks, block_size=16, max_step_s=0.05, **settings)
        ratios += ratios_of_waits(server, mix(rng), rng, requests=50, backlog=backlog, streamed=streamed)
    assert len(ratios) > 50
    assert sum(1 / 1.5 <= ratio <= 1.5 for ratio in ratios) >= share * len(ratios)


def assert_next_wait_is_as_forecast(server, *arguments, rel=0.15, priority=0, tenant=Tenant()):
    expected_s = server.forecast.wait_s(priority, tenant)
    newcomer = server.add(*arguments, priority=priority, tenant=tenant)
    while newcomer.first_scheduled_s is None:
        server.step()
    assert newcomer.first_scheduled_s - newcomer.arrival_s == pytest.approx(expected_s, rel=rel)


@pytest.mark.parametrize("queued", [0, 3, 4, 5, 40, 150])
@pytest.mark.parametrize("running_lengths", [(100, 100, 100, 100), (5, 50, 400, 400)])
def test_forecast_is_close_to_the_wait_that_follows(queued, running_lengths):
    server = Server(slots=4, step_tokens=64, blocks=10_000)
    for length in running_lengths:
        server.add(1, length)
    server.step()
    for priority in [0] * queued + [1] * 20:
        server.add(40, 30, priority)
    assert_next_wait_is_as_forecast(server)


@pytest.mark.parametrize("own_requests", [0, 20])
def test_forecast_knows_a_tenant_s_share(own_requests):
    server = Server(slots=4, step_tokens=64, blocks=10_000)
    flood, ours = Tenant("flood"), Tenant("ours")
    for tenant in [flood] * 300 + [ours] * own_requests:
        server.add(4, 30, tenant=tenant)
    assert_next_wait_is_as_forecast(server, tenant=ours)


def test_forecast_knows_the_blocks_that_bulk_work_has_to_leave_cached():
    server = Server(slots=16, blocks=200)
    server.add(400, 1, scope=b"1")
    for _ in range(20):
        server.add(60, 60, priority=1)
    server.run_until(1)
    assert_next_wait_is_as_forecast(server, 60, 60, priority=1)


def test_forecast_knows_that_answers_may_end_early():
    server = Server(slots=4, blocks=10_000)
    for _ in range(150):
        server.add(4, 500, stops=range(5))
    server.drain()
    for _ in range(150):
        server.add(4, 500, stops=range(5))
    assert_next_wait_is_as_forecast(server, rel=0.3)


@pytest.mark.parametrize("blocks", [1000, 10_000])
def test_large_engine_plays_only_the_head_of_its_queue(monkeypatch, blocks):
    server, rng = Server(slots=128, step_tokens=512, blocks=blocks), random.Random(0)
    for _ in range(600):
        server.add(rng.randint(10, 50), rng.randint(10, 50))
    server.run_until(4)
    played = record_calls(monkeypatch, Playback, "play")
    assert_next_wait_is_as_forecast(server, 30, 30)
    assert len(played) <= 128 + MAX_PLAYED


def test_totals_agree_with_a_plain_sum():
    rng, totals, entries = random.Random(0), PriorityTotals(), []
    for _ in range(500):
        if entries and rng.random() < 0.45:
            priority, amount = entries.pop(rng.randrange(len(entries)))
            totals.add(priority, -amount)
        else:
            entries.append((priority := rng.randint(-9, 9), amount := rng.randint(0, 3)))
            totals.add(priority, amount)
        limit = rng.randint(-10, 10)
        assert totals.up_to(limit) == sum(amount for priority, amount in entries if priority <= limit)


def test_forecast_counts_better_priorities_alike_however_many_there_are():
    spread, lumped = Server(slots=4), Server(slots=4)
    for number in range(300):
        spread.add(10, 20, priority=number - 201 if number <= 200 else number)
        lumped.add(10, 20, priority=-1 if number <= 200 else 1)
    assert spread.forecast.wait_s(0, Tenant()) == lumped.forecast.wait_s(0, Tenant()) > 0
