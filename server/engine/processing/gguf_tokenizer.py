"""Builds a tokenizer from a GGUF's vocabulary.

transformers' own reader isn't used: for a splitting rule that it doesn't know, it silently takes another.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import TokenizersBackend

from headway.engine.processing.gguf_splits import RULES, SplitRule
from headway.engine.weights.gguf.header import Strings
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.vocabulary import BYTE_LEVEL, GEMMA4, Vocabulary
from headway.errors import StartupError

SPACE = "▁"
ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)  # found in a text before it is split
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Phi-3's added tokens swallow the whitespace after them. No file says so, and llama.cpp too goes by the model's name.
PHI3 = re.compile(r"phi[- ]?3", re.IGNORECASE)
PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")


def open_gguf_tokenizer(file: Path) -> Any:
    """transformers' generic tokenizer class, with the file's chat templates."""
    model = GgufModel(file)
    vocabulary = Vocabulary(model)
    ids = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
    if len(ids) < len(vocabulary.tokens):
        twice = next(token for token_id, token in enumerate(vocabulary.tokens) if ids[token] != token_id)
        raise StartupError(f"The vocabulary in {file} has the token {twice!r} twice.")
    # transformers copies what it is given, which takes a second once that has a large vocabulary.
    wrapper = TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer = wrapper.backend_tokenizer
    if rule := _split_rule(vocabulary) if vocabulary.kind == BYTE_LEVEL else None:
        _make_byte_level(tokenizer, vocabulary, ids, rule)
    else:
        _make_sentencepiece(tokenizer, vocabulary, ids)
    tokenizer.add_tokens(_added_tokens(vocabulary, strips=bool(PHI3.search(model.metadata.get("general.name", "")))))
    for name, role in ROLES.items():
        if (token_id := vocabulary.id_of(role)) is not None:
            setattr(wrapper, name, vocabulary.tokens[token_id])
    tokenizer.post_processor = _frame(vocabulary, usually_adds_bos=not rule or rule.adds_bos)
    wrapper.chat_template = _chat_templates(model)
    return wrapper


def _split_rule(vocabulary: Vocabulary) -> SplitRule:
    if (name := vocabulary.settings.require("pre", str)) not in RULES:
        raise vocabulary.settings.refusal("pre", f"These pre-tokenizers are: {', '.join(sorted(RULES))}.")
    return RULES[name]


def _make_byte_level(tokenizer: Tokenizer, vocabulary: Vocabulary, ids: dict[str, int], rule: SplitRule) -> None:
    tokenizer.model = models.BPE(ids, _stored_merges(vocabulary, ids), ignore_merges=rule.ignores_merges)
    if vocabulary.settings.get("normalizer.nfc", rule.is_nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def _make_sentencepiece(tokenizer: Tokenizer, vocabulary: Vocabulary, ids: dict[str, int]) -> None:
    settings, unknown_id = vocabulary.settings, vocabulary.id_of("unknown")
    unknown = None if unknown_id is None else vocabulary.tokens[unknown_id]
    merges = _stored_merges(vocabulary, ids) if vocabulary.kind == GEMMA4 else _merges_by_score(vocabulary)
    tokenizer.model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    has_prefix = settings.get("add_space_prefix", vocabulary.kind != GEMMA4)
    # Otherwise there is a space after each added token too, as if the text began anew there.
    only_first = has_prefix and settings.get("metaspace.prepend_scheme", "always") == "first"
    if has_prefix and not only_first:
        tokenizer.normalizer = normalizers.Prepend(SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if only_first else "never", split=False)
    spelling = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", left=1)] if has_prefix else spelling)


def _stored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in vocabulary.settings.require("merges", Strings))
    # The converter respells added tokens, which may leave a merge without its result.
    return [(left, right) for left, _, right in pairs if left in ids and right in ids and left + right in ids]


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    stored = vocabulary.settings.get("scores", np.zeros(len(vocabulary.tokens))).tolist()
    scores = {
        token: stored[token_id]
        for token_id, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    # Converted from a tokenizer.json, all pieces have one score. Then their ids tell the order in which they were made.
    has_scores = len(set(scores.values())) > 1
    pieces = sorted(scores, key=lambda piece: (-scores[piece], -len(piece))) if has_scores else scores
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in scores and right in scores]


def _added_tokens(vocabulary: Vocabulary, *, strips: bool) -> list[AddedToken]:
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in PHI3_KEEPS_WHITESPACE,
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in ADDED
    ]


def _frame(vocabulary: Vocabulary, *, usually_adds_bos: bool) -> processors.PostProcessor:
    """Puts BOS and EOS around a text, where the file asks for them."""
    # Gemma 4 needs its BOS, which its first files didn't ask for.
    adds_bos = vocabulary.kind == GEMMA4 or vocabulary.settings.get("add_bos_token", usually_adds_bos)
    added = {
        role: token_id
        for role, is_added in (("bos", adds_bos), ("eos", vocabulary.settings.get("add_eos_token", False)))
        if is_added and (token_id := vocabulary.id_of(role)) is not None
    }
    return processors.TemplateProcessing(
        single=[each for each in ("bos", "$A", "eos") if each in (*added, "$A")],
        special_tokens=[
            {"id": role, "ids": [each], "tokens": [vocabulary.tokens[each]]} for role, each in added.items()
        ],
    )


def _chat_templates(model: GgufModel) -> dict[str, str] | None:
    named = model.under("tokenizer.chat_template.")
    templates = {name: named.require(name, str) for name in named.entries}
    if default := model.metadata.get("tokenizer.chat_template", ""):
        templates["default"] = default
    return templates or None
