import random

from headway.batch.worker.prefixes import prefix_key
from headway.batch.worker.windows import Demand, window_sizes
from headway.scheduling.sequence import Tenant

ANN, BOB = Tenant("ann", weight=3), Tenant("bob")


def sizes(*demands, slots=16, max_queued=1000):
    found = window_sizes([Demand(str(n), *each) for n, each in enumerate(demands)], slots, max_queued)
    return [found.get(str(number), 0) for number in range(len(demands))]


def test_keys_share_by_weight_however_many_batches_they_have():
    assert sizes((10, ANN, 999), (10, BOB, 999), (10, BOB, 999)) == [24, 4, 4]


def test_a_share_that_isnt_needed_goes_to_the_others():
    assert sizes((10, ANN, 2), (10, BOB, 3), (10, BOB, 999)) == [2, 3, 27]


def test_the_four_best_priorities_have_a_window_each():
    assert sizes(*((priority, BOB, 999) for priority in (5, 4, 3, 2, 1))) == [0, 32, 32, 32, 32]


def test_batches_leave_half_of_the_queue_and_of_their_keys_allowance():
    assert sizes((1, ANN, 999), (2, ANN, 999), max_queued=40) == [32, 4]
    assert sizes((1, Tenant("tight", max_queued=4), 999), (2, ANN, 999)) == [18, 32]


def test_any_demand_fills_the_slots_and_stays_within_the_limits():
    rng = random.Random(0)
    for _ in range(300):
        tenants = [Tenant(str(n), rng.choice([0.001, 1, 1e6]), rng.choice([0, 9, 1e9])) for n in range(20)]
        demands = [(rng.randrange(6), rng.choice(tenants), rng.randrange(30)) for _ in range(rng.randrange(40))]
        slots, max_queued = rng.randint(1, 32), rng.choice([0, 7, 1000])
        found = sizes(*demands, slots=slots, max_queued=max_queued)
        assert all(size <= lines for size, (*_, lines) in zip(found, demands, strict=True))
        assert min(slots, sum(lines for *_, lines in demands)) <= sum(found) <= min(8 * slots, slots + max_queued / 2)


def test_sorting_by_prefix_key_groups_documents_under_a_long_shared_prompt():
    rng = random.Random(0)
    system, documents = rng.randbytes(4000).hex(), [rng.randbytes(600).hex() for _ in range(40)]
    chats = [
        (number, [{"role": "system", "content": system}, {"role": "user", "content": each + rng.randbytes(300).hex()}])
        for _ in range(5)
        for number, each in enumerate(documents)
    ]
    order = [number for number, chat in sorted(chats, key=lambda each: prefix_key({"messages": each[1]}))]
    assert all(len(set(order[start : start + 5])) == 1 for start in range(0, 200, 5))
