"""Opens a model's tokenizer, which may be a class that the model brings."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from headway.errors import StartupError

# We encode and decode with the Rust tokenizer inside, so a class's own version of these would never be called.
BYPASSED_METHODS = {
    *("__call__", "encode", "encode_plus", "_encode_plus", "_batch_encode_plus", "_convert_encoding", "tokenize"),
    *("decode", "_decode", "batch_decode", "convert_tokens_to_string"),
    "apply_chat_template",  # tools and reasoning are found from the template alone
}


def open_tokenizer(folder: str, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # imported late: it takes seconds

    if not _names_own_class(Path(folder, "tokenizer_config.json")):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)  # left out, it may ask on the terminal
    if not trust_remote_code:
        raise StartupError(
            "The model brings its own code for its tokenizer (auto_map in tokenizer_config.json). "
            "If you trust it, start with --trust-remote-code."
        )
    # A class with its own __init__ would otherwise get only the file's vocabulary, and split text into characters.
    file = Path(folder, "tokenizer.json")
    stored = {"tokenizer_object": tokenizers.Tokenizer.from_file(str(file))} if file.is_file() else {}
    wrapper = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, **stored)
    _refuse_if_bypassed(wrapper)
    return wrapper


def _names_own_class(file: Path) -> bool:
    classes = json.loads(file.read_bytes()).get("auto_map") if file.is_file() else None
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _refuse_if_bypassed(wrapper: Any) -> None:
    problem = f"The model's own tokenizer {type(wrapper).__name__} isn't supported"
    if not hasattr(wrapper, "backend_tokenizer"):
        raise StartupError(f"{problem}: it isn't built on the tokenizers library.")
    own_classes = [each for each in type(wrapper).__mro__[:-1] if not each.__module__.startswith("transformers.")]
    if replaced := BYPASSED_METHODS & {name for each in own_classes for name in vars(each)}:
        raise StartupError(f"{problem}: it has its own {min(replaced)}(), which Headway would bypass.")
