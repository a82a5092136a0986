"""An engine's settings."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, get_args

from headway.engine.speculative_config import MAX_DRAFT_TOKENS, Speculation, normalized, read_speculation
from headway.errors import StartupError
from headway.scheduling.admission.rules import PriorityRules
from headway.scheduling.targets import SchedulingParams, Targets, is_duration_ms

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUEUED_REQUESTS, DEFAULT_QUEUED_TOKENS = 32_768, 2**24
PAGE_TOKENS = 16  # the kernels read the cache in pages of this many tokens
MAX_LORAS, MAX_LORA_RANK = 256, 512
LORA_NAME = re.compile(r"[^\s,\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,256}")  # a metric lists them with commas
LORA_NAME_RULE = "from 1 to 256 characters, without spaces or commas, and differ from the model's names"
DEFAULT_MAX_IMAGES = 999  # as in vLLM
HOST = re.compile(r"[\w-]+(\.[\w-]+)*\.?", re.ASCII)

SchedulingPolicy = Literal["priority", "fcfs"]
Device = Literal["auto", "cpu", "cuda"]
LoadFormat = Literal["auto", "safetensors", "pt", "gguf", "dummy"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
CheckpointFormat = Literal[
    "awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin", "modelopt", "modelopt_fp4", "mxfp4"
]
Quantization = Literal["int8", "int4", "fp8", CheckpointFormat]
"""The first three round the weights at load. The others are vLLM's names, and only have to agree with the files."""
RunnerKind = Literal["auto", "generate", "pooling"]
Convert = Literal["auto", "none", "embed", "classify"]
KVCacheDType = Literal["auto", "fp8"]
X86Kernels = Literal["avx512-bf16", "avx512-vnni", "avx512", "avx-vnni", "avx2"]
Kernels = Literal["auto", X86Kernels, "neon-i8mm", "neon-dot", "neon", "portable", "emulated", "reference"]
GpuPreview = Literal["sampler", "pieces", "key-splits", "copy-stream", "host-prefixes"]
"""The parts of the GPU path that have yet to run on a GPU. A name stays valid once its part has become the default."""


@dataclass(frozen=True)
class EngineConfig:
    """An engine's settings, named like the flags of `headway serve`. Bad values raise `StartupError`."""

    model: str = DEFAULT_MODEL
    _: KW_ONLY
    served_model_name: str | Sequence[str] | None = None
    revision: str | None = None
    download_dir: str | None = None
    scheduling_policy: SchedulingPolicy = "priority"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float | None = None
    swap_space: float | None = None
    block_size: int = 16
    enable_prefix_caching: bool = True
    speculative_ngram: int = 0
    device: Device = "auto"
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    load_format: LoadFormat = "auto"
    trust_remote_code: bool = False
    dtype: DType = "auto"
    quantization: Quantization | None = None
    kernels: Kernels = "auto"
    num_threads: int | None = None
    chat_template: str | None = None
    seed: int | None = None
    max_step_ms: float = 50
    max_starvation_s: float = 60
    starvation_share: float = 0.05
    buffer_response: bool = False
    ttft_slo_ms: float = 1000
    tpot_slo_ms: float = 50
    max_num_queued_reqs: int | None = None
    max_num_queued_tokens: int | None = None
    engine_timeout_s: float = 20
    otlp_traces_endpoint: str | None = None
    deterministic: bool = False
    gpu_preview: str = ""
    kv_cache_dtype: KVCacheDType = "auto"
    tokenizer: str | None = None
    enable_lora: bool = False
    lora_modules: Mapping[str, str] = field(default_factory=dict, hash=False)
    max_loras: int = 8
    max_lora_rank: int = 16
    speculative_config: Mapping[str, Any] | None = field(default=None, hash=False)
    priority_rule: Sequence[str] = field(default=(), repr=False)  # a header's pattern may be a secret
    runner: RunnerKind = "auto"
    convert: Convert = "auto"
    pooler_config: Mapping[str, Any] | None = field(default=None, hash=False)
    language_model_only: bool = False
    limit_mm_per_prompt: Mapping[str, Any] | None = field(default=None, hash=False)
    mm_processor_kwargs: Mapping[str, Any] | None = field(default=None, hash=False)
    allowed_media_domains: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("model", "revision", "download_dir", "chat_template", "tokenizer"):
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, value := os.fspath(value))
            self._require(name, value is None or _is_text(value), "valid text")
        self._require("model", bool(self.model), "a hub name, a folder or a GGUF file")
        if not isinstance(self.otlp_traces_endpoint, str | None):  # not quoted: it may hold a password
            raise StartupError("--otlp-traces-endpoint must be a URL, as text.")
        self._require("seed", self.seed is None or type(self.seed) is int, "an integer")
        for name, choices in (
            ("scheduling_policy", SchedulingPolicy),
            ("device", Device),
            ("load_format", LoadFormat),
            ("dtype", DType),
            ("kv_cache_dtype", KVCacheDType),
            ("kernels", Kernels),
            ("runner", RunnerKind),
            ("convert", Convert),
        ):
            self._require(name, getattr(self, name) in get_args(choices), f"one of {', '.join(get_args(choices))}")
        methods = get_args(Quantization)
        self._require("quantization", self.quantization in (None, *methods), f"one of {', '.join(methods)}")
        for name, lowest in (
            ("max_num_seqs", 1),
            ("max_num_batched_tokens", 1),
            ("max_model_len", 2),
            ("kv_cache_memory_bytes", 1),
            ("block_size", PAGE_TOKENS),
            ("speculative_ngram", 0),
            ("tensor_parallel_size", 1),
            ("num_threads", 1),
            ("max_num_queued_reqs", 0),
            ("max_num_queued_tokens", 1),
            ("max_loras", 1),
            ("max_lora_rank", 1),
        ):
            value = getattr(self, name)
            left_out = value is None and getattr(EngineConfig, name) is None
            self._require(name, left_out or (type(value) is int and value >= lowest), f"an integer from {lowest} up")
        self._require("block_size", self.block_size % PAGE_TOKENS == 0, f"a multiple of {PAGE_TOKENS}")
        self._require("num_threads", (self.num_threads or 1) <= 1024, "at most 1024")
        self._require("speculative_ngram", self.speculative_ngram <= MAX_DRAFT_TOKENS, f"at most {MAX_DRAFT_TOKENS}")
        for name in ("enable_prefix_caching", "enforce_eager", "trust_remote_code", "buffer_response", "deterministic"):
            self._require(name, isinstance(getattr(self, name), bool), "true or false")
        known = ("all", *get_args(GpuPreview))
        is_list = isinstance(self.gpu_preview, str) and self._previews.issubset(known)
        self._require("gpu_preview", is_list, f"one or more of {', '.join(known)}, with commas between them")
        self._require("kernels", self.device != "cuda" or self.kernels == "auto", "auto with --device cuda")
        share, swap = self.gpu_memory_utilization, self.swap_space
        is_share = isinstance(share, int | float) and 0 < share <= 1
        self._require("gpu_memory_utilization", share is None or is_share, "above 0 and at most 1")
        is_size = isinstance(swap, int | float) and 0 <= swap < 2**30
        self._require("swap_space", swap is None or is_size, "a number of GiB from 0 up")
        for name in ("max_step_ms", "ttft_slo_ms", "tpot_slo_ms", "engine_timeout_s"):
            self._require(name, is_duration_ms(getattr(self, name)), "above 0 and at most 1e12")
        patience, reserve = self.max_starvation_s, self.starvation_share
        self._require("max_starvation_s", isinstance(patience, int | float) and patience >= 0, "a number from 0 up")
        self._require("starvation_share", isinstance(reserve, int | float) and 0 < reserve < 1, "between 0 and 1")
        self._check_names()
        self._check_rules()
        self._check_loras()
        self._check_speculation()
        self._check_images()

    @property
    def max_images(self) -> int:
        """In one request. With 0, the model is served as text only."""
        limit = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        return 0 if self.language_model_only else int(_count_in(limit))

    @property
    def speculation(self) -> Speculation | None:
        if self.speculative_config is not None:
            return read_speculation(self.speculative_config)
        return Speculation("ngram", self.speculative_ngram) if self.speculative_ngram else None

    @property
    def model_name(self) -> str:
        """The name in replies and metrics."""
        return self.served_names[0]

    @property
    def served_names(self) -> Sequence[str]:
        """Those of --served-model-name, or else the model's own."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def model_names(self) -> list[str]:
        """All that requests may call the model. A rule's name is one, unless --lora-modules gives it to an adapter."""
        ruled = (name for name in self.priority_rules.model_names if name not in self.lora_modules)
        return list(dict.fromkeys((*self.served_names, *ruled)))

    @property
    def priority_rules(self) -> PriorityRules:
        return PriorityRules(self.priority_rule)

    @property
    def other_tokenizer(self) -> str | None:
        """--tokenizer, unless that only names the model again."""
        return self.tokenizer if self.tokenizer and self.tokenizer.rstrip("/") != self.model.rstrip("/") else None

    def for_draft_model(self) -> "EngineConfig | None":
        """The settings by which a draft model is found and read. Its files needn't be of the model's kind."""
        if not ((draft := self.speculation) and draft.method == "draft_model" and draft.model):
            return None
        load_format = self.load_format if self.load_format in ("dummy", "pt") else "auto"
        own = {"revision": draft.revision, "quantization": draft.quantization, "load_format": load_format}
        return replace(self, model=draft.model, speculative_config=None, lora_modules={}, runner="generate", **own)

    def allows_lora_name(self, name: object) -> bool:
        return isinstance(name, str) and bool(LORA_NAME.fullmatch(name)) and name not in self.model_names

    def previews(self, part: GpuPreview) -> bool:
        """Whether --gpu-preview switches that part on."""
        return not self._previews.isdisjoint(("all", part))

    def targets_for(self, params: SchedulingParams, *, streamed: bool) -> Targets:
        """The flags' targets apply only to streams that are buffered."""
        if streamed and self.buffer_response and params.buffer_response is not False:
            params = params.over(SchedulingParams(buffer_response=True, ttft_slo_ms=self.ttft_slo_ms))
        if streamed and params.buffer_response:
            params = params.over(SchedulingParams(tpot_slo_ms=self.tpot_slo_ms))
        return params.to_targets(streamed=streamed)

    @property
    def _previews(self) -> set[str]:
        return set(self.gpu_preview.replace(",", " ").split())

    def _check_names(self) -> None:
        given = self.served_model_name
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        names = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in listed]
        self._require("served_model_name", all(map(_is_text, names)), "valid text")
        distinct = tuple(dict.fromkeys(filter(None, names)))
        object.__setattr__(self, "served_model_name", distinct[0] if len(distinct) == 1 else distinct or None)

    def _check_rules(self) -> None:
        if not (isinstance(self.priority_rule, list | tuple) and all(map(_is_text, self.priority_rule))):
            raise StartupError("--priority-rule must be a list of texts, like ['model:background=10'].")
        object.__setattr__(self, "priority_rule", tuple(self.priority_rule))
        PriorityRules(self.priority_rule)
        if self.priority_rule and self.scheduling_policy == "fcfs":
            raise StartupError(
                "--priority-rule needs --scheduling-policy priority. For more names alone, use --served-model-name."
            )

    def _check_loras(self) -> None:
        self._require("enable_lora", isinstance(self.enable_lora, bool), "true or false")
        self._require("max_loras", self.max_loras <= MAX_LORAS, f"at most {MAX_LORAS}")
        self._require("max_lora_rank", self.max_lora_rank <= MAX_LORA_RANK, f"at most {MAX_LORA_RANK}")
        given = self.lora_modules
        is_mapping = isinstance(given, Mapping) and all(isinstance(each, str | os.PathLike) for each in given.values())
        self._require("lora_modules", is_mapping, "a mapping from names to paths")
        object.__setattr__(self, "lora_modules", {name: os.fspath(path) for name, path in given.items()})
        for name in given:
            if not self.allows_lora_name(name):
                raise StartupError(f"A name in --lora-modules must have {LORA_NAME_RULE}, unlike {name!r:.300}.")
        if given and not self.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")

    def _check_speculation(self) -> None:
        if self.speculative_config is None:
            return
        if self.speculative_ngram:
            raise StartupError("Give either --speculative-config or --speculative-ngram, not both.")
        object.__setattr__(self, "speculative_config", fields := normalized(self.speculative_config))
        speculation, methods = read_speculation(fields), get_args(Quantization)
        if (given := speculation.quantization) not in (None, *methods):
            wanted = ", ".join(methods)
            raise StartupError(f"In --speculative-config, quantization must be one of {wanted}, not {given!r:.200}.")
        if speculation.method == "mtp" and fields.pop("model", self.model) != self.model:
            raise StartupError("In --speculative-config, leave out model: the method mtp uses the model's own head.")
        if speculation.method != "ngram" and self.tensor_parallel_size > 1:
            raise StartupError(
                f"The method {speculation.method} of --speculative-config needs --tensor-parallel-size 1, since the "
                "other ranks take no part in drafting. The method ngram works with any size."
            )

    def _check_images(self) -> None:
        self._require("language_model_only", isinstance(self.language_model_only, bool), "true or false")
        for name in ("pooler_config", "limit_mm_per_prompt", "mm_processor_kwargs"):
            self._require(name, isinstance(getattr(self, name), Mapping | None), "a JSON object")
        for kind, limit in (self.limit_mm_per_prompt or {}).items():
            is_count = type(count := _count_in(limit)) is int and count >= 0
            self._require("limit_mm_per_prompt", is_count, """like '{"image": 4}'""")
            if count and kind != "image":
                raise StartupError(f"Headway takes only images, so --limit-mm-per-prompt must have 0 for {kind!r:.80}.")
        domains = self.allowed_media_domains
        self._require("allowed_media_domains", isinstance(domains, list | tuple), "a list of hosts")
        object.__setattr__(self, "allowed_media_domains", tuple(map(_as_host, domains)))

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise StartupError(f"--{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}.")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value == value.encode(errors="ignore").decode()


def _count_in(limit: Any) -> Any:
    """As in vLLM, a limit may be an object with a count. Its other keys are hints for profiling."""
    return limit.get("count", DEFAULT_MAX_IMAGES) if isinstance(limit, Mapping) else limit


def _as_host(given: object) -> str:
    """Hosts are compared as text, so this spells one as a parsed URL does."""
    with contextlib.suppress(ValueError):
        if isinstance(given, str) and ":" in given:
            return str(ipaddress.IPv6Address(given.strip("[]")))
        if isinstance(given, str) and HOST.fullmatch(given):
            return given.lower().removesuffix(".")
    # Not quoted: a URL may hold a password.
    raise StartupError(
        "--allowed-media-domains takes whole names of hosts in ASCII, like images.example.com, or IP addresses: "
        "without a scheme, a port, a path or a wildcard."
    )
