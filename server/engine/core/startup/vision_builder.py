"""Decides whether an engine takes images, and loads what encodes them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.engine.config import EngineConfig
from headway.engine.core.image_encoder import ImageEncoder
from headway.engine.images.processor import ImageProcessor, NoProcessorError
from headway.engine.models.image_tokens import attends_both_ways
from headway.engine.models.spec import ModelSpec
from headway.engine.models.vision.loader import has_tower, load_tower, tower_weights
from headway.engine.process.messages import Log
from headway.engine.weights.loader import WeightLoader
from headway.errors import StartupError, starting
from headway_kernels.gpu import Gpu

FEATURE_CACHE_BYTES = 256 << 20
LONGEST_RUN = 1120  # of placeholders that see each other: Gemma 4's largest image. Gemma 3's config gives its own


class VisionBuilder:
    """A checkpoint whose vision tower or image processor can't be used is served as text only, with a warning."""

    def __init__(self, config: EngineConfig, folder: Path, spec: ModelSpec, weights: WeightLoader, log: Log) -> None:
        self._config = config
        self._spec = spec
        self._weights = weights
        self._log = log
        self.encoder: ImageEncoder | None = None
        self.weight_bytes = 0  # the tower's, which --quantization leaves as it is stored
        self.why_no_images = self._obstacle()
        if not self.why_no_images:
            self._prepare(folder)

    @property
    def longest_run(self) -> int:
        """The most placeholders that have to be in one chunk."""
        if self.why_no_images or not attends_both_ways(self._spec):
            return 0
        return getattr(self._spec.whole_config, "mm_tokens_per_image", LONGEST_RUN)

    @property
    def cache_tokens(self) -> int:
        """How many placeholders' features are kept for images that come again."""
        vision_config = getattr(self._spec.whole_config, "vision_config", None)
        parts = 1 + len(getattr(vision_config, "deepstack_visual_indexes", None) or ())
        return FEATURE_CACHE_BYTES // (4 * self._spec.hidden_size * parts)

    def load(self, gpu: Gpu | None) -> None:
        if not self.why_no_images:
            with self._or_text_only():
                encode = load_tower(self._spec, self._weights).encode
                self.encoder = ImageEncoder(self._processor.pixels, encode, gpu.synchronize if gpu else lambda: None)

    def _prepare(self, folder: Path) -> None:
        """Finds what it can before the KV cache is sized, since that depends on whether images come."""
        try:
            self._processor = ImageProcessor(folder, self._config.mm_processor_kwargs)
        except NoProcessorError as error:  # but bad settings stop the start
            return self._serve_text_only(error)
        with self._or_text_only():
            self.weight_bytes = tower_weights(self._spec) * self._weights.dtype.itemsize

    @contextmanager
    def _or_text_only(self) -> Iterator[None]:
        try:
            with starting("load its vision tower"):
                yield
        except StartupError as error:
            self._serve_text_only(error)

    def _serve_text_only(self, error: StartupError) -> None:
        self.why_no_images = f"The model is served without images. {error}"
        self._log.append((logging.WARNING, self.why_no_images))

    def _obstacle(self) -> str | None:
        if self._spec.pooling or not has_tower(self._spec, self._weights.source):
            return "This model takes no images."
        if not self._config.max_images:
            return "Images are turned off by --language-model-only or --limit-mm-per-prompt."
        if self._config.tensor_parallel_size > 1:
            return "Images need --tensor-parallel-size 1."
        return None
