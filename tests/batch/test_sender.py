"""When refused lines are sent again, on a fake clock."""

import asyncio
import json
import time
from email.utils import formatdate

import pytest
from fake_clock import fake_clock

from headway.batch.lines import InputLine
from headway.batch.sender import Sender, SendWindow, ServerReply, seconds_until

RETRY_AFTER_S = 60
TRIP_S = 0.001


@pytest.fixture(autouse=True)
async def clock():
    with fake_clock():
        yield


class QueueingServer:
    """It holds `room` requests, running ones included, and each takes a second of a slot."""

    def __init__(self, slots, room, refusal=(429, "queue_full")):
        self.room, self.refusal, self.too_large = room, refusal, set()
        self.held, self.started, self.refused_s = 0, [], []
        self._slots = asyncio.Semaphore(slots)

    async def post(self, line, body):
        name = line.id
        await asyncio.sleep(TRIP_S)
        if self.held >= self.room or name in self.too_large:
            self.refused_s.append(time.monotonic())
            status, code = self.refusal
            await asyncio.sleep(TRIP_S)
            return ServerReply(
                status, json.dumps({"error": {"message": "No.", "code": code}}).encode(), str(RETRY_AFTER_S)
            )
        self.held += 1
        async with self._slots:
            self.started.append(name)
            await asyncio.sleep(1)
        self.held -= 1
        return ServerReply(200, b"{}", None)


async def send_all(server, priorities, concurrency=256):
    """Returns how long it took."""
    sender = Sender(server)
    lines = (InputLine(number, str(number), "id", "/", priority) for number, priority in enumerate(priorities))

    async def work():
        for line in lines:
            assert not (await sender.send(line, b"")).problem

    await asyncio.gather(*(work() for _ in range(concurrency)))
    return time.monotonic()


@pytest.mark.parametrize(("slots", "queue", "lines"), [(32, 100, 640), (32, 100, 160), (4, 0, 40), (1, 0, 9)])
async def test_full_queue_is_kept_fed_with_few_refusals(slots, queue, lines):
    server = QueueingServer(slots, room=slots + queue)
    took_s = await send_all(server, [0] * lines)
    assert took_s == pytest.approx(lines / slots, rel=0.01)
    assert len([at_s for at_s in server.refused_s if at_s > TRIP_S]) <= took_s


async def test_refused_lines_are_not_overtaken_by_worse_ones():
    server = QueueingServer(slots=1, room=3)
    await send_all(server, [0] * 10 + [1] * 10, concurrency=8)
    assert sorted(map(int, server.started[:10])) == list(range(10))


async def test_room_that_others_leave_is_taken_up_within_seconds():
    server = QueueingServer(slots=64, room=1)
    asyncio.get_running_loop().call_later(10, setattr, server, "room", 64)
    assert await send_all(server, [0] * 650) < 10 + 7 + 10


async def test_line_that_does_not_fit_holds_up_no_other():
    server = QueueingServer(slots=2, room=4)
    server.too_large = {"0"}
    asyncio.get_running_loop().call_later(21, server.too_large.clear)
    sending = asyncio.create_task(send_all(server, [0] * 41))
    await asyncio.sleep(20.5)
    assert len(server.started) == 40
    await sending


async def test_refusal_that_an_answer_has_overtaken_is_not_waited_out():
    server = QueueingServer(slots=1, room=1)
    sender = Sender(server)
    first = asyncio.create_task(sender.send(InputLine(1, "1", "a", "/"), b""))
    await asyncio.sleep(1 - TRIP_S / 2)
    await asyncio.gather(first, sender.send(InputLine(2, "2", "b", "/"), b""))
    assert (len(server.refused_s), round(time.monotonic())) == (1, 2)


@pytest.mark.parametrize(
    ("refusal", "room"), [((429, "queue_full"), 0), ((429, "rate_limit_exceeded"), 1), ((503, "engine_unavailable"), 1)]
)
async def test_retry_after_is_obeyed_unless_an_answer_frees_a_place(refusal, room):
    server = QueueingServer(slots=9, room=room, refusal=refusal)
    asyncio.get_running_loop().call_later(0.5, setattr, server, "room", 9)
    assert RETRY_AFTER_S + 1 <= await send_all(server, [0] * 9) < 1.25 * RETRY_AFTER_S + 1.1
    assert len(server.refused_s) == 9 - room


def test_retry_after_is_seconds_or_a_date_within_bounds(monkeypatch):
    assert [seconds_until(header) for header in ("7", None, "soon", "-1", "nan", "1e9")] == [7, 1, 1, 1, 1, 600]
    monkeypatch.setattr(time, "time", lambda: 10**9)
    assert seconds_until(formatdate(10**9 + 100, usegmt=True)) == 100


async def test_a_line_that_is_cancelled_while_it_waits_gives_up_its_place():
    async def hold():
        async with window.place(0):
            await asyncio.Future()

    window = SendWindow()
    holder = asyncio.create_task(hold())
    await asyncio.sleep(0)
    async with window.place(0) as refused:  # which narrows the window to one
        refused.retry_after_s = 600
    waiter = asyncio.create_task(hold())
    await asyncio.sleep(0)
    for task in (waiter, holder):
        task.cancel()
        await asyncio.wait([task])
    following = asyncio.create_task(window.place(0).__aenter__())
    await asyncio.sleep(0)
    assert following.done()
