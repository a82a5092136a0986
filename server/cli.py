"""The `headway` command."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from headway.bench.command import bench
from headway.engine.config import (
    DEFAULT_MODEL,
    Device,
    DType,
    EngineConfig,
    Kernels,
    LoadFormat,
    Quantization,
    SchedulingPolicy,
)
from headway.errors import HeadwayError, StartupError

# Plain help, because rich's table cuts long flags short.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def main() -> None:
    """An OpenAI-compatible LLM server in which urgent requests preempt bulk work."""


@app.command()
def serve(
    model: Annotated[str | None, Argument(help="A hub name or a folder.", show_default=DEFAULT_MODEL)] = None,
    model_flag: Annotated[str | None, Option("--model", help="The same as MODEL.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="The name in the API.", show_default="MODEL")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    scheduling_policy: Annotated[
        SchedulingPolicy, Option(help="priority: lower values go first, and preempt. fcfs: arrival order alone.")
    ] = EngineConfig.scheduling_policy,
    max_num_seqs: Annotated[
        int | None, Option(help="How many requests run at once.", show_default="32; on a GPU 256")
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(help="Tokens in a step. Urgent requests wait one out.", show_default="64; on a GPU 2048")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(help="Most tokens in a request, prompt and output.", show_default="the model's")
    ] = None,
    kv_cache_memory_bytes: Annotated[
        str | None, Option(help="The KV cache's size: 500000000, 500m or 2G.", show_default="fitted to memory")
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The most of a GPU's memory to use, as a share.", show_default="0.9")
    ] = None,
    swap_space: Annotated[
        float | None, Option(help="GiB of host memory for preempted KV.", show_default="0; on a GPU 4")
    ] = None,
    device: Annotated[Device, Option(help="auto takes CUDA where it is usable.")] = EngineConfig.device,
    enforce_eager: Annotated[bool, Option("--enforce-eager", help="Don't use CUDA graphs.")] = False,
    load_format: Annotated[
        LoadFormat, Option(help="dummy makes up random weights, for benchmarks.")
    ] = EngineConfig.load_format,
    block_size: Annotated[int, Option(help="Tokens in a KV block; a multiple of 16.")] = EngineConfig.block_size,
    enable_prefix_caching: Annotated[
        bool, Option(help="Reuse the KV of prompts that begin alike.")
    ] = EngineConfig.enable_prefix_caching,
    speculative_ngram: Annotated[
        int, Option(help="Guess up to this many tokens a step from a request's own text. 0: never.")
    ] = EngineConfig.speculative_ngram,
    dtype: Annotated[DType, Option(help="The weights' type. auto keeps the checkpoint's.")] = EngineConfig.dtype,
    quantization: Annotated[
        Quantization | None, Option(help="Round the weights at load, for speed and memory. CPU only.")
    ] = None,
    kernels: Annotated[Kernels, Option(help="The CPU kernels. auto takes the fastest.")] = EngineConfig.kernels,
    num_threads: Annotated[int | None, Option(help="Compute threads.", show_default="one a usable core")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja template, or a file that holds one.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the requests that bring no seed.")] = None,
    max_step_ms: Annotated[
        float, Option(help="Prompts may lengthen a step that serves a live stream up to this.")
    ] = EngineConfig.max_step_ms,
    max_starvation_s: Annotated[
        float, Option(help="After this long without progress, a priority gets a reserved share. 0: never.")
    ] = EngineConfig.max_starvation_s,
    starvation_share: Annotated[float, Option(help="That share of tokens.")] = EngineConfig.starvation_share,
    buffer_response: Annotated[bool, Option("--buffer-response", help="Pace every stream at its targets.")] = False,
    ttft_slo_ms: Annotated[
        float, Option(help="The default first-token target with --buffer-response.")
    ] = EngineConfig.ttft_slo_ms,
    tpot_slo_ms: Annotated[
        float, Option(help="The default target for a buffered stream's gaps.")
    ] = EngineConfig.tpot_slo_ms,
    max_num_queued_reqs: Annotated[
        int | None, Option(help="How many requests may wait.", show_default="32768, or what ulimit -Hn allows")
    ] = None,
    max_num_queued_tokens: Annotated[
        int | None, Option(help="How many prompt tokens may wait.", show_default="16777216")
    ] = None,
    stream_hold_s: Annotated[float, Option(help="How long a waiting stream's headers are held back.")] = 30,
    api_key: Annotated[
        list[str] | None, Option(envvar="HEADWAY_API_KEY", help="A key that clients must send. May be repeated.")
    ] = None,
    api_keys_file: Annotated[
        Path | None, Option(help="A TOML file of keys with priorities, weights and limits. SIGHUP rereads it.")
    ] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    from headway.api.keys import Keys  # imported late, so that --help is quick
    from headway.api.server import run_server

    _log_to_stderr()
    try:
        if model and model_flag and model != model_flag:
            raise StartupError(f"Two models were named: {model!r} and --model {model_flag!r}.")
        config = EngineConfig(
            model=next((name for name in (model, model_flag) if name is not None), DEFAULT_MODEL),
            served_model_name=served_model_name,
            revision=revision,
            scheduling_policy=scheduling_policy,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_model_len=max_model_len,
            kv_cache_memory_bytes=None if kv_cache_memory_bytes is None else _parse_bytes(kv_cache_memory_bytes),
            gpu_memory_utilization=gpu_memory_utilization,
            swap_space=swap_space,
            device=device,
            enforce_eager=enforce_eager,
            load_format=load_format,
            block_size=block_size,
            enable_prefix_caching=enable_prefix_caching,
            speculative_ngram=speculative_ngram,
            dtype=dtype,
            quantization=quantization,
            kernels=kernels,
            num_threads=num_threads,
            chat_template=chat_template,
            seed=seed,
            max_step_ms=max_step_ms,
            max_starvation_s=max_starvation_s,
            starvation_share=starvation_share,
            buffer_response=buffer_response,
            ttft_slo_ms=ttft_slo_ms,
            tpot_slo_ms=tpot_slo_ms,
            max_num_queued_reqs=max_num_queued_reqs,
            max_num_queued_tokens=max_num_queued_tokens,
        )
        if not (api_key or os.environ.get("HEADWAY_API_KEY", "unset").strip()):
            raise StartupError("HEADWAY_API_KEY is empty. Unset it to serve without that key.")
        if not stream_hold_s >= 0:
            raise StartupError(f"--stream-hold-s must be a number from 0 up, not {stream_hold_s}.")
        if ttft_slo_ms != EngineConfig.ttft_slo_ms and not buffer_response:
            logging.getLogger(__name__).warning("--ttft-slo-ms applies only with --buffer-response")
        run_server(config, host, port, Keys(api_key or [], api_keys_file), stream_hold_s)
    except HeadwayError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


app.command()(bench)


def _parse_bytes(text: str) -> int:
    """As in vLLM: k, m and g are powers of 1,000, and K, M and G of 1,024."""
    units = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
    try:
        return int(float(text[:-1]) * units[text[-1]]) if text[-1:] in units else int(text)
    except (ValueError, OverflowError):
        raise StartupError(f"--kv-cache-memory-bytes must be like 500000000, 500m or 2G, not {text!r}.") from None


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("headway").setLevel(logging.INFO)
