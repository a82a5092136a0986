"""The groups of flags that `serve` and `run-batch` share, and the decorator that gives them to a command."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from headway.api.settings import ApiSettings
from headway.cli.logs import LogFormat
from headway.cli.values import (
    SPECULATION_SHORTCUTS,
    parse_count,
    parse_json_object,
    parse_lora_modules,
    parse_mm_limits,
    parse_speculative_config,
    parse_task,
)
from headway.engine.config import (
    DEFAULT_MAX_IMAGES,
    DEFAULT_MODEL,
    Convert,
    Device,
    DType,
    EngineConfig,
    Kernels,
    KVCacheDType,
    LoadFormat,
    Quantization,
    RunnerKind,
    SchedulingPolicy,
)
from headway.errors import StartupError

COUNTS = ("max_model_len", "max_num_batched_tokens", "max_num_queued_tokens", "kv_cache_memory_bytes")
# vLLM's words for some of our values.
SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"hf": "auto"},
    "max_model_len": {"auto": None, "-1": None, "none": None},
    "quantization": {"none": None},
}


@dataclass(frozen=True)
class SharedFlags:
    """The flags for the config file and the log. `ConfiguredCommand` acts on them before a command runs."""

    config_file: Annotated[
        Path | None,
        Option(
            "--config",
            help="A YAML file of these flags. A variable such as HEADWAY_MAX_NUM_SEQS beats it, and a flag beats both.",
        ),
    ] = None
    log_format: Annotated[LogFormat, Option(help="json writes one object a line.")] = "text"


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[str | None, Argument(help="A hub name, a folder or a GGUF file.", show_default=DEFAULT_MODEL)] = (
        None
    )
    model_flag: Annotated[str | None, Option("--model", help="The same as MODEL.")] = None

    def named(self) -> str | None:
        if self.model and self.model_flag and self.model != self.model_flag:
            raise StartupError(f"Two models were named: {self.model!r} and --model {self.model_flag!r}.")
        return self.model_flag if self.model is None else self.model


@dataclass(frozen=True)
class EngineFlags:
    """The engine's flags. Each fills the `EngineConfig` field of the same name, but for --task and --spec-*."""

    served_model_name: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Its names in the API. Replies and metrics have the first.", show_default="MODEL"),
    ] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    tokenizer: Annotated[
        str | None, Option(help="Another model's tokenizer: a hub name or a folder.", show_default="MODEL's")
    ] = None
    download_dir: Annotated[
        str | None, Option(metavar="FOLDER", help="Where models from the hub are kept.", show_default="the hub's cache")
    ] = None
    scheduling_policy: Annotated[
        SchedulingPolicy, Option(help="priority: lower values go first, and preempt. fcfs: arrival order alone.")
    ] = EngineConfig.scheduling_policy
    priority_rule: Annotated[
        list[str] | None,
        Option(
            metavar="MATCH=PRIORITY",
            help="The priority of requests that send none, by model:NAME or header:NAME:PATTERN. May be repeated.",
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None, Option(help="How many requests run at once.", show_default="32; on a GPU 256")
    ] = None
    max_num_batched_tokens: Annotated[
        str | None,
        Option(metavar="COUNT", help="The most tokens in a step.", show_default="64 to 512; on a GPU 2048"),
    ] = None
    max_model_len: Annotated[
        str | None,
        Option(
            metavar="COUNT", help="Most tokens in a request, prompt and output: 4096 or 4K.", show_default="the model's"
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        str | None,
        Option(metavar="COUNT", help="The KV cache's size: 500000000, 500m or 2G.", show_default="fitted to memory"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal[KVCacheDType, "fp8_e4m3"],
        Option(case_sensitive=False, help="fp8 fits nearly twice the tokens. On a GPU, or with --kernels reference."),
    ] = EngineConfig.kv_cache_dtype
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The most of a GPU's memory to use, as a share.", show_default="0.9")
    ] = None
    swap_space: Annotated[
        float | None, Option(help="GiB of host memory for preempted or evicted KV.", show_default="0; on a GPU 4")
    ] = None
    device: Annotated[Device, Option(help="auto takes CUDA where it is usable.")] = EngineConfig.device
    enforce_eager: Annotated[bool, Option(help="Don't use CUDA graphs.")] = False
    deterministic: Annotated[
        bool, Option(help="On a GPU, make every answer independent of the load, as it always is on the CPU.")
    ] = False
    gpu_preview: Annotated[
        str, Option(metavar="NAMES", help="Faster GPU code that has yet to run on a GPU: all, or names with commas.")
    ] = ""
    load_format: Annotated[
        Literal[LoadFormat, "hf"], Option(help="pt reads pickled weights. dummy makes up random ones, for benchmarks.")
    ] = EngineConfig.load_format
    trust_remote_code: Annotated[bool, Option(help="Run the model's own tokenizer or config class.")] = False
    block_size: Annotated[int, Option(help="Tokens in a KV block; a multiple of 16.")] = EngineConfig.block_size
    enable_prefix_caching: Annotated[bool, Option(help="Reuse the KV of prompts that begin alike.")] = (
        EngineConfig.enable_prefix_caching
    )
    speculative_ngram: Annotated[
        int, Option(help="Guess up to this many tokens a step from a request's own text. 0: never.")
    ] = EngineConfig.speculative_ngram
    speculative_config: Annotated[
        str | None, Option(metavar="JSON", help="""How to guess tokens, such as '{"model": "a/smaller-one"}'.""")
    ] = None
    spec_method: Annotated[str | None, Option(metavar="NAME", help="Its method: ngram, draft_model or mtp.")] = None
    spec_model: Annotated[str | None, Option(metavar="MODEL", help="Its model, which drafts.")] = None
    spec_tokens: Annotated[int | None, Option(help="Its num_speculative_tokens: the most guesses in a step.")] = None
    dtype: Annotated[
        Literal[DType, "half", "float"], Option(help="The weights' type. auto keeps the checkpoint's.")
    ] = EngineConfig.dtype
    quantization: Annotated[
        Literal[Quantization, "none", "None"] | None,
        Option(
            "--quantization",
            "-q",
            metavar="NAME",
            help="Round the weights at load, to int8, int4 or fp8. Quantised checkpoints need no flag.",
        ),
    ] = None
    kernels: Annotated[Kernels, Option(help="The CPU kernels. auto takes the fastest default.")] = EngineConfig.kernels
    num_threads: Annotated[
        int | None, Option(help="Compute threads, for all ranks together.", show_default="one a usable core")
    ] = None
    chat_template: Annotated[str | None, Option(help="A Jinja template, or a file that holds one.")] = None
    seed: Annotated[int | None, Option(help="Seeds the requests that bring no seed.")] = None
    max_starvation_s: Annotated[
        float, Option(help="After being overtaken for this long, a request gets a reserved share. 0: never.")
    ] = EngineConfig.max_starvation_s
    starvation_share: Annotated[float, Option(help="That share of tokens.")] = EngineConfig.starvation_share
    max_num_queued_reqs: Annotated[
        int | None, Option(help="How many requests may wait.", show_default="32768, or what ulimit -Hn allows")
    ] = None
    max_num_queued_tokens: Annotated[
        str | None, Option(metavar="COUNT", help="How many prompt tokens may wait.", show_default="16777216")
    ] = None
    engine_timeout_s: Annotated[
        float, Option(help="An engine that shows no sign of life for this long is restarted.")
    ] = EngineConfig.engine_timeout_s
    otlp_traces_endpoint: Annotated[
        str | None, Option(metavar="URL", help="Send OpenTelemetry spans there, such as grpc://localhost:4317.")
    ] = None
    tensor_parallel_size: Annotated[
        int, Option("--tensor-parallel-size", "-tp", help="Split the model over this many GPUs, or CPU processes.")
    ] = EngineConfig.tensor_parallel_size
    enable_lora: Annotated[bool, Option(help="Let requests use LoRA adapters.")] = False
    lora_modules: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Adapters to load at start, from folders or the hub.")
    ] = None
    max_loras: Annotated[int, Option(help="How many adapters a step may use.")] = EngineConfig.max_loras
    max_lora_rank: Annotated[int, Option(help="The highest rank of an adapter.")] = EngineConfig.max_lora_rank
    runner: Annotated[
        RunnerKind, Option(case_sensitive=False, help="generate writes text, and pooling embeds or scores it.")
    ] = EngineConfig.runner
    convert: Annotated[
        Convert, Option(case_sensitive=False, help="What a pooling model gives. auto goes by its files.")
    ] = EngineConfig.convert
    task: Annotated[
        Literal["auto", "generate", "embed", "embedding", "classify", "score"],
        Option(case_sensitive=False, help="The older way to set --runner and --convert."),
    ] = "auto"
    pooler_config: Annotated[
        str | None, Option(metavar="JSON", help="""How to pool, such as '{"pooling_type": "MEAN"}'.""")
    ] = None
    language_model_only: Annotated[bool, Option(help="Take no images, and don't load the weights for them.")] = False
    limit_mm_per_prompt: Annotated[
        str | None,
        Option(
            metavar="JSON",
            help="""The most images in a request, such as '{"image": 4}'.""",
            show_default=str(DEFAULT_MAX_IMAGES),
        ),
    ] = None
    mm_processor_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="""How images are resized, such as '{"max_pixels": 1048576}'.""")
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, Option(metavar="HOST", help="The hosts that images may be fetched from.", show_default="none")
    ] = None

    def to_config(self, model: str | None, **others: Any) -> EngineConfig:
        values = asdict(self)
        values |= {name: words.get(str(values[name]).lower(), values[name]) for name, words in SYNONYMS.items()}
        values |= {name: parse_count(name, values[name]) for name in COUNTS if values[name] is not None}
        values["lora_modules"] = parse_lora_modules(self.lora_modules or [])
        values["priority_rule"] = self.priority_rule or ()
        values["allowed_media_domains"] = self.allowed_media_domains or ()
        values |= parse_task(values.pop("task"), values)
        values["limit_mm_per_prompt"] = parse_mm_limits(self.limit_mm_per_prompt) if self.limit_mm_per_prompt else None
        for name in ("pooler_config", "mm_processor_kwargs"):
            values[name] = parse_json_object(f"--{name.replace('_', '-')}", values[name]) if values[name] else None
        shortcuts = {name: values.pop(name) for name in SPECULATION_SHORTCUTS}
        values["speculative_config"] = parse_speculative_config(self.speculative_config, shortcuts)
        return EngineConfig(DEFAULT_MODEL if model is None else model, **values, **others)


@dataclass(frozen=True)
class ParserFlags:
    """How requests are answered, with or without a server. Each fills the `ApiSettings` field of the same name."""

    enable_auto_tool_choice: Annotated[bool, Option(help="Let the model decide whether to call a tool.")] = (
        ApiSettings.enable_auto_tool_choice
    )
    tool_call_parser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="How the model writes tool calls, by the name of vLLM's parser, such as hermes or qwen3_coder.",
            show_default="from the chat template",
        ),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        Option(metavar="NAME", help="How the model marks its reasoning.", show_default="from the chat template"),
    ] = None
    generation_config: Annotated[
        str,
        Option(
            metavar="SOURCE",
            help="The sampling defaults. auto: the model's. vllm: none. Or a folder with a generation_config.json.",
        ),
    ] = ApiSettings.generation_config
    override_generation_config: Annotated[
        str | None, Option(metavar="JSON", help="""Defaults that beat those, such as '{"temperature": 0.5}'.""")
    ] = None
    enable_log_requests: Annotated[
        bool | None,
        Option(
            "--enable-log-requests/--no-enable-log-requests",
            " /--disable-log-requests",
            help="Log a line for each request. Faults are always logged.",
            show_default="on in a server",
        ),
    ] = None

    def to_settings(self, **others: Any) -> ApiSettings:
        from headway.engine.processing.sampling_defaults import read_operator_defaults  # late, for a quick --help

        overrides = parse_json_object("--override-generation-config", self.override_generation_config or "{}")
        read_operator_defaults(self.generation_config, overrides)  # so that a fault shows before the model is loaded
        values: dict[str, Any] = asdict(self) | {"override_generation_config": overrides}
        return ApiSettings(**values, **others)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets commands share flags. typer reads a command's flags from its signature, and has no way to include others.

    Each parameter whose type is a dataclass shows as that class's fields, and arrives as an instance of it.
    """
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flags += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
