"""Restates a GGUF's metadata as the config.json and generation_config.json of the same model."""

from headway.engine.weights.gguf.architectures import ARCHITECTURES, Config
from headway.engine.weights.gguf.model import GgufModel
from headway.engine.weights.gguf.vocabulary import Vocabulary
from headway.errors import StartupError

SAMPLING_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(model: GgufModel) -> Config:
    if model.architecture not in ARCHITECTURES:
        raise StartupError(
            f"GGUF models of the architecture {model.architecture!r} aren't supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    for key, neutral in (("attention.causal", True), ("pooling_type", 0)):
        if model.settings.get(key, neutral) != neutral:
            raise model.settings.refusal(key, "Only models that generate text are.")
    if (key := "prism.hadamard.version") in model.metadata.entries:
        raise model.metadata.refusal(key, "Its weights are rotated.")
    vocabulary, rows = Vocabulary(model), model.tensor("token_embd.weight").shape[0]
    if len(vocabulary.tokens) > rows:
        raise StartupError(f"{model.path} has {len(vocabulary.tokens)} tokens, but token_embd.weight has {rows} rows.")
    return ARCHITECTURES[model.architecture](model) | {
        "vocab_size": rows,
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_ids or None,
        "pad_token_id": None,
    }


def read_generation_config(model: GgufModel) -> Config:
    stored = model.under("general.sampling.").entries
    return {name: stored[key] for key, name in SAMPLING_NAMES.items() if key in stored}
