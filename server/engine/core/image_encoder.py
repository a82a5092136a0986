"""Turns images' files into their features, a slice of time at once. Nothing is lost between two slices."""

import threading
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from headway import host
from headway.scheduling.cache.image_cache import MAX_UNFINISHED
from headway.scheduling.plan import Encoding

if TYPE_CHECKING:
    from torch import Tensor

Pixels = Mapping[str, Any]
Work = Generator[None, None, "Tensor"]

POLL_S = 0.001
NICENESS_BESIDE_BETTER = 10


class ImageError(Exception):
    """The model's processor or its tower can't take an image."""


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
        self._threads: dict[threading.Thread, float] = {}  # that are making pixels, and for which priority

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

    def give_way_to(self, priority: float) -> None:
        """Call it before a step, with the best priority in it."""
        for thread, own in list(self._threads.items()):
            if priority < own:
                host.make_nicer(thread, NICENESS_BESIDE_BETTER)

    def _work_on(self, file: bytes, priority: float) -> Work:
        """Decoding and resizing are long calls that can't pause, so they get a thread."""
        pixels: Future[Pixels] = Future()

        def make_pixels() -> None:
            try:
                pixels.set_result(self._make_pixels(file))
            except Exception as error:
                pixels.set_exception(ImageError(error))
            finally:
                del self._threads[thread]

        while len(self._threads) >= MAX_UNFINISHED:  # those of dropped images can't be stopped, and hold much memory
            time.sleep(POLL_S)
            yield
        self._threads[thread := threading.Thread(target=make_pixels, daemon=True)] = priority
        thread.start()
        while wait([pixels], POLL_S).not_done:
            yield
        try:
            return (yield from self._encode(pixels.result()))
        except ValueError as error:  # the pixels don't suit the tower
            raise ImageError(error) from error
