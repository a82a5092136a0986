"""Images are encoded in slices of time, under the same priorities as tokens."""

import itertools
import random
from collections import Counter

import pytest
from random_traffic import random_traffic
from simulation import Simulation

from headway.scheduling.cache.image_cache import MAX_UNFINISHED
from headway.scheduling.limits import CacheCosts
from headway.scheduling.plan import ImageSpan
from headway.scheduling.sequence import Tenant

LONGEST_RUN = 6


class WithImages(Simulation):
    """Its runner has only those features that plans have had encoded, and haven't dropped."""

    def __init__(self, image_s=1.0, image_cache_tokens=100, **settings):
        super().__init__(image_cache_tokens=image_cache_tokens, **{"max_step_s": 0.05} | settings)
        self.image_s, self.features, self.unfinished, self.encoded = image_s, set(), {}, []
        self._images = ()
        add = self.scheduler.add
        self.scheduler.add = lambda sequence: setattr(sequence, "images", self._images) or add(sequence)

    def add(self, *given, images=(), **named):
        self._images = tuple(images)
        return super().add(*given, **named)

    def plan(self):
        plan = super().plan()
        if encoding := plan.encoding:
            self._encode(encoding)
        for chunk in plan.chunks:
            shown = {image.key for image in chunk.images if image.start < chunk.end and chunk.start < image.end}
            assert shown <= self.features
            runs = [run for image in chunk.images for run in image.runs] * self.limits.whole_images
            assert not any(start < chunk.end < end for start, end in runs)
        return plan

    def _encode(self, encoding):
        assert encoding.key not in self.features
        for key in encoding.dropped:
            self.features.remove(key) if key in self.features else self.unfinished.pop(key)
        left_s = self.unfinished.pop(encoding.key, self.image_s)
        self.now_s += (spent_s := min(left_s, max(encoding.seconds, 0.003)))
        if spent_s < left_s:
            self.unfinished[encoding.key] = left_s - spent_s
        else:
            self.features.add(encoding.key)
            self.encoded.append(encoding.key)
        assert len(self.unfinished) <= MAX_UNFINISHED
        self.scheduler.end_encoding(encoding, self.now_s, is_encoded=spent_s == left_s)


class WithRandomImages(WithImages):
    def __init__(self, **settings):
        self._rng = random.Random(settings["slots"])
        super().__init__(self._rng.choice([0.001, 0.02]), self._rng.choice([1, 20]), **settings)

    def add(self, prompt_length, *given, **named):
        images, start = [], self._rng.choice([0, 2])
        while (end := start + self._rng.choice([1, LONGEST_RUN])) <= prompt_length and self._rng.random() < 0.7:
            images.append(ImageSpan(b"%d %d" % (end - start, self._rng.choice([0, 0, *range(20)])), ((start, end),)))
            start = end + self._rng.choice([0, 3])
        return super().add(prompt_length, *given, images=images, **named)


def image(key, start=2, end=10):
    return ImageSpan(key, ((start, end),))


def check_blocks_are_shared_only_after_the_same_images(simulation, before, plan):
    contents, size = {}, simulation.limits.block_size
    for each in simulation.live.values():
        for count, block in enumerate(each.blocks, start=1):
            shown = [image for image in each.images if image.start < count * size]
            assert contents.setdefault(block, shown) == shown


@pytest.mark.parametrize("seed", range(24))
def test_random_traffic_with_images_ends_with_the_lone_answers(seed, monkeypatch):
    monkeypatch.setattr("random_traffic.Simulation", WithRandomImages)
    whole = seed % 4 > 1
    cache = CacheCosts(seed % 3 < 2, (5,) * (seed % 3 > 0), longest_run=LONGEST_RUN * whole)
    settings = {"whole_images": whole, "cache": cache, "blocks": [24, 60][seed % 2]}
    check = check_blocks_are_shared_only_after_the_same_images
    simulation = random_traffic(seed, check, **settings)
    assert simulation.encoded
    assert all(simulation.outputs[each.id] == simulation.expected[each.id] for each in simulation.finished)


def test_urgent_prompt_runs_alone_and_the_image_goes_on_where_it_was():
    simulation = WithImages()
    bulk = simulation.add(12, 1, priority=5, images=[image(b"a")])
    simulation.run_until(0.5)
    urgent = simulation.add(5, 1)
    plan = simulation.plan()
    assert (plan.sequence_ids, plan.encoding) == ([urgent.id], None)
    simulation.finish(plan)
    simulation.drain()
    assert (simulation.encoded, simulation.finished) == ([b"a"], [urgent, bulk])
    assert simulation.now_s < 1.05


def test_stream_keeps_its_pace_beside_an_image():
    simulation = WithImages()
    stream = simulation.add(3, 40, streamed=True)
    simulation.add(12, 1, priority=5, images=[image(b"a")])
    simulation.drain()
    assert 0.04 < simulation.worst_gap_s(stream) < 0.051


def test_image_that_comes_again_is_encoded_again_only_after_others_have_taken_its_room():
    simulation = WithImages(image_s=0.01, image_cache_tokens=16)
    for key in (b"a", b"b", b"a", b"c", b"a", b"b"):
        simulation.add(12, 1, images=[image(key)])
        simulation.drain()
    assert simulation.encoded == [b"a", b"b", b"c", b"b"]


def test_image_within_a_cached_prefix_needs_no_features_and_another_image_is_no_hit():
    simulation, hits = WithImages(image_s=0.01, image_cache_tokens=1), []
    for key in (b"a", b"b", b"a"):
        sequence = simulation.add(20, 1, prefix=range(20), scope=b"", images=[image(key, 4, 12)])
        simulation.drain()
        hits.append(sequence.cached_tokens)
    assert (simulation.encoded, hits) == ([b"a", b"b"], [0, 4, 16])


def test_keys_share_the_time_for_images_by_their_weights():
    simulation = WithImages(image_s=0.2, slots=8)
    for number in range(30):
        for tenant in (Tenant("a", 1), Tenant("b", 3)):
            simulation.add(12, 1, tenant=tenant, images=[image(b"%b%d" % (tenant.name.encode(), number))])
    simulation.run_until(5)
    counts = Counter(key[:1] for key in simulation.encoded)
    assert 2 < counts[b"b"] / counts[b"a"] < 4


def test_starved_image_gets_the_reserved_share_and_no_more():
    simulation = WithImages(image_s=0.5, max_starvation_s=1, starvation_share=0.05, step_tokens=50)
    bulk = simulation.add(12, 1, priority=5, images=[image(b"a")])
    while bulk not in simulation.finished and simulation.now_s < 30:
        if len(simulation.live) < 3:
            simulation.add(50, 1)
        simulation.step()
    assert 5 < simulation.now_s < 20


def test_starved_sequence_keeps_its_features_though_it_has_no_slot():
    settings = {"max_starvation_s": 1, "starvation_share": 0.05, "step_tokens": 50, "slots": 1, "blocks": 400}
    simulation, keys = WithImages(image_s=0.3, **settings), itertools.count()
    bulk = simulation.add(90, 1, priority=5, images=[image(b"bulk", 2, 82)])
    while bulk not in simulation.finished and simulation.now_s < 30:
        if len(simulation.live) < 3:
            simulation.add(90, 20, images=[image(b"%d" % next(keys), 2, 82)])
        simulation.step()
    assert (bulk in simulation.finished, simulation.encoded.count(b"bulk")) == (True, 1)
