"""Checks that a draft model's token ids mean what the model's do."""

import json
from pathlib import Path

from headway.engine.weights.gguf_names import is_gguf
from headway.errors import StartupError, starting

Tokens = dict[int, str]  # the ordinary ones. Fine-tuning often adds or renames special ones, which does little harm


def check_same_vocabulary(model: Path, size: int, draft: Path, draft_size: int) -> None:
    """The sizes are those of the embeddings, which may be padded."""
    tokens, draft_tokens = _read_tokens(model), _read_tokens(draft)
    if not (tokens and draft_tokens):
        if size != draft_size:
            raise _refusal(f"it has {draft_size:,} tokens, the model has {size:,}, and no files show that they agree")
        return
    if differing := [each for each in tokens.keys() & draft_tokens.keys() if tokens[each] != draft_tokens[each]]:
        first = min(differing)
        raise _refusal(f"its token {first} is {draft_tokens[first]!r:.80}, and the model's is {tokens[first]!r:.80}")
    if max(*tokens, *draft_tokens) >= min(size, draft_size) and size != draft_size:
        raise _refusal(f"it has {draft_size:,} tokens, the model has {size:,}, and the rest aren't just padding")


def _refusal(reason: str) -> StartupError:
    return StartupError(f"Its vocabulary isn't the model's: {reason}.")


def _read_tokens(path: Path) -> Tokens:
    """None at all, if it has no file that lists them."""
    with starting(f"read the vocabulary in {path}"):
        if is_gguf(path):
            return _gguf_tokens(path)
        for name, read in (
            ("tokenizer.json", _tokenizer_json_tokens),
            ("vocab.json", lambda file: {index: token for token, index in json.loads(file.read_bytes()).items()}),
            ("tokenizer.model", _sentencepiece_tokens),
        ):
            if (path / name).is_file():
                return read(path / name)
        return {}


def _tokenizer_json_tokens(file: Path) -> Tokens:
    from tokenizers import Tokenizer  # imported late, as are the others: each is for one kind of file

    tokenizer = Tokenizer.from_file(str(file))
    added = tokenizer.get_added_tokens_decoder()
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}


def _sentencepiece_tokens(file: Path) -> Tokens:
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(file))
    return {index: pieces.id_to_piece(index) for index in range(len(pieces)) if not pieces.is_control(index)}


def _gguf_tokens(file: Path) -> Tokens:
    from gguf import TokenType

    from headway.engine.weights.gguf.model import GgufModel
    from headway.engine.weights.gguf.vocabulary import Vocabulary

    vocabulary = Vocabulary(GgufModel(file))
    return {
        index: token for index, token in enumerate(vocabulary.tokens) if vocabulary.types[index] == TokenType.NORMAL
    }
