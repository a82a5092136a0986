"""How each family of models lays an image out in its prompt, and which of transformers' processors makes its pixels.

A layout follows from the image's size alone, so the frontend counts tokens without making any pixels.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

from headway.engine.images.decoding import BadImageError, Size

Settings = Mapping[str, Any]
Tokens = Mapping[str, str]  # special tokens, by their names in tokenizer_config.json


class Layout(NamedTuple):
    text: str  # it takes the place of the template's marker
    grid: tuple[int, int] = (0, 0)  # as in `ImageSpan`


class ImageFamily(ABC):
    package: ClassVar[str]  # in transformers.models
    class_name: ClassVar[str]
    adjustable: ClassVar[Mapping[str, type]]  # what --mm-processor-kwargs may set. The rest has to fit the weights
    needs: ClassVar[tuple[str, ...]] = ()  # of processor_config.json
    tokens: ClassVar[Tokens]  # unless the tokenizer names others. "image_token" is the placeholder
    marker: ClassVar[str] = "image_token"  # the name of the one that a template writes for an image
    spelling: ClassVar[str] = "{image_token}"  # all that a template writes
    opening_tokens: ClassVar[int] = 1  # of an image, before its first placeholder

    def __init__(self, outer: Settings, own: Settings, changes: Settings) -> None:
        """The settings are those of the whole processor, those of its part for images, and the operator's."""
        self._outer = outer
        self._module = import_module(f"transformers.models.{self.package}.image_processing_pil_{self.package}")
        self.processor = getattr(self._module, self.class_name)(**self._settings(dict(own), changes))

    @abstractmethod
    def layout(self, size: Size, tokens: Tokens) -> Layout:
        """Raises `BadImageError` for a shape that the processor can't take."""

    def _settings(self, own: dict[str, Any], changes: Settings) -> Settings:
        return own | dict(changes)


class SmolVLM(ImageFamily):
    """Square tiles in rows, and then the whole image as one more. Idefics3's processor is the same."""

    package, class_name = "idefics3", "Idefics3ImageProcessorPil"
    adjustable: ClassVar = {"size": dict, "do_image_splitting": bool}
    needs = ("image_seq_len",)
    opening_tokens = 2
    tokens: ClassVar = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }

    def layout(self, size: Size, tokens: Tokens) -> Layout:
        fence, tile = tokens["fake_image_token"], tokens["image_token"] * self._outer["image_seq_len"]
        rows, columns = self._tiles(size) if self.processor.do_image_splitting else (1, 1)
        whole = fence + tokens["global_image_token"] + tile + fence
        if rows * columns == 1:
            return Layout(whole)
        lines = (
            "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        )
        return Layout("\n".join([*lines, "", whole]))

    def _tiles(self, size: Size) -> tuple[int, int]:
        """The longer side grows to whole tiles, the shorter one in proportion, and then that to whole tiles too."""
        side = self.processor.max_image_size["longest_edge"]
        height, width = self._module.get_resize_output_image_size(_blank(size), self.processor.size["longest_edge"])
        most, aspect = math.ceil(max(height, width) / side), width / height
        if width >= height:
            return math.ceil(int(most * side / aspect) / side), most
        return most, math.ceil(int(most * side * aspect) / side)


class Gemma3(ImageFamily):
    """A fixed number of tokens. With pan and scan, crops of a long image follow as images of their own."""

    package, class_name = "gemma3", "Gemma3ImageProcessorPil"
    crop_defaults: ClassVar = {
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    adjustable: ClassVar = {"do_pan_and_scan": bool} | {name: type(each) for name, each in crop_defaults.items()}
    tokens: ClassVar = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    marker, spelling = "boi_token", "{boi_token}"

    def layout(self, size: Size, tokens: Tokens) -> Layout:
        placeholders = tokens["image_token"] * self._outer.get("image_seq_length", 256)
        one = f"\n\n{tokens['boi_token']}{placeholders}{tokens['eoi_token']}\n\n"
        limits = {name: getattr(self.processor, name) for name in self.crop_defaults}
        if not (self.processor.do_pan_and_scan and (crops := self.processor.pan_and_scan(_blank(size), **limits))):
            return Layout(one)
        # The model was trained with these words.
        others = " ".join([one] * len(crops))
        return Layout(f"Here is the original image {one} and here are some crops to help you see better {others}")

    def _settings(self, own: dict[str, Any], changes: Settings) -> Settings:
        return {**own, "do_pan_and_scan": False, **self.crop_defaults, **changes}


class Gemma4(ImageFamily):
    """As many tokens as fit `max_soft_tokens` in the image's proportions."""

    package, class_name = "gemma4", "Gemma4ImageProcessorPil"
    adjustable: ClassVar = {"max_soft_tokens": int}
    tokens: ClassVar = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}

    def layout(self, size: Size, tokens: Tokens) -> Layout:
        patch, pool = self.processor.patch_size, self.processor.pooling_kernel_size
        max_patches = self.processor.max_soft_tokens * pool**2
        height, width = self._module.get_aspect_ratio_preserving_size(*size, patch, max_patches, pool)
        count = height * width // (patch * pool) ** 2
        return Layout(tokens["boi_token"] + tokens["image_token"] * count + tokens["eoi_token"])


class Gemma4Unified(Gemma4):
    """Its own processor needs torchvision. It joins each pool of Gemma 4's patches into one large patch."""

    def _settings(self, own: dict[str, Any], changes: Settings) -> Settings:
        side = own.get("patch_size", 16) * own.get("pooling_kernel_size", 3)
        return {**own, "patch_size": side, "pooling_kernel_size": 1, **changes}


class Qwen(ImageFamily):
    """A token for each square of merged patches, at the image's own size as far as the limits on pixels allow."""

    package, class_name = "qwen2_vl", "Qwen2VLImageProcessorPil"
    adjustable: ClassVar = {"size": dict, "min_pixels": int, "max_pixels": int}
    tokens: ClassVar = {
        "image_token": "<|image_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    spelling = "{vision_start_token}{image_token}{vision_end_token}"
    max_aspect = 200

    def layout(self, size: Size, tokens: Tokens) -> Layout:
        if max(size) > self.max_aspect * min(size):
            raise _too_narrow(size, self.max_aspect)
        side, limits = self.processor.patch_size * self.processor.merge_size, self.processor.size
        height, width = self._module.smart_resize(*size, side, limits["shortest_edge"], limits["longest_edge"])
        rows, columns = height // side, width // side
        return Layout(tokens["image_token"] * rows * columns, (rows, columns))

    def _settings(self, own: dict[str, Any], changes: Settings) -> Settings:
        """Each limit has two names, and the operator's beats the checkpoint's under either."""
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
        for source in (own, changes):
            for name, other_name in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
                size[name] = source.get(other_name) or (source.get("size") or {}).get(name) or size[name]
        size["shortest_edge"] = min(size.values())
        return {name: value for name, value in own.items() if name not in self.adjustable} | {"size": size}


class Pixtral(ImageFamily):
    """A token for each square of merged patches, and another at the end of each row."""

    package, class_name = "pixtral", "PixtralImageProcessorPil"
    adjustable: ClassVar = {"size": dict}
    needs = ("patch_size",)
    opening_tokens = 0
    tokens: ClassVar = {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}

    def layout(self, size: Size, tokens: Tokens) -> Layout:
        longest, side = self.processor.size["longest_edge"], self._side
        height, width = self._module.get_resize_output_image_size(_blank(size), longest, side, "channels_first")
        if not (height and width):
            raise _too_narrow(size, longest)
        rows = [tokens["image_token"] * (width // side)] * (height // side)
        return Layout(tokens["image_break_token"].join(rows) + tokens["image_end_token"])

    @property
    def _side(self) -> int:
        return int(self._outer["patch_size"] * self._outer.get("spatial_merge_size", 1))

    def _settings(self, own: dict[str, Any], changes: Settings) -> Settings:
        return {**own, "patch_size": {"height": self._side, "width": self._side}, **changes}


# By the model_type of the whole checkpoint.
FAMILIES: dict[str, type[ImageFamily]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVLM),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), Qwen),
    "mistral3": Pixtral,
}


def _blank(size: Size) -> np.ndarray:
    """An image that takes no memory, for functions that read only its shape."""
    return np.broadcast_to(np.uint8(0), (3, *size))


def _too_narrow(size: Size, max_aspect: int) -> BadImageError:
    return BadImageError(
        f"it has {size.width} x {size.height} pixels, and this model takes none that is more than about "
        f"{max_aspect} times as long as it is wide"
    )
