"""The `headway` command."""

import logging
from typing import Annotated

import typer
from typer import Argument, Option

from headway.engine.config import DEFAULT_MODEL, Device, DType, EngineConfig, Kernels, LoadFormat, SchedulingPolicy
from headway.errors import HeadwayError, StartupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
    dtype: Annotated[DType, Option(help="The weights' type. auto keeps the checkpoint's.")] = EngineConfig.dtype,
    kernels: Annotated[Kernels, Option(help="The CPU kernels. auto takes the fastest.")] = EngineConfig.kernels,
    num_threads: Annotated[int | None, Option(help="Compute threads.", show_default="one a usable core")] = None,
    chat_template: Annotated[str | None, Option(help="A Jinja template, or a file that holds one.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the requests that bring no seed.")] = None,
) -> None:
    """Serve a model over OpenAI's API."""
    from headway.api.server import run_server  # imported late, so that --help is quick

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
            dtype=dtype,
            kernels=kernels,
            num_threads=num_threads,
            chat_template=chat_template,
            seed=seed,
        )
        run_server(config, host, port)
    except HeadwayError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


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
