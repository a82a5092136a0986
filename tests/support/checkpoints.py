"""Tiny random checkpoints, and what transformers computes on a checkpoint."""

import json
import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 420  # more than the tokenizers have, and no multiple of a panel
BOS, EOS = 0, 1
TEXT = ["the quick brown fox jumps over the lazy dog", "a naïve café in the north", "hello there, world"]
TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
VISION_SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 90}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
# The families that run as transformers' code, each with whatever sets it apart, strong enough to be missed.
TRANSFORMERS_FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA | {"rope_parameters": GEMMA_ROPES},
    "gemma3": GEMMA,
    "phi3": {"sliding_window": 9, "pad_token_id": None},
    "mixtral": {"sliding_window": 9, "num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(TEXT, trainer)
    return _wrap(tokenizer)


def sentencepiece_tokenizer():
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁t", "▁th"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "t"), ("▁t", "h")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrap(tokenizer)


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tiny_config(model_type, **settings):
    if model_type == "gemma3":
        return AutoConfig.for_model(model_type, text_config=SHAPE | settings, vision_config=VISION_SHAPE)
    return AutoConfig.for_model(model_type, **SHAPE | settings)


def save_tiny_model(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", config=None, **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config or tiny_config(model_type, **settings))
    for name, weight in model.named_parameters():
        # Far from the usual start of ones and zeros, where a norm or a bias could be skipped unnoticed.
        torch.nn.init.normal_(weight, mean=1 if "norm" in name or re.search(r"ln_.\.weight", name) else 0, std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_family(folder, family, **settings):
    return save_tiny_model(folder, family, **TRANSFORMERS_FAMILIES[family] | settings)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_matches_transformers(model, prompt, output, tolerance):
    """A greedy output must be transformers' choice at each position, or tie with it, and have its logprobs."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
    for expected, actual in zip(logits.log_softmax(-1), output.logprobs, strict=True):
        assert expected.max() - expected[actual.token_id] <= tolerance
        for token in (actual, *actual.top):
            assert abs(expected[token.token_id] - token.logprob) <= tolerance


def load_in_float32(model):
    """With eager attention, because the default skips softcaps."""
    settings = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **settings)
