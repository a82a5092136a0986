"""The tiny GGUF files that llama.cpp's tools made, what is expected of them, and copies of them with changes."""

import functools
import json
from pathlib import Path

import gguf

FIXTURES = Path(__file__).parent.parent / "fixtures" / "gguf"
LLAMA, MIXED, BYTE_LEVEL = FIXTURES / "llama.gguf", FIXTURES / "mixed.gguf", FIXTURES / "gpt2.gguf"
SHARDS = [FIXTURES / f"split-{number:05}-of-00003.gguf" for number in (1, 2, 3)]  # of LLAMA
PROMPT = [(7 * number * number + 3 * number) % 400 for number in range(40)]
TEXTS = [
    "the quick brown fox jumps over the lazy dog",
    " It's 1234567 o'clock; I'LL pay $12.50, they've said...\n\nHelloWorld isn't camelCase/\n/path",
    "def f(x):\n    return  x**2  # naïve café\r\n\t\tpass   \n  \n",
    "日本語の文 한국어 привет 🦙 ½ ٣٤٥٦ it’s",  # noqa: RUF001
    "<s>user: hi<|im_end|>\n<tool_call>the</s> the",
    "",
]


@functools.cache
def expected(name):
    """`logprobs` are transformers' for PROMPT, and `tokens` are llama.cpp's for TEXTS."""
    return json.loads((FIXTURES / f"{name}.json").read_text())


def rewritten(source, target, metadata=(), tensors=()):
    """None removes an entry or a tensor. A new tensor is an array of plain numbers."""
    reader = gguf.GGUFReader(source)
    metadata, tensors = dict(metadata), dict(tensors)
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture", None) or _architecture(reader))
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*metadata, "general.architecture"):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, array in tensors.items():
        if array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _architecture(reader):
    return reader.fields["general.architecture"].contents()
