"""Opens a model's tokenizer and finds its chat templates, with the class that suits the model's files."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from headway.errors import StartupError, starting

Templates = str | dict[str, str] | None

TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")  # Llama 3's tokenizer.model is in that format
# We encode and decode with the Rust tokenizer inside, so a class's own version of these would never be called.
BYPASSED_METHODS = {
    *("__call__", "encode", "encode_plus", "_encode_plus", "_batch_encode_plus", "_convert_encoding", "tokenize"),
    *("decode", "_decode", "batch_decode", "convert_tokens_to_string"),
    "apply_chat_template",  # tools and reasoning are found from the template alone
}


class _TokenizerFile(msgspec.Struct):
    """The part of tokenizer.json that tells its kind. The vocabulary is skipped, since it takes long to parse."""

    decoder: dict[str, Any] | None = None


def open_tokenizer(folder: str, *, trust_remote_code: bool) -> Any:
    from headway.engine.models.rope_settings import without_unknown_key_warnings  # transformers takes seconds to import

    settings = _read_json(Path(folder, "tokenizer_config.json"))
    classes = settings.get("auto_map")
    has_own_class = bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)
    if has_own_class and not trust_remote_code:
        raise StartupError(
            "The model brings its own code for its tokenizer (auto_map in tokenizer_config.json). "
            "If you trust it, start with --trust-remote-code."
        )
    with without_unknown_key_warnings():  # transformers reads config.json too
        wrapper = _open_own_class(Path(folder)) if has_own_class else _open_built_in_class(Path(folder), settings)
    wrapper.chat_template = _all_chat_templates(Path(folder), settings, wrapper.chat_template)
    return wrapper


def _open_built_in_class(folder: Path, settings: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab*", "*.model", "tekken.json")):
        raise StartupError(
            f"The model in {str(folder)!r} has no tokenizer files. If it is from the hub, fetch it again."
        )
    if _has_only_sentencepiece(folder):
        from headway.engine.processing.sentencepiece_model import open_sentencepiece

        return open_sentencepiece(folder / "tokenizer.model", settings)
    wrapper = AutoTokenizer.from_pretrained(
        folder,
        trust_remote_code=False,  # left out, it may ask on the terminal
        mistral_format=False,  # mistral-common's tokenizer, chosen wherever it is installed, has no chat template
    )
    # A family's class takes only the vocabulary from the file. DeepSeek's byte-level models name Llama 2's class.
    if type(wrapper) is not TokenizersBackend and (file := folder / "tokenizer.json").is_file():
        stored = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).decoder
        if stored and ("ByteLevel" in str(stored)) != ("ByteLevel" in str(wrapper.backend_tokenizer.decoder)):
            return TokenizersBackend.from_pretrained(folder)
    return wrapper


def _has_only_sentencepiece(folder: Path) -> bool:
    file = folder / "tokenizer.model"
    if not file.is_file() or any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        return False
    return not TIKTOKEN_LINE.match(file.read_bytes())


def _open_own_class(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # A class with its own __init__ would otherwise get only the file's vocabulary, and split text into characters.
    file = folder / "tokenizer.json"
    stored = {"tokenizer_object": tokenizers.Tokenizer.from_file(str(file))} if file.is_file() else {}
    wrapper = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, **stored)
    _refuse_if_bypassed(wrapper)
    return wrapper


def _all_chat_templates(folder: Path, settings: dict[str, Any], found: Templates) -> Templates:
    """transformers drops the default template of tokenizer_config.json if additional_chat_templates/ has any other."""
    if isinstance(found, str) or "default" in (found or {}):
        return found
    default = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(default, list):
        default = next((each["template"] for each in default if each["name"] == "default"), None)
    return {"default": default, **found} if default and found else default or found


def _read_json(file: Path) -> dict[str, Any]:
    with starting(f"read {file}"):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _refuse_if_bypassed(wrapper: Any) -> None:
    problem = f"The model's own tokenizer {type(wrapper).__name__} isn't supported"
    if not hasattr(wrapper, "backend_tokenizer"):
        raise StartupError(f"{problem}: it isn't built on the tokenizers library.")
    own_classes = [each for each in type(wrapper).__mro__[:-1] if not each.__module__.startswith("transformers.")]
    if replaced := BYPASSED_METHODS & {name for each in own_classes for name in vars(each)}:
        raise StartupError(f"{problem}: it has its own {min(replaced)}(), which Headway would bypass.")
