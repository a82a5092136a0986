import os
import shutil
import subprocess
import sys
from pathlib import Path

from headway_kernels.cpu.builds import usable_builds

ROOT = Path(__file__).parent.parent
# Only one build is really compiled, and unoptimised. Of the others, it reads the sources and makes an empty object.
QUICK_COMPILER = """#!/bin/sh
case " $* " in
    *" -DMODULE=_portable "*) exec c++ "$@" -O0 ;;
    *" -c "*) c++ "$@" -M && while [ "$1" != -o ]; do shift; done && exec c++ -xc++ -c /dev/null -o "$2" ;;
    *) exec c++ "$@" ;;
esac
"""


def install_copy(folder, **environment):
    """Build a wheel from the sources alone, and install it far from the checkout."""
    source, target = folder / "source", folder / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "venv*"))
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--no-compile",
    ]
    subprocess.run([*command, "--target", target, source], check=True, env=os.environ | environment)
    return target


def test_wheel_has_every_module_and_the_kernels_under_our_two_names(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(QUICK_COMPILER)
    compiler.chmod(0o755)
    target = install_copy(tmp_path, CC=str(compiler), CXX=str(compiler))
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "headway",
        "headway_kernels",
    }
    for source, package in (("server", "headway"), ("kernels", "headway_kernels")):
        for module in (ROOT / source).rglob("*.py"):
            assert (target / package / module.relative_to(ROOT / source)).is_file()
    for file in (ROOT / "server/api/admin/page").rglob("*.*"):
        assert (target / "headway" / file.relative_to(ROOT / "server")).is_file()
    built = {path.name for path in (target / "headway_kernels/cpu").glob("*.so")}
    assert built >= {f"_{name.replace('-', '_')}.abi3.so" for name in ["portable", *usable_builds()]}


def test_it_installs_without_a_compiler(tmp_path):
    target = install_copy(tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    assert (target / "headway_kernels/reference.py").is_file()
    assert not list(target.rglob("*.so"))


def test_checkout_does_not_shadow_the_package_that_transformers_imports():
    assert not (ROOT / "kernels/__init__.py").exists()
