"""Loads a model's tokenizer and chat templates from its files, and converts between text and token ids with them."""

import contextlib
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jinja2
import msgspec
import tokenizers

from headway.engine.config import EngineConfig
from headway.engine.processing.chat_template import Chat, TemplateLimitError, limited
from headway.engine.processing.piecewise import PiecewiseEncoder
from headway.engine.weights import checkpoint
from headway.engine.weights.gguf_names import is_gguf
from headway.errors import InvalidRequestError, StartupError, starting
from headway.text import well_formed

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
RESERVED_NAMES = ("self", "messages", "conversations")
GREETING = Chat([{"role": "user", "content": "Hello"}])
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

Templates = str | dict[str, str] | None

TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")  # Llama 3's tokenizer.model is in that format
# We encode and decode with the Rust tokenizer inside, so a class's own version of these would never be called.
BYPASSED_METHODS = {
    *("__call__", "encode", "encode_plus", "_encode_plus", "_batch_encode_plus", "_convert_encoding", "tokenize"),
    *("decode", "_decode", "batch_decode", "convert_tokens_to_string"),
    "apply_chat_template",  # tools and reasoning are found from the template alone
}


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class Tokenizer(Protocol):
    """What Headway needs of a tokenizer. `load_tokenizer` gives one."""

    eos_token_ids: frozenset[int]
    longest_token: int  # in characters
    added_tokens: Mapping[str, int]
    control_tokens: Mapping[str, int]  # those of them that a grammar matches only by id, and never as text
    chat_template: str | None  # of several, the one for tools
    default_chat_template: str | None  # the one for a chat without tools
    backend: tokenizers.Tokenizer | None  # the Rust tokenizer that does the work
    has_token_types: bool  # whether its model is told which text of a pair a token is from

    def encode(self, text: str, *, add_special_tokens: bool, cache_scope: bytes | None = None) -> list[int]: ...

    def decode(self, token_ids: Sequence[int]) -> str:
        """The tokens as a whole text, special ones included."""

    def render_chat(self, chat: Chat) -> str: ...

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""

    def settings(self) -> dict[str, Any]:
        """What a client needs in order to tokenize as we do, in the terms of tokenizer_config.json."""

    def to_json(self) -> str:
        """The tokenizer in the format of tokenizer.json."""

    def is_special(self, token_id: int) -> bool: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""


def tokenizer_for(config: EngineConfig, folder: str, chat_template: str | None) -> Tokenizer:
    """The tokenizer of the model in `folder`, or the one that --tokenizer names."""
    if other := config.other_tokenizer:
        folder = str(checkpoint.fetch_tokenizer(other, config.download_dir, with_code=config.trust_remote_code))
    is_dummy = config.load_format == "dummy" and not other
    return load_tokenizer(folder, chat_template, optional=is_dummy, trust_remote_code=config.trust_remote_code)


def load_tokenizer(
    folder: str, chat_template: str | None, *, optional: bool, trust_remote_code: bool = False
) -> Tokenizer:
    """`folder` may be a GGUF file, which has a tokenizer of its own."""
    if optional and not is_gguf(Path(folder)) and not any(Path(folder, name).exists() for name in VOCABULARY_FILES):
        return NoTokenizer()
    return ModelTokenizer(folder, chat_template, trust_remote_code=trust_remote_code)


class NoTokenizer:
    """Stands in for a model that is only a config.json. Prompts are token ids, and the output's text is its ids."""

    eos_token_ids: frozenset[int] = frozenset()
    longest_token = sys.maxsize
    added_tokens: Mapping[str, int] = {}
    control_tokens: Mapping[str, int] = {}
    chat_template: str | None = None
    default_chat_template: str | None = None
    backend: tokenizers.Tokenizer | None = None
    has_token_types = False

    def encode(self, text: str, *, add_special_tokens: bool, cache_scope: bytes | None = None) -> list[int]:
        raise InvalidRequestError("This model has no tokenizer, so the prompt must be a list of token ids.", "prompt")

    def decode(self, token_ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode()

    def render_chat(self, chat: Chat) -> str:
        raise InvalidRequestError("This model has no tokenizer. Use completions, with token ids.", "messages")

    def piece(self, token_id: int) -> str:
        return str(token_id)

    def settings(self) -> dict[str, Any]:
        raise InvalidRequestError("This model has no tokenizer.")

    def to_json(self) -> str:
        return "{}"

    def is_special(self, token_id: int) -> bool:
        return False

    def token_bytes(self, token_id: int) -> bytes:
        return b" %d" % token_id


class ModelTokenizer:
    """A model's own tokenizer: transformers opens it, and the Rust tokenizer inside does the work."""

    def __init__(self, folder: str, chat_template: str | None = None, *, trust_remote_code: bool = False) -> None:
        if chat_template:
            check_chat_template(chat_template)
        with starting(f"load the tokenizer in {folder!r}"):
            self._wrapper = _open_tokenizer(folder, trust_remote_code=trust_remote_code)
            self._tokenizer = self._wrapper.backend_tokenizer
        if self._tokenizer.get_vocab_size(with_added_tokens=False) <= len(self._wrapper.all_special_ids):
            raise StartupError(f"The model in {folder!r} has no tokenizer files.")
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        templates = chat_template or self._wrapper.chat_template
        by_name: dict[str, str | None] = templates if isinstance(templates, dict) else {"default": templates}
        self.default_chat_template = by_name.get("default")
        self.chat_template = by_name.get("tool_use") or self.default_chat_template
        # A client's variables must not reach these arguments: one of them replaces the template, which is a program.
        self._reserved_names = {*inspect.signature(self._wrapper.apply_chat_template).parameters, *RESERVED_NAMES}
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens: Mapping[str, int] = {token.content: number for number, token in self._added.items()}
        self.control_tokens: Mapping[str, int] = {
            text: number
            for text, number in self.added_tokens.items()
            if self.is_special(number) or (text.startswith("<") and text.endswith(">"))  # llguidance's rule
        }
        self._decoder = str(self._tokenizer.decoder)
        self._encoder = PiecewiseEncoder(self._tokenizer)
        self._bytes: dict[int, bytes] = {}
        self.backend: tokenizers.Tokenizer | None = self._tokenizer
        self.has_token_types = "token_type_ids" in self._wrapper.model_input_names
        self.eos_token_ids: frozenset[int] = frozenset({self._wrapper.eos_token_id} - {None})
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        with contextlib.suppress(InvalidRequestError):
            self.render_chat(GREETING)  # compiles the template ahead of any request

    def encode(self, text: str, *, add_special_tokens: bool, cache_scope: bytes | None = None) -> list[int]:
        return self._encoder.encode(well_formed(text), add_special_tokens=add_special_tokens, cache_scope=cache_scope)

    def decode(self, token_ids: Sequence[int]) -> str:
        texts: list[str] = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)
        return texts[0]

    def render_chat(self, chat: Chat) -> str:
        if not (template := self.chat_template if chat.tools else self.default_chat_template):
            raise InvalidRequestError(
                "This model has no chat template. Use completions, or start with --chat-template.", "messages"
            )
        if reserved := self._reserved_names & chat.template_kwargs.keys() - {"documents"}:
            raise InvalidRequestError(f"chat_template_kwargs can't set {min(reserved)!r}.", "chat_template_kwargs")
        try:
            text: str = self._wrapper.apply_chat_template(
                list(chat.messages),
                tools=chat.tools,
                chat_template=limited(template),
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.template_kwargs,
            )
        except TemplateLimitError as error:
            # A long chat may be the cause. Then a shorter one helps, and truncation tries that.
            code = "context_length_exceeded" if error.has_long_input else None
            raise InvalidRequestError(f"The chat template {error}, which is the limit.", "messages", code) from error
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidRequestError(f"The chat template refused the messages: {error!s:.500}", "messages") from error
        return text

    def piece(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    def settings(self) -> dict[str, Any]:
        names = {"tokenizer_class": type(self._wrapper).__name__, "chat_template": self.default_chat_template}
        return names | dict(self._wrapper.special_tokens_map)

    def to_json(self) -> str:
        text: str = self._tokenizer.to_str()
        return text

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def token_bytes(self, token_id: int) -> bytes:
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def _spell(self, token_id: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token_id)
        if piece is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if "ByteFallback" in self._decoder and (match := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if "ByteLevel" in self._decoder:
            if token_id in self._added or not set(piece) <= BYTE_LEVEL_ALPHABET.keys():
                return piece.encode()
            return bytes(BYTE_LEVEL_ALPHABET[character] for character in piece)
        # Decoded after another piece, because a text's first token loses its leading space.
        decoder = self._tokenizer.decoder
        text: str = decoder.decode(["a", piece]) if decoder else f"a {piece}"
        return text.removeprefix("a").encode()


def read_chat_template(setting: str | None) -> str | None:
    """The text of --chat-template, which is a template or the name of a file that holds one."""
    if setting is None or "{{" in setting or "{%" in setting:
        return setting
    with starting("read the --chat-template file"):
        template = Path(setting).expanduser().read_text("utf-8-sig")
    if not template.strip():
        raise StartupError(f"The --chat-template file {setting!r} is empty.")
    return template


def check_chat_template(template: str) -> None:
    """Check a template's syntax, and no more: a sound template may refuse any given chat."""
    try:
        limited(template)
    except TemplateLimitError as error:
        raise StartupError(f"--chat-template {error}, which is the limit.") from error
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"--chat-template is not valid Jinja: {error.message} (line {error.lineno}).") from error


class _TokenizerFile(msgspec.Struct):
    """The part of tokenizer.json that tells its kind. The vocabulary is skipped, since it takes long to parse."""

    decoder: dict[str, Any] | None = None


def _open_tokenizer(folder: str, *, trust_remote_code: bool) -> Any:
    from headway.engine.models.rope_settings import without_unknown_key_warnings  # transformers takes seconds to import

    if is_gguf(Path(folder)):
        from headway.engine.processing.gguf_tokenizer import open_gguf_tokenizer

        return open_gguf_tokenizer(Path(folder))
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
        config=_stand_in_config(folder),
        trust_remote_code=False,  # left out, it may ask on the terminal
        mistral_format=False,  # mistral-common's tokenizer, chosen wherever it is installed, has no chat template
    )
    # A family's class takes only the vocabulary from the file. DeepSeek's byte-level models name Llama 2's class.
    if type(wrapper) is not TokenizersBackend and (file := folder / "tokenizer.json").is_file():
        stored = msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).decoder
        if stored and ("ByteLevel" in str(stored)) != ("ByteLevel" in str(wrapper.backend_tokenizer.decoder)):
            return TokenizersBackend.from_pretrained(folder)
    return wrapper


def _stand_in_config(folder: Path) -> Any:
    """For a type that transformers lacks, such as kimi_k2. Its own attempt to read that config fails on YaRN."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    return None if _read_json(folder / "config.json").get("model_type") in CONFIG_MAPPING else PreTrainedConfig()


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
    wrapper = AutoTokenizer.from_pretrained(folder, config=_stand_in_config(folder), trust_remote_code=True, **stored)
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
