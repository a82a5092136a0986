"""The model's shape and the size of each workload: Llama-3.1-8B's on a GPU, and a miniature for rehearsals."""

import json
from pathlib import Path
from typing import Any, NamedTuple

MAX_POSITIONS = 131_072


class Load(NamedTuple):
    requests: int
    tokens_in: int
    tokens_out: int


class AttentionCase(NamedTuple):
    sequences: int
    queries: int  # of each sequence
    context: int  # its keys, those of the queries included

    def __str__(self) -> str:
        return f"{self.sequences} x {self.queries:,} on {self.context:,}"


PROMPT_CASES = (16, 128, 128), (1, 2048, 2048), (1, 2048, 4096), (1, 2048, 32768)
DECODE_CASES = (1, 1, 1024), (1, 1, 32768), (8, 1, 8192), (32, 1, 4096), (128, 1, 1024), (256, 1, 2048)


class Scale(NamedTuple):
    is_rehearsal: bool = False
    rounds: int = 3  # of whatever is short enough to repeat

    dtype: str = "bfloat16"
    layers: int = 32
    heads: int = 32
    head_size: int = 128
    vocab_size: int = 128256
    kv_value_bytes: int = 2

    # Over HTTP.
    warm_up: Load = Load(8, 1024, 16)
    one_stream: Load = Load(1, 32, 256)
    prefill: Load = Load(32, 4096, 32)
    decode: Load = Load(128, 32, 2048)
    long_context: Load = Load(1, 32768, 256)
    bulk: Load = Load(512, 4096, 32)
    urgent: Load = Load(24, 128, 8)
    urgent_pause_s: float = 0.6  # on average. With a reply's own time, that makes about one request a second
    bulk_alone_s: float = 6  # both before and after the urgent requests
    compared_prompts: tuple[int, ...] = (7, 300, 1500, 5000)
    compared_tokens_out: int = 192
    company: Load = Load(60, 512, 288)  # at most: each request has lengths of its own

    # In process.
    attention_cases: tuple[tuple[int, int, int], ...] = PROMPT_CASES + DECODE_CASES
    matrix_side: int = 8192
    long_prompt: int = 4096
    batch: Load = Load(256, 512, 128)
    family_prefill: Load = Load(8, 4096, 1)
    family_batch: Load = Load(64, 32, 64)

    @property
    def hidden_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_heads(self) -> int:
        return self.heads // 4

    @property
    def layer_weights(self) -> int:
        """Queries and output; keys and values at a quarter of that; three MLP matrices 3.5 times as wide."""
        return int(self.layers * self.hidden_size**2 * (2 + 0.5 + 3 * 3.5))

    @property
    def step_weight_bytes(self) -> int:
        """What every step reads: the layers and the output matrix, but not the embeddings."""
        return 2 * (self.layer_weights + self.vocab_size * self.hidden_size)

    @property
    def token_kv_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * self.kv_value_bytes

    def model_config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": int(3.5 * self.hidden_size),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": MAX_POSITIONS,
        }

    def save_model(self, folder: str) -> None:
        """With --load-format dummy, a model is only its config."""
        Path(folder, "config.json").write_text(json.dumps(self.model_config()))


MINIATURE = Scale(
    is_rehearsal=True,
    rounds=1,
    dtype="float16",
    layers=1,
    heads=4,
    head_size=32,
    vocab_size=100,
    warm_up=Load(1, 2, 2),
    one_stream=Load(1, 3, 3),
    prefill=Load(2, 64, 2),
    decode=Load(4, 2, 16),
    long_context=Load(1, 2000, 32),
    bulk=Load(8, 64, 2),
    urgent=Load(3, 8, 2),
    urgent_pause_s=0.02,
    bulk_alone_s=0.05,
    compared_prompts=(7, 40),
    compared_tokens_out=600,
    company=Load(3, 16, 100),
    attention_cases=((1, 16, 16), (1, 8, 32), (2, 1, 32)),
    matrix_side=64,
    long_prompt=4,
    batch=Load(1, 2, 2),
    family_prefill=Load(1, 2, 1),
    family_batch=Load(1, 1, 1),
)
