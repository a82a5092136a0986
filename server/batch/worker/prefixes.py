"""The key by which a batch's lines are sorted, so that those with a common prefix meet in the prefix cache."""

import json
import zlib

from headway.batch.lines import Json

# In the order in which they make up a prompt. The first two divide the cache.
PROMPT_FIELDS = ("model", "cache_salt", "instructions", "tools", "messages", "input", "prompt")
MIN_STEP_BYTES = 64  # about one block of KV
STEP_SHARE = 1 / 16


def prefix_key(body: Json) -> bytes:
    """Checksums of ever longer beginnings of the prompt. It sorts like the prompt itself, in a few hundred bytes."""
    prompt = json.dumps([body[name] for name in PROMPT_FIELDS if name in body], sort_keys=True).encode()
    key, checksum, start = bytearray(), 0, 0
    while (end := start + max(MIN_STEP_BYTES, int(start * STEP_SHARE))) <= len(prompt):
        checksum, start = zlib.crc32(prompt[start:end], checksum), end
        key += (checksum & 0xFFFF).to_bytes(2)
    return bytes(key)
