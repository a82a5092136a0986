"""Decides whether an engine takes images, and loads what encodes them."""

import contextlib
import logging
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
        self._folder = folder
        self._spec = spec
        self._weights = weights
        self._log = log
        self.encoder: ImageEncoder | None = None
        self.why_no_images = self._obstacle()

    @property
    def longest_run(self) -> int:
        """The most placeholders that have to be in one chunk."""
        if self.why_no_images or not attends_both_ways(self._spec):
            return 0
        return getattr(self._spec.whole_config, "mm_tokens_per_image", LONGEST_RUN)

    @property
    def weight_bytes(self) -> int:
        """The tower's, which --quantization leaves as it is stored."""
        with contextlib.suppress(StartupError):  # `load` reports it
            return 0 if self.why_no_images else tower_weights(self._spec) * self._weights.dtype.itemsize
        return 0

    @property
    def cache_tokens(self) -> int:
        """How many placeholders' features are kept for images that come again."""
        vision_config = getattr(self._spec.whole_config, "vision_config", None)
        parts = 1 + len(getattr(vision_config, "deepstack_visual_indexes", None) or ())
        return FEATURE_CACHE_BYTES // (4 * self._spec.hidden_size * parts)

    def load(self, gpu: Gpu | None) -> None:
        if self.why_no_images:
            return
        try:
            processor = ImageProcessor(self._folder, self._config.mm_processor_kwargs)
        except NoProcessorError as error:  # but bad settings stop the start
            return self._serve_text_only(error)
        try:
            with starting("load its vision tower"):
                tower = load_tower(self._spec, self._weights)
        except StartupError as error:
            return self._serve_text_only(error)
        self.encoder = ImageEncoder(processor.pixels, tower.encode, gpu.synchronize if gpu else lambda: None)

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
