"""What the parts that use torch share. Each is a stage: a process of its own, which prints its figures as JSON."""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from gpu.results import Figure
from gpu.scale import MINIATURE, Scale

Figures = Iterator[tuple[str, Figure]]


def run_stage(*stages: Callable[[Scale, str], Figures]) -> None:
    """Runs the stage that the command line names, with the scale and the previews."""
    by_name = {stage.__name__: stage for stage in stages}
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=by_name)
    parser.add_argument("--gpu-preview", default="")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    for name, figure in by_name[options.stage](MINIATURE if options.rehearse else Scale(), options.gpu_preview):
        print(json.dumps({"figure": name, "value": figure}), flush=True)


def device_of(scale: Scale) -> str:
    return "cpu" if scale.is_rehearsal else "cuda"


def median_seconds(scale: Scale, work: Callable[[], object]) -> float:
    """After one run that isn't counted."""
    gc.freeze()  # as the server does
    times_s = []
    for _ in range(1 + scale.rounds):
        start_s = time.perf_counter()
        work()
        torch.get_device_module(device_of(scale)).synchronize()
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[1:])
