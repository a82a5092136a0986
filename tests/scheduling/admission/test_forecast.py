import random

import pytest
from simulation import Simulation

from headway.scheduling.admission.forecast import Forecast, PriorityTotals
from headway.scheduling.cost import Speed
from headway.scheduling.sequence import Tenant

SPEED = Speed(prompt_token_s=0.001, decode_step_s=0.02)


@pytest.mark.parametrize("queued", [0, 3, 4, 5, 40])
@pytest.mark.parametrize("running_lengths", [(100, 100, 100, 100), (5, 50, 400, 400)])
def test_forecast_is_close_to_the_wait_that_follows(queued, running_lengths):
    simulation, forecast = Simulation(slots=4, step_tokens=64, blocks=10_000), Forecast(slots=4)
    for length in running_lengths:
        simulation.add(1, length)
    simulation.step()
    for priority in [0] * queued + [1] * 20:
        forecast.put(simulation.add(40, 30, priority).id, (priority, Tenant()), 40, 30)
    group = 0, Tenant()
    expected_s = forecast.wait_s(
        group, [(group, length - 1) for length in running_lengths], simulation.scheduler.load.speed
    )
    newcomer = simulation.add()
    simulation.drain()
    assert newcomer.first_scheduled_s - newcomer.arrival_s == pytest.approx(expected_s, rel=0.15)


@pytest.mark.parametrize("own_requests", [0, 20])
def test_forecast_knows_a_tenant_s_share(own_requests):
    simulation, forecast = Simulation(slots=4, step_tokens=64, blocks=10_000), Forecast(slots=4)
    flood, ours = Tenant("flood"), Tenant("ours")
    for tenant in [flood] * 300 + [ours] * own_requests:
        forecast.put(simulation.add(4, 30, tenant=tenant).id, (0, tenant), 4, 30)
    expected_s = forecast.wait_s((0, ours), [], simulation.scheduler.load.speed)
    newcomer = simulation.add(tenant=ours)
    simulation.run_until(10)
    assert newcomer.first_scheduled_s == pytest.approx(expected_s, rel=0.15)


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
    spread, lumped = Forecast(slots=4), Forecast(slots=4)
    for number in range(300):
        spread.put(number, (number - 200, Tenant()), 10, 20)
        lumped.put(number, (-1 if number <= 200 else 1, Tenant()), 10, 20)
    assert spread.wait_s((0, Tenant()), [], SPEED) == lumped.wait_s((0, Tenant()), [], SPEED) > 0
