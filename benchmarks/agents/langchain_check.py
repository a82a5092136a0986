"""Runs langchain-tests' standard chat suite against the real SmolLM2-135M-Instruct, with nothing scripted.

    python benchmarks/agents/langchain_check.py PATH_OF_PYTHON

That Python needs langchain-tests, langchain-openai and langchain-anthropic.
"""

import argparse
import asyncio
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

from rig import HERE, KEY, NAME, check, enter_namespace, stretched_server

# The tests that need a better model, each with what this one does instead.
WEAKNESSES: dict[str, str] = {}


async def main(python: Path, flags: list[str]) -> bool:
    async with stretched_server(*flags, factor=1) as rig:
        suite, report = shutil.copy(HERE / "langchain_suite.py", rig.project), rig.project / "report.xml"
        options = ["-q", "--tb=short", "--asyncio-mode=auto", "--benchmark-disable", f"--junitxml={report}"]
        settings = {"HEADWAY_URL": rig.url, "HEADWAY_MODEL": NAME, "HEADWAY_KEY": KEY}
        output = rig.run([python, "-m", "pytest", suite, *options], settings, timeout_s=3600).stdout
        refusals = [request["message"] for request in rig.requests() if request["status"] != 200]
        cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    for case in failed:
        print(f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}: {WEAKNESSES.get(case.get('name'), '?')}")
    print(output.splitlines()[-1])
    is_explained = cases and all(case.get("name") in WEAKNESSES for case in failed)
    return check("no request is refused", not refusals, refusals) & check(
        "each failure is the model's", is_explained, output
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("python", type=Path)
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    sys.exit(not asyncio.run(main(arguments.python.absolute(), server_flags)))
