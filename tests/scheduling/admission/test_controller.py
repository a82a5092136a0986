import itertools

import pytest

from headway.scheduling.admission.controller import MAX_IMAGE_BYTES, AdmissionController, QueueFull, Ticket, TooLarge
from headway.scheduling.sequence import Tenant


class Door:
    """Two slots, which are both taken unless told otherwise."""

    def __init__(self, running=(0, 0), **limits):
        self.admission = AdmissionController(**{"slots": 2, "max_requests": 2, "max_tokens": 1000} | limits)
        self._ids = itertools.count()
        for priority in running:
            self.admission.add(Ticket(next(self._ids), priority, 0, started=True))

    def knock(self, priority=0, **settings):
        """Returns the ticket, and those that are turned away."""
        number = next(self._ids)
        ticket = Ticket(number, priority, arrival_s=number, **settings)
        self.admission.add(ticket)
        try:
            refused = self.admission.victims_for(ticket, now_s=number)
        except QueueFull:
            refused = [ticket]
        for each in refused:
            self.admission.remove(each)
        return ticket, refused

    def admits(self, priority=0, **settings):
        ticket, refused = self.knock(priority, **settings)
        return ticket not in refused


def test_burst_fills_the_slots_and_then_the_queue():
    door = Door(running=())
    assert [door.admits() for _ in range(5)] == [True] * 4 + [False]


def test_newcomer_displaces_the_worst_only_if_it_is_better():
    door = Door()
    (older, _), (newer, _) = door.knock(5), door.knock(5)
    assert not door.admits(5)
    assert [door.knock(1)[1], door.knock(1)[1]] == [[newer], [older]]


def test_images_have_a_limit_of_their_own_which_spares_requests_without_any():
    door, half = Door(max_requests=9), MAX_IMAGE_BYTES // 2
    door.knock(9)
    _, (newer, _) = door.knock(5, image_bytes=half), door.knock(5, image_bytes=half)
    assert [door.admits(5, image_bytes=1), door.admits(9)] == [False, True]
    assert door.knock(1, image_bytes=half)[1] == [newer]


def test_request_that_would_run_at_once_needs_no_place():
    door = Door(running=(5, 5), max_requests=0)
    assert [door.admits(0, prompt_tokens=5000), door.admits(0), door.admits(0)] == [True, True, False]


def test_those_let_in_before_slots_were_lost_stay_unless_they_are_displaced_one_for_one():
    door = Door(slots=4)
    *_, last = (door.knock(5)[0] for _ in range(4))
    door.admission.slots = 2
    assert not door.admits(5)
    assert door.knock(1)[1] == [last]


def test_request_that_fits_only_with_the_lost_slots_is_told_to_retry():
    door = Door(running=(), slots=4)
    door.admission.slots = 2
    assert not door.admits(choices=6)
    with pytest.raises(TooLarge):
        door.knock(choices=7)


def test_tokens_displace_as_many_as_needed_or_nobody():
    door = Door(max_requests=99)
    better, *worse = (door.knock(priority, prompt_tokens=300)[0] for priority in (0, 5, 5))
    too_large, refused = door.knock(1, prompt_tokens=701)
    assert (refused, door.admission.queued_tokens) == ([too_large], 900)
    assert door.knock(1, prompt_tokens=700)[1] == worse[::-1]
    door.admission.remove(better)
    assert door.admission.queued_tokens == 700


def test_target_outranks_only_those_without_one_that_can_be_met():
    door = Door()
    soon_late, _ = door.knock(start_by_s=4.5)
    door.knock(start_by_s=50)
    assert not door.admits(start_by_s=60)
    assert door.knock(start_by_s=60)[1] == [soon_late]


@pytest.mark.parametrize(("weight", "fcfs", "places"), [(1, False, 4), (3, False, 6), (3, True, 0)])
def test_flooding_tenant_cannot_keep_the_queue_to_itself(weight, fcfs, places):
    door = Door(max_requests=8, fcfs=fcfs)
    assert sum(door.admits(tenant=Tenant("flood")) for _ in range(20)) == 8
    assert sum(door.admits(tenant=Tenant("other", weight)) for _ in range(20)) == places


def test_tenant_at_its_own_limit_displaces_only_its_own():
    door, limited = Door(max_requests=99), Tenant("limited", max_queued=1)
    door.knock(9)
    own, _ = door.knock(5, tenant=limited)
    assert not door.admits(5, tenant=limited)
    assert door.knock(4, tenant=limited)[1] == [own]
