"""The key by which a batch's lines are sorted, so that those with a common prefix meet in the prefix cache."""

import json
import zlib
from array import array
from bisect import bisect
from itertools import accumulate, pairwise

from headway.api.pooling.scores import QUERY_FIELDS
from headway.batch.lines import Json

# In the order in which they make up a prompt. The first two divide the cache.
PROMPT_FIELDS = ("model", "cache_salt", "instructions", "tools", "messages", "input", "prompt", "query", *QUERY_FIELDS)
# Where the checksums end. A step is about one block of KV at first, and later a sixteenth of all before it.
BOUNDS = list(accumulate(range(200), lambda start, _: start + max(64, start // 16), initial=0))


def prefix_key(body: Json) -> bytes:
    """Checksums of the prompt's successive pieces. It sorts like the prompt itself, in a few hundred bytes."""
    prompt = json.dumps([body[name] for name in PROMPT_FIELDS if name in body], sort_keys=True).encode()
    pieces = pairwise(BOUNDS[: bisect(BOUNDS, len(prompt))])
    return array("H", [zlib.crc32(prompt[start:end]) & 0xFFFF for start, end in pieces]).tobytes()
