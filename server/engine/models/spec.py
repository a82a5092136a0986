"""A model's shape, read from its config.json by the rules of its family."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers

from headway.engine.models.caches import CacheSpec, KVSpec, ReadCaches, full_attention
from headway.engine.models.rope_settings import SETTINGS_BY_TYPE, complete_ropes, ignored_settings, ropes_of
from headway.engine.pooling import PoolingSpec
from headway.engine.weights.sentence_modules import DenseModule
from headway.errors import StartupError


class PredictorNames(NamedTuple):
    """Where a checkpoint has the parts of its `Predictor`. `{}` stands for the model's number of layers."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    block: str
    norm: str

    def after(self, layers: int) -> "PredictorNames":
        return PredictorNames(*(name.format(layers) for name in self))


@dataclass(frozen=True, kw_only=True)
class Family:
    """What must be known of a family before its weights load: how to read its config, and what to refuse."""

    native: bool = True  # it is built from our layers; else transformers' code runs it
    is_encoder: bool = False  # its tokens attend both ways, so it can only pool
    first_position: Callable[[Any], int] = lambda config: 0  # an input's first row in the table of positions
    read_caches: ReadCaches = full_attention
    # "dynamic" changes with a sequence's length, which would invalidate the keys already cached.
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    own_rope_settings: tuple[str, ...] = ()  # that its code heeds, beyond those of the rope's type
    has_experts: bool = False
    overflows_float16: bool = False  # its activations do
    norm_offset: float = 0  # it is added to the weights of its norms
    must_be_off: tuple[str, ...] = ()  # in config.json
    only_values: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # of settings that config.json has
    per_layer_settings: tuple[str, ...] = ()  # those that may be in its per_layer_config
    adopted_code: str | None = None  # a class that official checkpoints still bring, though transformers has it now
    predictor: PredictorNames | None = None  # its head for multi-token prediction


@dataclass(frozen=True)
class ModelSpec:
    """The sizes and settings of one model, as the engine and the layers need them."""

    model_type: str  # its key in the registry; of a multimodal model, its text model's
    family: Family
    config: Any  # transformers' reading of it; of a multimodal model, the part for text
    whole_config: Any  # with the parts for images, if it has any
    vocab_size: int
    hidden_size: int
    caches: tuple[CacheSpec, ...]  # one for each layer of a decoder; an encoder has none
    max_positions: int
    why_no_more_positions: str | None  # if the model itself would take more
    tied_embeddings: bool
    eos_token_id: int | list[int] | None
    dtype: torch.dtype
    ignored_rope_settings: tuple[str, ...]
    pooling: PoolingSpec | None = None  # if it embeds or scores
    dense_modules: tuple[DenseModule, ...] = ()  # that an embedding goes through after pooling

    @property
    def layers(self) -> int:
        return int(self.config.num_hidden_layers) if self.family.is_encoder else len(self.caches)

    @property
    def last_attention_layer(self) -> int:
        """A `Predictor` has a block like this layer's."""
        return max(index for index, cache in enumerate(self.caches) if isinstance(cache, KVSpec))

    @property
    def sparsity(self) -> float:
        """An expert sees one in so many tokens. It is 1 for a dense model."""
        experts = _count_experts(self.config) if self.family.has_experts else 0
        return experts / int(getattr(self.config, _top_k_name(self.config))) if experts else 1

    @property
    def matrix_weights(self) -> int:
        """The number of weights, leaving out the few of norms and biases."""
        head = 0 if self.tied_embeddings or self.pooling else self.vocab_size * self.hidden_size
        return head + sum(weight.numel() for weight in self.skeleton().parameters() if weight.ndim > 1)

    def skeleton(self, attention: str = "eager") -> Any:
        """transformers' model without its output head, and with no memory behind its tensors."""
        config = copy.deepcopy(self.config)  # transformers writes the attention's name into it
        # Not AutoModel, which goes by the config's class, and that may be the model's own.
        built_in: Any = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[config.model_type]]
        with torch.device("meta"):
            return built_in._from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def make_spec(family: Family, whole: Any, raw: dict[str, Any]) -> ModelSpec:
    """`raw` is config.json as it is written, and `whole` is transformers' reading of it."""
    config = whole.get_text_config()
    written = raw if config is whole else raw.get("text_config") or {}
    complete_ropes(config, written)
    _refuse_other_variants(family, config)
    max_positions, why_no_more_positions = _max_positions(config)
    return ModelSpec(
        model_type=config.model_type,
        family=family,
        config=config,
        whole_config=whole,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        caches=() if family.is_encoder else tuple(family.read_caches(config)),
        max_positions=max_positions - family.first_position(config),
        why_no_more_positions=why_no_more_positions,
        tied_embeddings=bool(whole.tie_word_embeddings or written.get("tie_word_embeddings")),
        eos_token_id=getattr(whole, "eos_token_id", None) or config.eos_token_id,
        dtype=whole.dtype or config.dtype or torch.bfloat16,
        ignored_rope_settings=ignored_settings(config, written, family.own_rope_settings),
    )


def require_setting(name: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        raise StartupError(f"Models with {name} = {value!r} aren't supported.")


def _refuse_other_variants(family: Family, config: Any) -> None:
    only_values = {"hidden_act": ("silu", "swish")} if family.native else {}
    off = dict.fromkeys(family.must_be_off, (False,))
    for name, values in {**only_values, **off, **family.only_values, "is_causal": (not family.is_encoder,)}.items():
        require_setting(name, getattr(config, name, None), (*values, None))
    if family.is_encoder and config.hidden_size % config.num_attention_heads:
        raise StartupError(f"num_attention_heads must divide hidden_size, which is {config.hidden_size}.")
    if family.has_experts:
        _refuse_impossible_routing(config)
    for rope in ropes_of(config).values():
        require_setting("rope_type", rope.get("rope_type"), family.rope_types)
        if rope["rope_type"] == "yarn":
            require_setting("extrapolation_factor", rope.get("extrapolation_factor"), (None, 1))  # vLLM's
        heeded = SETTINGS_BY_TYPE[rope["rope_type"]].union(family.own_rope_settings)
        if family.native and "partial_rotary_factor" not in heeded:
            require_setting("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
        if family.native and not 0 < rope.get("partial_rotary_factor", 1) <= 1:
            raise StartupError("partial_rotary_factor must be above 0, and at most 1.")


def _count_experts(config: Any) -> int:
    return getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0


def _top_k_name(config: Any) -> str:
    return "top_k_experts" if hasattr(config, "top_k_experts") else "num_experts_per_tok"


def _refuse_impossible_routing(config: Any) -> None:
    if not (experts := _count_experts(config)):
        return  # all its layers are dense
    groups, top_groups = getattr(config, "n_group", None) or 1, getattr(config, "topk_group", None) or 1
    if experts % groups or top_groups > groups or 1 < groups == experts:
        raise StartupError(f"n_group must divide the {experts} experts into topk_group or more groups of two or more.")
    name = _top_k_name(config)
    if not 0 < (getattr(config, name) or 0) <= (eligible := experts // groups * top_groups):
        raise StartupError(f"{name} must be from 1 to the number of experts that a token can choose from, {eligible}.")


def _max_positions(config: Any) -> tuple[int, str | None]:
    rope, stated = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope.get("rope_type") == "yarn":  # often switched on without raising max_position_embeddings to match
        return int(max(stated, rope["original_max_position_embeddings"] * (rope["factor"] or 1))), None
    if rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < stated:
        reason = "Beyond that, longrope changes the angles of all positions, which would invalidate the cached keys."
        return rope["original_max_position_embeddings"], reason
    return stated, None
