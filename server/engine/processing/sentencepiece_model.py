"""Converts SentencePiece's tokenizer.model for the tokenizers library.

transformers' own conversion gives other tokens than the model was trained on. Its Llama class ranks merges by id and
not by score, which splits indentation differently, and in 5.17 its generic class leaves out the space before a
text.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from headway.errors import StartupError

Piece = ModelProto.SentencePiece
SPACE = "▁"


def open_sentencepiece(file: Path, settings: Mapping[str, Any]) -> Any:
    """transformers' generic tokenizer class around the converted file. `settings` are tokenizer_config.json's."""
    proto = ModelProto()
    try:
        proto.ParseFromString(file.read_bytes())
    except DecodeError:
        proto.Clear()
    if not proto.pieces:
        raise StartupError(f"{file} is damaged, or is not a SentencePiece model.")

    # With a vocab_file, transformers would convert it too.
    given: dict[str, Any] = {"tokenizer_object": _convert(proto, settings), "vocab_file": ""}
    given |= {role: None for role in ("bos_token", "eos_token", "unk_token") if settings.get(role) == ""}  # early LLaMA
    wrapper = TokenizersBackend.from_pretrained(file.parent, **given)
    spec, tokenizer = proto.trainer_spec, wrapper.backend_tokenizer
    for role, token_id in (("bos_token", spec.bos_id), ("eos_token", spec.eos_id), ("unk_token", spec.unk_id)):
        if getattr(wrapper, role) is None and token_id >= 0:
            setattr(wrapper, role, tokenizer.id_to_token(token_id))
    wrapper.add_bos_token = settings.get("add_bos_token") is not False and wrapper.bos_token is not None
    wrapper.add_eos_token = bool(settings.get("add_eos_token"))
    # A normalized one would get a space before it, and match only where a text begins.
    added = tokenizer.get_added_tokens_decoder().values()
    tokenizer.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False}) for token in added])
    return wrapper


def _convert(proto: Any, settings: Mapping[str, Any]) -> Tokenizer:
    names = [piece.piece for piece in proto.pieces]
    for token_id, token in (settings.get("added_tokens_decoder") or {}).items():
        if int(token_id) < len(names) and token["content"] not in names:  # fine-tunes rename spare pieces
            names[int(token_id)] = token["content"]

    tokenizer = Tokenizer(_model(proto, names))
    has_prefix = proto.normalizer_spec.add_dummy_prefix and settings.get("add_prefix_space") is not False
    # "legacy" puts a space after each special token too, as if the text began anew there.
    is_legacy = settings.get("legacy") is not False
    tokenizer.normalizer = _normalizer(proto.normalizer_spec, prepends=has_prefix and is_legacy)
    scheme = "first" if has_prefix and not is_legacy else "never"
    steps: list[Any] = [pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)]
    if atoms := sorted(_of_type(proto, names, Piece.USER_DEFINED), key=len, reverse=True):
        steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, atoms))), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    spelling = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*spelling, decoders.Strip(" ", left=1)] if has_prefix else spelling)
    controls = _of_type(proto, names, Piece.CONTROL)
    tokenizer.add_special_tokens([AddedToken(name, normalized=False, special=True) for name in controls])
    return tokenizer


def _model(proto: Any, names: list[str]) -> models.Model:
    spec, scores = proto.trainer_spec, {name: piece.score for name, piece in zip(names, proto.pieces, strict=True)}
    if spec.model_type == TrainerSpec.UNIGRAM:
        return models.Unigram(list(scores.items()), spec.unk_id, spec.byte_fallback)
    if spec.model_type != TrainerSpec.BPE:
        raise StartupError("Of SentencePiece's models, only BPE and unigram are supported.")
    normal = _of_type(proto, names, Piece.NORMAL)
    known = set(normal)
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(normal, key=lambda name: (-scores[name], -len(name)))
        for cut in range(len(name) - 1, 0, -1)
        if name[:cut] in known and name[cut:] in known
    ]
    return models.BPE(
        {name: token_id for token_id, name in enumerate(names)},
        merges,
        unk_token=names[spec.unk_id],
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=bool(_of_type(proto, names, Piece.USER_DEFINED)),  # no merge leads to those
    )


def _normalizer(spec: Any, *, prepends: bool) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if prepends:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence(steps)


def _of_type(proto: Any, names: list[str], kind: int) -> list[str]:
    return [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type == kind]
