"""Turns images' files into their features, a slice of time at once. Nothing is lost between two slices."""

import sys
import threading
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from headway import host
from headway.scheduling.cache.image_cache import MAX_UNFINISHED
from headway.scheduling.plan import Encoding

if TYPE_CHECKING:
    from torch import Tensor

Pixels = Mapping[str, Any]
Work = Generator[None, None, "Tensor"]

POLL_S = 0.001
NICENESS_BESIDE_BETTER = 10
PAUSE_STEPS = 1.5  # a step may take longer than expected


class ImageError(Exception):
    """The model's processor or its tower can't take an image."""


class PixelThread(threading.Thread):
    """Decodes and resizes one image. That is library code with long calls, which a generator couldn't pause."""

    def __init__(self, make_pixels: Callable[[], Pixels], priority: float) -> None:
        super().__init__(daemon=True)
        self.pixels: Future[Pixels] = Future()
        self.priority = priority
        self.resume_s = 0.0
        self._make_pixels = make_pixels

    def run(self) -> None:
        try:
            self.pixels.set_result(self._make_pixels_with_pauses())
        except Exception as error:
            self.pixels.set_exception(ImageError(error))

    def give_way(self, seconds: float) -> None:
        """Pauses it at its next call or return, since a step would wait for the GIL. A native call only gets nicer."""
        self.resume_s = time.monotonic() + seconds
        host.make_nicer(self, NICENESS_BESIDE_BETTER)

    def _make_pixels_with_pauses(self) -> Pixels:
        sys.setprofile(self._wait_for_turn)
        try:
            return self._make_pixels()
        finally:
            sys.setprofile(None)

    def _wait_for_turn(self, *_: object) -> None:
        """The pause ends by the clock, since the thread may be holding a lock that the step needs."""
        while (left_s := self.resume_s - time.monotonic()) > 0:
            time.sleep(min(left_s, 10 * POLL_S))


class ImageEncoder:
    """Runs a plan's `Encoding`, and holds the features that the scheduler's `ImageCache` keeps count of."""

    def __init__(
        self, make_pixels: Callable[[bytes], Pixels], encode: Callable[[Pixels], Work], synchronize: Callable[[], None]
    ) -> None:
        """`make_pixels` is the image processor's, and `encode` the vision tower's."""
        self.features: dict[bytes, Tensor] = {}
        self._make_pixels = make_pixels
        self._encode = encode
        self._synchronize = synchronize
        self._unfinished: dict[bytes, Work] = {}
        self._threads: WeakSet[PixelThread] = WeakSet()

    def reset(self) -> None:
        self.features.clear()
        self._unfinished.clear()

    def run(self, encoding: Encoding, file: bytes, must_stop: Callable[[], bool]) -> bool:
        """Works on the image until its time is up or it `must_stop`. Returns whether its features are there."""
        for key in encoding.dropped:
            self.features.pop(key, None)
            self._unfinished.pop(key, None)
        work = self._unfinished.pop(encoding.key, None) or self._work_on(file, encoding.priority)
        end_s = time.monotonic() + encoding.seconds
        try:
            while True:
                next(work)
                self._synchronize()  # what is queued on a GPU can't give way
                if must_stop() or time.monotonic() >= end_s:
                    self._unfinished[encoding.key] = work
                    return False
        except StopIteration as done:
            self.features[encoding.key] = done.value
            return True

    def give_way_to(self, priority: float, step_s: float) -> None:
        """Call it before a step, with the best priority in it and its expected time."""
        for thread in self._threads:
            if priority < thread.priority and thread.is_alive():
                thread.give_way(PAUSE_STEPS * step_s)

    def _work_on(self, file: bytes, priority: float) -> Work:
        # Those of dropped images can't be stopped, and hold much memory.
        while sum(each.is_alive() for each in self._threads) >= MAX_UNFINISHED:
            time.sleep(POLL_S)
            yield
        self._threads.add(thread := PixelThread(partial(self._make_pixels, file), priority))
        thread.start()
        while wait([thread.pixels], POLL_S).not_done:
            thread.resume_s = 0  # this is its own slice
            yield
        try:
            return (yield from self._encode(thread.pixels.result()))
        except ValueError as error:  # the pixels don't suit the tower
            raise ImageError(error) from error
