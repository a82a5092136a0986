"""How a model's makers want it sampled."""

import json
import logging
from pathlib import Path
from typing import Any

from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

# From the names in generation_config.json to those in `SamplingParams`.
NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")} | {
    "max_new_tokens": "max_tokens"
}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    stored = json.loads(file.read_bytes()) if file.is_file() else {}
    defaults = {}
    for their_name, name in NAMES.items():
        if (value := stored.get(their_name)) is not None:
            try:
                SamplingParams(**{name: value})
                defaults[name] = value
            except InvalidRequestError as error:  # else it would be blamed on every request
                logger.warning("Ignoring %s in generation_config.json: %s", their_name, error)
    return defaults
