"""Full garbage collections. Each case has its own process, since the settings are the whole process's."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc
from headway import garbage

garbage.SPARE_BYTES = 8 << 20
requests, full = [], []
garbage.keep_collections_short(lambda: {count})
gc.callbacks.append(lambda phase, collection: collection["generation"] == 2 and full.append(len(requests)))
for _ in range(3000):
    requests.append([[] for _ in range(200)])
print(bool(full))
"""


@pytest.mark.parametrize(
    ("count", "collects"),
    [("len(requests)", False), ("200", True), ("1", True)],
    ids=["a flood", "memory grows without requests", "few requests"],
)
def test_full_collection_waits_only_while_open_requests_explain_the_memory(count, collects):
    script = SCRIPT.format(count=count)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(collects)
