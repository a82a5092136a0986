"""Measures the server on a GPU, checks the CUDA path and prints a table. It needs no network and no install."""

import argparse
import asyncio
import importlib.util
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_S = 540
CLOSING_S = 15  # for stopping whatever runs at the limit
# Modules and their packages.
NEEDED = {"prometheus_client": "prometheus-client", "pytest_timeout": "pytest-timeout", "yaml": "pyyaml"} | {
    name: name
    for name in (
        *("aiohttp", "fastapi", "llguidance", "msgspec", "numpy", "psutil", "pydantic", "referencing", "rich"),
        *("sortedcontainers", "starlette", "torch", "transformers", "triton", "typer", "uvicorn", "uvloop"),
    )
}


def parse_options() -> argparse.Namespace:
    from gpu.parts import DEFAULT, GROUPS, PARTS

    from headway import EngineConfig, StartupError

    names = [*GROUPS, *(part.name for part in PARTS)]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=DEFAULT, metavar="PART", help=f"any of: {', '.join(names)}")
    add("--gpu-preview", default="all", metavar="NAMES", help="as for the server, or none (default: all)")
    add("--serve-flags", type=shlex.split, default=[], metavar="FLAGS", help="as in --serve-flags='--block-size 32'")
    add("--output", type=Path, default=ROOT / "build/gpu-check.json", metavar="FILE", help="where the JSON is saved")
    add("--time-limit-s", type=float, default=TIME_LIMIT_S, help=f"for the whole check (default: {TIME_LIMIT_S})")
    add("--rehearse", action="store_true", help="without a GPU, in miniature; the figures mean nothing")
    options = parser.parse_args()
    options.gpu_preview = "" if options.gpu_preview == "none" else options.gpu_preview
    try:
        EngineConfig(gpu_preview=options.gpu_preview)  # a misspelt name must not pass for a preview that fails
    except StartupError as error:
        parser.error(str(error))
    if not options.time_limit_s > CLOSING_S:
        parser.error(f"--time-limit-s must be above {CLOSING_S}.")
    return options


def use_the_checkout() -> None:
    """For this process and its children, which run in other folders."""
    given = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path.insert(1, str(ROOT / ".import-path"))
    os.environ |= {"PYTHONPATH": os.pathsep.join([sys.path[1], *given]), "HF_HUB_OFFLINE": "1"}


async def run_check(options: argparse.Namespace) -> bool:
    from gpu.check import Check
    from gpu.parts import select
    from gpu.report import report
    from gpu.results import Results
    from gpu.scale import MINIATURE, Scale

    os.environ["TRITON_INTERPRET"] = str(int(options.rehearse))
    scale, parts = MINIATURE if options.rehearse else Scale(), select(options.only)
    if "--kv-cache-dtype fp8" in " ".join(options.serve_flags).replace("=", " "):
        scale = scale._replace(kv_value_bytes=1)
    try:
        results = Results(options.output, [part.name for part in parts], is_rehearsal=options.rehearse)
    except OSError as error:
        sys.exit(f"Can't write {options.output}: {error.strerror}.")
    check = Check(scale, results, options.gpu_preview, tuple(options.serve_flags), options.time_limit_s - CLOSING_S)
    running = asyncio.create_task(check.run(parts))
    for number in (signal.SIGINT, signal.SIGTERM):  # what was measured is still reported
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    with suppress(asyncio.CancelledError):
        await running
    print(f"\nThe results are saved in {options.output}.\n\n{report(results)}", flush=True)
    return results.all_ok


def main() -> None:
    # Before anything is imported, so that one message lists all that a machine without a network lacks.
    if missing := [package for module, package in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"Install these first: {' '.join(missing)}")
    import uvloop

    use_the_checkout()
    sys.exit(not uvloop.run(run_check(parse_options())))


if __name__ == "__main__":
    main()
