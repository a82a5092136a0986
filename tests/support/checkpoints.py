"""Tiny random checkpoints, and what transformers computes on a checkpoint."""

import copy
import json
import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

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
}

YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 32.0, "original_max_position_embeddings": 16}
MISTRAL_ROPE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
LATENT = DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 6,
    "head_dim": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 20,
    "v_head_dim": 12,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
}
SPARSE_HYBRID = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}
GEMMA4 = {
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 48,
    "final_logit_softcapping": 5.0,
}
GEMMA4_KEYS_AS_VALUES = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Likewise, the families of our own layers that are more than a Llama. The GPU's and the schedule's tests run them all.
NATIVE_FAMILIES = {
    "mixtral": {"sliding_window": 9, "num_local_experts": 4},
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "glm4_moe": DEEPSEEK_EXPERTS | {"attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    "granitemoe": {
        "num_local_experts": 4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
        "rms_norm_eps": 0.05,
    },
    "ministral3": {"rope_parameters": MISTRAL_ROPE, "pad_token_id": None},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": SPARSE_HYBRID,
    "qwen3_next": SPARSE_HYBRID | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "gpt_oss": {
        "sliding_window": 9,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gemma4_unified_text": GEMMA4_KEYS_AS_VALUES,
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": LATENT | {"n_group": 1, "topk_group": 1},
    "mistral4": LATENT
    | {"head_dim": 32, "qk_nope_head_dim": 24, "rope_parameters": MISTRAL_ROPE, "pad_token_id": None},
}
FAMILIES = TRANSFORMERS_FAMILIES | NATIVE_FAMILIES
# Each multimodal type's text model, and the settings of its other parts.
QWEN_VISION = {
    "vision_config": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": VISION_SHAPE}),
    "mistral3": ("ministral3", {"vision_config": VISION_SHAPE | {"head_dim": 4}}),
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": VISION_SHAPE | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4},
            "audio_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}},
    ),
    "kimi_k25": ("deepseek_v3", {"vision_config": VISION_SHAPE, "projection_hidden_size": 8}),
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


def tiny_config(model_type, text_type=None, **settings):
    settings = copy.deepcopy(SHAPE | settings)  # transformers writes into the ropes
    if model_type not in MULTIMODAL:
        return AutoConfig.for_model(model_type, **settings)
    usual_type, others = copy.deepcopy(MULTIMODAL[model_type])
    return AutoConfig.for_model(model_type, text_config=settings | {"model_type": text_type or usual_type}, **others)


def auto_class(config):
    return AutoModelForCausalLM if config.model_type not in (*MULTIMODAL, "mistral4") else AutoModelForImageTextToText


def random_model(config, model_class=None):
    """Its weights are far from the usual start of ones and zeros, where a norm or a bias could be skipped unnoticed."""
    torch.manual_seed(0)
    model = (model_class or auto_class(config)).from_config(config)
    buffers = [(name, each) for name, each in model.named_buffers() if re.search("correction_bias|layer_scalar", name)]
    adds_one = "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())
    for name, weight in [*model.named_parameters(), *buffers]:
        is_factor = re.search(r"linear_attn\.norm" if adds_one else r"norm|ln_.\.weight|scale$|scalar$", name)
        std = 1 if re.search("sinks|A_log|dt_bias", name) else 0.15
        torch.nn.init.normal_(weight, mean=1 if is_factor else -2 if "A_log" in name else 0, std=std)
    return model


def save_tiny_model(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", config=None, **settings):
    model = random_model(config or tiny_config(model_type, **settings))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


def save_tiny_family(folder, family, **settings):
    """`family` is from `FAMILIES` or `MULTIMODAL`."""
    own = FAMILIES[family if family in FAMILIES else MULTIMODAL[family][0]]
    return save_tiny_model(folder, family, **own | settings)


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
    config = AutoConfig.from_pretrained(model)
    loaded = auto_class(config).from_pretrained(model, dtype=torch.float32, **settings)
    for layer in loaded.model.layers if config.model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = config.swiglu_limit  # transformers 5.17 always takes 7
    return loaded
