"""What a pooling model gives for an input, and how. Such a model embeds or scores texts, and generates none."""

from dataclasses import dataclass
from typing import Literal

PoolingTask = Literal["embed", "classify"]
PoolingMethod = Literal["last", "cls", "mean", "max", "mean_sqrt_len", "weighted_mean"]


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """The engine gives `size` numbers for each input. The frontend then cuts, normalises or activates them."""

    task: PoolingTask
    size: int  # an embedding's dimensions, or 1 for a score
    method: PoolingMethod  # which of an input's hidden states count
    normalizes: bool = False  # embeddings, to a length of 1
    activation: Literal["identity", "sigmoid"] = "identity"  # of a score
    lowercases: bool = False  # texts, before they are tokenized
    max_tokens: int | None = None  # in an input, by the checkpoint's sentence-transformers files
    prompt: str = ""  # it goes before each text, and of a pair before the first. Token ids are taken as they are
    dimensions: int | None = None  # that an embedding is cut to, unless the request says otherwise
    padding_id: int | None = None  # transformers' decoders score an input's last token that isn't this one
    is_guess: bool = False  # nothing names an encoder's `method`, so it may be the wrong one
