"""Runs the CUDA path with kernels that are compiled for a given GPU but never launched. Prints reports as JSON.

Tensors live on torch's meta device, so anything that reads a value on the host, or mixes devices, raises.

Each line of its input is a case: a JSON object with the arguments of `compile_case`. Each gets a line of output.
"""

import json
import multiprocessing
import random
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock, patch

import torch
import triton
from attention_cases import make_layer, poisoned_cache
from compile_layers import open_layer
from traffic import random_requests, run_crowded
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from headway import EngineConfig
from headway.engine.core.startup import devices
from headway.engine.core.startup.loading import load_core
from headway.engine.runner.batches import make_batch
from headway.engine.weights import rounding
from headway.scheduling.plan import Chunk
from headway_kernels.gpu import InterpretedGpu
from headway_kernels.layers import Heads

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
OTHER_LAYERS = [(Heads(14, 2, 64), {"window": 4096}), (Heads(16, 8, 256), {"softcap": 50.0, "norms": True})]
MATRIX_INSTRUCTION = re.compile(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma")
compiled_kernels = {}


class MetaGpu(InterpretedGpu):
    device = torch.device("meta")
    multiprocessors = 132
    dtypes = (torch.bfloat16, torch.float16)

    def download(self, tensor):
        return lambda: torch.zeros(tensor.shape)


def compile_instead(kernel, *arguments, run=triton.JITFunction.run, **options):
    assert all(argument.is_meta for argument in arguments if isinstance(argument, torch.Tensor))
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert compiled.asm["cubin"]
    compiled_kernels[compiled.hash] = compiled


def serve_random_traffic(config):
    """Returns how many kernels were compiled after the start."""
    core, _ = load_core(config)
    at_start, rng = len(compiled_kernels), random.Random(0)
    run_crowded(core, random_requests(rng, 24, longest_prompt=600), rng, abort_rate=0, arrival_rate=0.9)
    return len(compiled_kernels) - at_start


def compile_other_layers(config):
    dtype = getattr(torch, config.dtype)
    backend = devices.open_backend(config, MetaGpu(), dtype, [])
    batch = make_batch([Chunk(0, 0, (0, 0), (0,), False)], 16).moved(MetaGpu().upload)
    for heads, options in OTHER_LAYERS:
        qkv = torch.empty(2, (heads.queries + 2 * heads.kv) * heads.size, dtype=dtype, device="meta")
        arguments = qkv, poisoned_cache(backend, heads, 32), make_layer(heads, device="meta", **options), batch
        backend.rotate_and_cache(*arguments)
        backend.attend(*arguments)


def compile_late_for_layer(config, name):
    """Returns how many kernels it compiles after the longest step and the shortest, which the start runs."""
    dtype = getattr(torch, config.dtype)
    step = open_layer(name, devices.open_backend(config, MetaGpu(), dtype, []), dtype)
    step(2048)
    step(1)
    at_start = len(compiled_kernels)
    for rows in (2, 16, 17, 100, 512):
        step(rows)
    return len(compiled_kernels) - at_start


def compile_late_for_other_batches(config):
    """Returns how many kernels a rounded matrix and its adapters compile after they have been set up."""
    dtype = getattr(torch, config.dtype)
    backend = devices.open_backend(config, MetaGpu(), dtype, [])
    weight = torch.empty(6144, 4096, dtype=dtype, device="meta")
    matrix = backend.pack(rounding.ROUNDINGS[config.quantization].round(weight, 1))
    adapters = backend.allocate_lora(4096, (4096, 1024, 1024), slots=4, max_rank=64)
    at_start = len(compiled_kernels)
    for rows in (1, 2, 16, 17, 64, 100, 256, 512, 513, 2048):
        x, numbers = weight[:rows], torch.empty(rows + 1, dtype=torch.int64, device="meta")[1:]
        backend.linear(x, matrix, adapters.apply(x, numbers))
        backend.embed(numbers, matrix)
    return len(compiled_kernels) - at_start


def stack_bytes(kernel):
    """What each thread spills from its registers."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def report(compiled_late, llama_hashes):
    codes = [(kernel.name, kernel.asm["ptx"]) for kernel in compiled_kernels.values()]
    instructions = {name: set() for name, _ in codes if name.startswith("multiply")}
    for name, ptx in codes:
        instructions.get(name, set()).update(MATRIX_INSTRUCTION.findall(ptx))
    llama_kernels = [compiled_kernels[each] for each in llama_hashes]
    watched = [kernel for kernel in llama_kernels if kernel.name.startswith(("multiply_", "lora_"))]
    watched += [kernel for each, kernel in compiled_kernels.items() if each not in llama_hashes]
    return {
        "kernels": sorted({kernel.name for kernel in llama_kernels}),
        "compiled_late": compiled_late,
        "most_shared_bytes": max(kernel.metadata.shared for kernel in compiled_kernels.values()),
        "most_tensor_columns": max(kernel.metadata.tmem_size or 0 for kernel in compiled_kernels.values()),
        # Where Triton loses track of alignment, it silently loads one element at a time, and waits for each.
        "not_prefetching": [name for name, ptx in codes if MATRIX_INSTRUCTION.search(ptx) and "cp.async.cg" not in ptx],
        "product_instructions": {name: sorted(found) for name, found in instructions.items()},
        "most_spilled_bytes": max(map(stack_bytes, watched), default=0),
    }


def compile_case(capability, shared_kib, dtype, settings, layers):
    """`settings` are `EngineConfig`'s. `layers` are more to compile, by their names in `compile_layers.py`."""
    MetaGpu.capability, MetaGpu.shared_bytes = capability, shared_kib << 10
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(Mock(get_current_target=lambda: target, get_current_device=lambda: 0))
    with (
        patch.object(triton.JITFunction, "run", compile_instead),
        patch.object(devices, "find_gpu", return_value=MetaGpu()),
        patch("torch.Generator", return_value=torch.Generator()),
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(sys.stderr),
    ):
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        defaults = {"load_format": "dummy", "swap_space": 0, "max_num_seqs": 20, "enforce_eager": dtype == "float16"}
        config = EngineConfig(folder, dtype=dtype, **defaults | settings)
        late = serve_random_traffic(config)
        late += compile_late_for_other_batches(config) if config.quantization else 0
        compile_other_layers(config)
        llama_hashes = set(compiled_kernels)
        late += sum(compile_late_for_layer(config, name) for name in layers)
    return report(late, llama_hashes)


def main():
    """Each case runs in a fork, which has the imports but no kernel of an earlier case."""
    AutoConfig.for_model("llama")  # transformers imports late
    triton_key()  # a hash of all of Triton, which is remembered
    for line in sys.stdin:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            try:
                outcome = fork.submit(compile_case, **json.loads(line)).result()
            except Exception:
                outcome = {"error": traceback.format_exc()}
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    main()
