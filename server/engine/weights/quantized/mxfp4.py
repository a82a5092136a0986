"""Reads MXFP4 in OpenAI's layout, where a tensor X is stored as X_blocks and X_scales."""

from collections.abc import Mapping

from headway.engine.weights.quantized.reader import Reader, Settings
from headway.engine.weights.quantized.schemes import MXFP4, Scheme
from headway.engine.weights.quantized.stacks import StackLayout
from headway.engine.weights.quantized.stored import StoredMatrix
from headway.engine.weights.quantized.unpacking import unpack
from headway.engine.weights.shards import Header
from headway_kernels.quantized import Quantized

BLOCK_BYTES = 16


class Mxfp4Reader(Reader):
    name = "mxfp4"
    signs = ("weight_blocks", "weight_scales")

    def __init__(self, settings: Settings) -> None:
        """The format has no settings."""

    def scheme_of(self, layer: str) -> Scheme:
        return MXFP4

    def stack_layout(self, parts: Mapping[str, Header]) -> StackLayout:
        return StackLayout.WHOLE

    def read(self, stored: StoredMatrix, outputs: int, inputs: int) -> Quantized:
        grid = MXFP4.grid(outputs, inputs)
        blocks = stored.take("weight_blocks", ["U8"], (*grid, BLOCK_BYTES))
        return MXFP4.fp4(unpack(blocks, 4, inputs), stored.take_scales("weight_scales", *grid))
