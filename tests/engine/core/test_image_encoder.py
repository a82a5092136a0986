"""Encoding in slices: it gives way at once, loses nothing, and is done once for an image."""

import queue
import threading
import time
from types import SimpleNamespace

import pytest
from image_prompts import vision_case
from in_process import load_untimed_core
from msgspec.structs import replace
from traffic import Interrupter, record_calls, run_alone

from headway import EngineConfig, SamplingParams
from headway.engine.core import image_encoder
from headway.engine.core.image_encoder import ImageEncoder, ImageError
from headway.engine.images.processor import ImageProcessor
from headway.engine.process.messages import EngineCoreRequest
from headway.scheduling.cache.image_cache import MAX_UNFINISHED
from headway.scheduling.plan import Encoding

GREEDY = SamplingParams(temperature=0, logprobs=3)


class Impatient(Interrupter):
    """Something of priority 0 has always just arrived."""

    def has_arrival_better_than(self, priority, left_s):
        return priority > 0


@pytest.fixture
def made(monkeypatch):
    """The files whose pixels were made."""
    return record_calls(monkeypatch, ImageProcessor, "pixels")


@pytest.fixture
def core(made):
    return load_untimed_core(EngineConfig(vision_case("idefics3").folder, num_threads=1, max_model_len=400))[0]


def request_for(name, number=0, priority=0):
    prompt = vision_case("idefics3").prompts[name]
    lengths = len(prompt.token_ids), len(prompt.token_ids) + 4
    return EngineCoreRequest(
        number, prompt.token_ids, *lengths, frozenset(), GREEDY, 0, priority, 0, images=prompt.images
    )


def test_image_that_gives_way_at_every_chance_goes_on_and_is_not_encoded_again(core, made):
    expected = run_alone(core, request := request_for("one"))
    core.reset()
    core.add(request)
    reports = []
    while core.has_work:
        reports.append(core.step(Impatient(None, 0)))
    assert [token.sample for report in reports for token in report.tokens] == expected
    assert sum(not report.size for report in reports) > 5
    assert (run_alone(core, request), len(made)) == (expected, 2)


def test_file_that_the_processor_refuses_ends_its_request_alone(core):
    good, bad = request_for("one"), request_for("several", number=1, priority=-1)
    first, second, *rest = bad.images
    core.add(replace(bad, images=(first, replace(second, file=b"no image"), *rest)))
    core.add(good)
    problems, tokens = {}, []
    while core.has_work:
        report = core.step()
        problems, tokens = problems | report.bad_images, tokens + report.tokens
    assert list(problems) == [1]
    assert problems[1].startswith("The model can't take image 2: ")
    assert [token.request_id for token in tokens] == [0] * 4


def test_pixels_that_the_tower_refuses_are_the_images_fault():
    def encode(pixels):
        raise ValueError("Wrong patches.")

    encoder = ImageEncoder(lambda file: {}, encode, lambda: None)
    with pytest.raises(ImageError, match="Wrong patches"):
        encoder.run(Encoding(0, b"a", float("inf"), 0), b"", lambda: False)


def test_threads_of_cancelled_images_do_not_pile_up():
    released, before = threading.Event(), set(threading.enumerate())
    encoder = ImageEncoder(lambda file: released.wait(), None, lambda: None)
    for number in range(2 * MAX_UNFINISHED):
        encoder.run(Encoding(number, b"%d" % number, 0, 0, (b"%d" % (number - 1),)), b"", lambda: True)
    started = set(threading.enumerate()) - before
    released.set()
    assert len(started) == MAX_UNFINISHED


@pytest.mark.parametrize(("priority", "pauses"), [(4, True), (5, False)])
def test_pixels_pause_for_a_better_step_until_their_next_slice(monkeypatch, priority, pauses):
    started, settled, made = threading.Event(), threading.Event(), []
    released = queue.SimpleQueue()  # native, so that the thread can't pause while it holds a lock of ours
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: settled.set() or time.sleep(seconds))
    monkeypatch.setattr(image_encoder, "time", clock)

    def make_pixels(file):
        started.set()
        released.get()
        made.append(file)
        settled.set()

    def encode(pixels):
        yield
        return "features"

    encoder, encoding = ImageEncoder(make_pixels, encode, lambda: None), Encoding(0, b"a", float("inf"), 5)
    assert not encoder.run(encoding, b"", started.is_set)
    encoder.give_way_to(priority, step_s=1000)
    released.put(None)
    settled.wait()
    assert bool(made) != pauses
    assert encoder.run(encoding, b"", lambda: False)
