"""A GGUF's tokens, and which of them begin and end a text."""

import numpy as np
from gguf import TokenType

from headway.engine.weights.gguf.header import Strings
from headway.engine.weights.gguf.model import GgufModel
from headway.errors import StartupError, starting

KINDS = SENTENCEPIECE, BYTE_LEVEL, GEMMA4 = "llama", "gpt2", "gemma4"  # as tokenizer.ggml.model calls them
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for one eos token, where generation_config.json may list several. llama.cpp knows the others by name.
END_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
    *("<end_of_utterance>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>", "[EOS]", "[EOT]"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
}
HARMONY_CALL, HARMONY_END = "<|call|>", "<|end|>"  # there, the second ends only one of a reply's messages
END_NAMES_IF_CONTROL = {"</s>", "<eos>"}  # to Qwen and Gemma, the first is a tag of HTML


class Vocabulary:
    """The tokens by id, without the padding that fills them up to the embeddings' number."""

    def __init__(self, model: GgufModel) -> None:
        self.settings = settings = model.under("tokenizer.ggml.")
        self.kind = settings.require("model", str)
        if self.kind not in KINDS:
            raise settings.refusal("model", f"These are: {', '.join(KINDS)}.")
        with starting(f"read the tokens in {model.path}"):
            self.tokens = list(settings.require("tokens", Strings))
        self.types: list[int] = settings.get("token_type", np.full(len(self.tokens), TokenType.NORMAL)).tolist()
        if len(self.types) != len(self.tokens):
            raise StartupError(f"{model.path} has {len(self.tokens)} tokens, but types for {len(self.types)}.")
        while self.types and self.types[-1] == TokenType.UNUSED:
            del self.types[-1], self.tokens[-1]

        names = END_NAMES - {HARMONY_END} if HARMONY_CALL in self.tokens else END_NAMES
        named = (
            token_id
            for token_id, token in enumerate(self.tokens)
            if token in names or (token in END_NAMES_IF_CONTROL and self.types[token_id] == TokenType.CONTROL)
        )
        self.end_ids = sorted(each for each in {*map(self.id_of, ("eos", "eot", "eom")), *named} if each is not None)
        for token_id in (self.id_of("bos"), *self.end_ids):  # old files have some as ordinary tokens
            if token_id is not None and self.tokens[token_id].startswith("<"):
                self.types[token_id] = TokenType.CONTROL

    def id_of(self, role: str) -> int | None:
        """The token that has a role such as "bos". Some converters write an id out of range to say that none has."""
        usual = SENTENCEPIECE_IDS.get(role, -1) if self.kind == SENTENCEPIECE else -1
        token_id = self.settings.get(f"{role}_token_id", usual)
        return token_id if 0 <= token_id < len(self.tokens) else None
