"""Prompts with images as an engine's core gets them, beside what transformers makes of the same prompts."""

import functools
import hashlib
import itertools
import tempfile
from typing import NamedTuple

import torch
from vision_checkpoints import (
    chat,
    drawn_image,
    load_vision_model,
    png_bytes,
    save_vision_model,
    transformers_inputs,
    transformers_processor,
)

from headway.engine.process.messages import PromptImage
from headway.scheduling.plan import ImageSpan

WIDE, TALL = drawn_image(1, (64, 40)), drawn_image(2, (24, 56))
CHATS = {
    "one": chat("the quick brown fox", WIDE, "what is it?"),
    "another in its place": chat("the quick brown fox", drawn_image(3, (64, 40)), "what is it?"),
    "several": chat(TALL, WIDE, "jumps over", TALL, "the lazy dog"),
}
# transformers disagrees with itself on whether this family's window hides the start of a longer image.
SETTINGS = {"gemma4_unified": {"sliding_window": 72}}


class ImagePrompt(NamedTuple):
    token_ids: list[int]
    images: tuple[PromptImage, ...]
    inputs: dict  # transformers'

    @property
    def spans(self):
        return tuple(image.span for image in self.images)


class VisionCase:
    """A tiny checkpoint, transformers' model of it, and the `CHATS` as prompts."""

    def __init__(self, family, **settings):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = save_vision_model(self._scratch.name, family, **SETTINGS.get(family, {}) | settings)
        self.oracle, self._processor = load_vision_model(self.folder), transformers_processor(self.folder)
        self.prompts = {name: self._prompt(messages) for name, messages in CHATS.items()}

    @torch.no_grad()
    def logprobs_and_features(self, prompt):
        """transformers' logprobs after each token, and the features that its text model gets, by key."""
        model, given = self.oracle.model, {}
        text_model = model.text_model if hasattr(model, "text_model") else model.language_model
        with text_model.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True):
            logprobs = self.oracle(**prompt.inputs).logits[0].log_softmax(dim=1)
        embedded = given["inputs_embeds"][0, self._positions(prompt.inputs)]
        rows = torch.cat([embedded, *(given.get("deepstack_visual_embeds") or ())], dim=1)
        features = rows.split([span.tokens for span in prompt.spans])
        return logprobs, {span.key: own for span, own in zip(prompt.spans, features, strict=True)}

    def _prompt(self, messages):
        inputs, images = transformers_inputs(self._processor, messages), []
        positions = iter(self._positions(inputs))
        for image in (part["image"] for part in messages[0]["content"] if part["type"] == "image"):
            alone, file = transformers_inputs(self._processor, chat(image)), png_bytes(image)
            runs = runs_of(itertools.islice(positions, len(self._positions(alone))))
            grid = tuple((alone["image_grid_thw"][0, 1:] // 2).tolist()) if "image_grid_thw" in alone else (0, 0)
            images.append(PromptImage(ImageSpan(hashlib.sha256(file).digest(), runs, grid), file))
        return ImagePrompt(inputs["input_ids"][0].tolist(), tuple(images), inputs)

    def _positions(self, inputs):
        return (inputs["input_ids"][0] == self.oracle.config.image_token_id).nonzero()[:, 0].tolist()


vision_case = functools.cache(VisionCase)


def runs_of(positions):
    groups = (list(group) for _, group in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return tuple((group[0][1], group[-1][1] + 1) for group in groups)
