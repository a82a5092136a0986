"""transformers' name for each of llama.cpp's tensors, by architecture."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Names:
    """The names of modules, whose weight and bias keep theirs, and of the tensors that `whole` renames outright.

    A {} marks a stack of experts, and stands for one's number.
    """

    outer: dict[str, str]
    layers: str
    inner: dict[str, str]
    whole: dict[str, str] = field(default_factory=dict)  # of a layer

    def with_inner(self, **names: str) -> "Names":
        return replace(self, inner=self.inner | names)

    def with_whole(self, names: dict[str, str]) -> "Names":
        return replace(self, whole=self.whole | names)


def _mlp(pattern: str, module: str) -> dict[str, str]:
    return {pattern.replace("*", each): f"{module}.{each}_proj" for each in ("gate", "up", "down")}


LLAMA = Names(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **_mlp("ffn_*", "mlp"),
    },
)
GEMMA = LLAMA.with_inner(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
GEMMA4 = replace(
    GEMMA,
    outer=GEMMA.outer
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    whole={
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
).with_inner(
    inp_gate="per_layer_input_gate",
    proj="per_layer_projection",
    post_norm="post_per_layer_input_norm",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
    ffn_gate_inp="router.proj",
    **_mlp("ffn_*_exps", "experts.{}"),
)
MIXTURE = LLAMA.with_inner(
    post_attention_norm="post_attention_layernorm", ffn_gate_inp="mlp.gate", **_mlp("ffn_*_exps", "mlp.experts.{}")
)
HYBRID = MIXTURE.with_inner(
    delta_qkv="linear_attn.in_proj_qkv",  # our name for attn_qkv, which means something else in a full layer
    attn_gate="linear_attn.in_proj_z",
    ssm_beta="linear_attn.in_proj_b",
    ssm_alpha="linear_attn.in_proj_a",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    **_mlp("ffn_*_shexp", "mlp.shared_expert"),
).with_whole({"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"})
GLM = MIXTURE.with_inner(**_mlp("ffn_*_shexp", "mlp.shared_experts")).with_whole(
    {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
)
NAMES = {  # of the architectures that differ from `LLAMA`
    "llama": LLAMA.with_inner(  # for Mixtral
        ffn_gate_inp="block_sparse_moe.gate",
        ffn_gate_exps="block_sparse_moe.experts.{}.w1",
        ffn_up_exps="block_sparse_moe.experts.{}.w3",
        ffn_down_exps="block_sparse_moe.experts.{}.w2",
    ),
    "qwen3moe": MIXTURE,
    "qwen3next": HYBRID,
    "qwen35": HYBRID,
    "qwen35moe": HYBRID,
    "gpt-oss": MIXTURE.with_inner(ffn_gate_inp="mlp.router").with_whole({"attn_sinks.weight": "self_attn.sinks"}),
    "glm4moe": GLM,
    "deepseek2": GLM.with_inner(
        attn_q_a="self_attn.q_a_proj",
        attn_q_a_norm="self_attn.q_a_layernorm",
        attn_q_b="self_attn.q_b_proj",
        attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
        attn_kv_a_norm="self_attn.kv_a_layernorm",
        attn_kv_b="self_attn.kv_b_proj",
    ),
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma4": GEMMA4,
    "phi3": LLAMA.with_inner(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "gpt2": Names(
        {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"},
        "h",
        {
            "attn_norm": "ln_1",
            "attn_qkv": "attn.c_attn",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_up": "mlp.c_fc",
            "ffn_down": "mlp.c_proj",
        },
    ),
}
