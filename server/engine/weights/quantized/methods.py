"""Finds out from a checkpoint's JSON files how it is quantised, and chooses the reader or refuses."""

import json
from collections.abc import Callable
from pathlib import Path

from headway.engine.weights.quantized.awq import AwqReader
from headway.engine.weights.quantized.compressed_tensors import CompressedTensorsReader
from headway.engine.weights.quantized.fp8 import Fp8Reader
from headway.engine.weights.quantized.gptq import GptqReader
from headway.engine.weights.quantized.modelopt import ModelOptReader
from headway.engine.weights.quantized.mxfp4 import Mxfp4Reader
from headway.engine.weights.quantized.reader import Reader, Settings
from headway.errors import StartupError, starting

READERS: dict[str, Callable[[Settings], Reader]] = {  # by quant_method
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fbgemm_fp8": Fp8Reader,
    "fp8": Fp8Reader,
    "gptq": GptqReader,
    "modelopt": ModelOptReader,
    "mxfp4": Mxfp4Reader,
}
OTHER_NAMES = {"sparseml": "compressed-tensors", "compressed_tensors": "compressed-tensors", "modelopt_fp4": "modelopt"}
# Where each tool kept its settings before config.json had a place for them.
OWN_FILES = {"modelopt": "hf_quant_config.json", "gptq": "quantize_config.json", "awq": "quant_config.json"}


def find_reader(folder: Path) -> Reader | None:
    """The reader for the checkpoint's format, or None if nothing says that it is quantised."""
    with starting(f"read how the model in {folder} is quantised"):
        if not (settings := _with_own_file(folder, _in_config(_read(folder / "config.json")))):
            return None
        if (method := settings["quant_method"]) not in READERS:
            kind = f"quantised with {method!r:.100}" if method else "with no quant_method in their quantization_config"
            raise StartupError(f"Checkpoints {kind} aren't supported. These are: {', '.join(READERS)}, and GGUF.")
        return READERS[method](settings)


def _in_config(config: Settings) -> Settings:
    for part in (config, config.get("text_config") or {}):
        if part.get("quantization"):
            return {"quant_method": "MLX"}
        if settings := part.get("quantization_config"):
            return {**settings, "quant_method": _method_of(settings)}
        if settings := part.get("compression_config"):
            return {**settings, "quant_method": "compressed-tensors"}
    return {}


def _with_own_file(folder: Path, settings: Settings) -> Settings:
    """Adds what only the tool's own file says."""
    for method, name in OWN_FILES.items():
        if settings.get("quant_method") in (None, method) and (own := _read(folder / name)):
            return {**own, **settings, "quant_method": settings.get("quant_method") or _method_of(own) or method}
    return settings


def _method_of(settings: Settings) -> str | None:
    if method := str(settings.get("quant_method") or "").lower():
        return OTHER_NAMES.get(method, method)
    signs = {
        "load_in_4bit": "bitsandbytes",
        "load_in_8bit": "bitsandbytes",
        "quant_algo": "modelopt",
        "desc_act": "gptq",
    }
    return next((method for sign, method in signs.items() if sign in settings), None)


def _read(file: Path) -> Settings:
    with starting(f"read {file}"):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
