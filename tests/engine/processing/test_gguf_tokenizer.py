"""A GGUF's own tokenizer, against what llama.cpp makes of the same files."""

import gguf
import pytest
from gguf_files import BYTE_LEVEL, FIXTURES, LLAMA, TEXTS, expected, rewritten

from headway import Chat, EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.models.config_files import spec_from
from headway.engine.processing.gguf_splits import RULES
from headway.engine.processing.gguf_tokenizer import open_gguf_tokenizer
from headway.engine.processing.tokenizer import ModelTokenizer
from headway.engine.weights.gguf.config import read_generation_config
from headway.engine.weights.gguf.model import GgufModel

EOS, IM_END, TOOL_CALL, PADDING = 2, 400, 401, 410
GEMMA4 = FIXTURES / "gemma4.gguf"


def tokens_of(file):
    tokenizer = ModelTokenizer(str(file))
    return [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS]


@pytest.fixture
def changed(tmp_path):
    return lambda source, **entries: rewritten(
        source, tmp_path / "changed.gguf", {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4"])
def test_sentencepiece_gives_llama_cpps_tokens(name):
    assert tokens_of(FIXTURES / f"{name}.gguf") == expected("tokens")[name]


@pytest.mark.parametrize("rule", RULES)
def test_each_splitting_rule_gives_llama_cpps_tokens(tmp_path, rule):
    content, stored = BYTE_LEVEL.read_bytes(), b"tokenizer.ggml.pre\x08\0\0\0"
    # Quicker than `rewritten`. No weight is read, so it doesn't matter that they move.
    content = content.replace(
        stored + b"\x05" + bytes(7) + b"gpt-2", stored + len(rule).to_bytes(8, "little") + rule.encode()
    )
    (file := tmp_path / "rule.gguf").write_bytes(content.replace(b"add_bos_token", b"xxx_bos_token") + bytes(32))
    assert tokens_of(file) == expected("tokens")[rule]


@pytest.mark.parametrize(
    ("file", "prefix"), [(LLAMA, " "), (FIXTURES / "gemma2.gguf", ""), (GEMMA4, ""), (BYTE_LEVEL, "")]
)
def test_tokens_spell_their_text(file, prefix):
    tokenizer = ModelTokenizer(str(file))
    for text in TEXTS[:4]:
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, token_ids)).decode() == prefix + text
        assert tokenizer.decode(token_ids) == text


def test_only_control_tokens_are_special_and_padding_has_no_text():
    tokenizer = ModelTokenizer(str(LLAMA))
    assert tokenizer.added_tokens["<tool_call>"] == TOOL_CALL
    assert (tokenizer.is_special(IM_END), tokenizer.is_special(TOOL_CALL)) == (True, False)
    assert tokenizer.token_bytes(PADDING) == b""


def test_flags_say_what_goes_around_a_text(changed):
    with_bos = tokens_of(LLAMA)[0]
    assert tokens_of(changed(LLAMA, add_bos_token=False, add_eos_token=True))[0] == [*with_bos[1:], EOS]


def test_qwen_composes_accents_as_its_original_does(changed):
    tokenizer = ModelTokenizer(str(changed(BYTE_LEVEL, pre="qwen2")))
    assert tokenizer.decode(tokenizer.encode("cafe\u0301", add_special_tokens=False)) == "caf\xe9"


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("qwen35", ["aก็B漢字の", "1", "2", "'S"]),  # marks belong to their word
        ("deepseek-v3", ["aก็B", "漢字の", "12", "'S"]),
        ("kimi-k2", ["aก็", "B", "漢字", "の", "12", "'S"]),  # as its original has it. llama.cpp's heeds no case or mark
    ],
)
def test_rules_differ_in_scripts_that_the_tiny_vocabulary_lacks(changed, rule, words):
    text = "".join(words)
    pieces = open_gguf_tokenizer(changed(BYTE_LEVEL, pre=rule)).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[slice(*place)] for _, place in pieces] == words


def test_phi3s_added_tokens_swallow_whitespace(tmp_path):
    phi3 = ModelTokenizer(str(rewritten(LLAMA, tmp_path / "phi.gguf", {"general.name": "Phi 3 Mini 4k Instruct"})))
    tight = ModelTokenizer(str(LLAMA)).encode("<|im_end|>the", add_special_tokens=False)
    assert phi3.encode("<|im_end|>\n the", add_special_tokens=False) == tight


def test_file_brings_its_templates_and_sampling_defaults():
    tokenizer, messages = ModelTokenizer(str(LLAMA)), [{"role": "user", "content": "hi"}]
    assert tokenizer.render_chat(Chat(messages)) == "<s>user: hi\nassistant:"
    assert tokenizer.render_chat(Chat(messages, tools=[{"function": {"name": "ping"}}])) == "with tools"
    assert read_generation_config(GgufModel(LLAMA)) == {"temperature": 0.6, "top_k": 20}


def test_end_tokens_are_those_stated_and_those_known_by_name(changed):
    file = changed(LLAMA, eot_token_id=300, eom_token_id=301)
    assert spec_from(file).eos_token_id == [EOS, 300, 301, IM_END]
    (output,) = LLMEngine(EngineConfig(file, num_threads=1)).generate(["the"], SamplingParams(logit_bias={IM_END: 100}))
    assert (output.finish_reason, output.text) == ("stop", "")


def test_harmonys_reply_goes_on_after_the_end_of_a_message(changed):
    tokens = gguf.GGUFReader(BYTE_LEVEL).fields["tokenizer.ggml.tokens"].contents()
    tokens[300] = "<|end|>"
    assert 300 in spec_from(changed(BYTE_LEVEL, tokens=tokens)).eos_token_id
    tokens[301:303] = "<|return|>", "<|call|>"
    assert spec_from(changed(BYTE_LEVEL, tokens=tokens)).eos_token_id == [1, 2, 301, 302]


def test_ordinary_token_that_looks_like_eos_ends_nothing(changed):
    types = gguf.GGUFReader(BYTE_LEVEL).fields["tokenizer.ggml.token_type"].contents()
    types[1] = int(gguf.TokenType.NORMAL)  # </s>, as Qwen has it
    assert spec_from(changed(BYTE_LEVEL, token_type=types, eos_token_id=2)).eos_token_id == [2]


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"pre": "default"}, r"tokenizer\.ggml\.pre = 'default', which isn't supported\. These .*qwen2"),
        ({"pre": None}, r"lacks tokenizer\.ggml\.pre"),
        ({"model": "bert"}, r"tokenizer\.ggml\.model = 'bert'"),
        ({"merges": None}, r"lacks tokenizer\.ggml\.merges"),
        ({"tokens": ["a", "a"], "token_type": None}, "has the token 'a' twice"),
    ],
)
def test_tokenizer_is_never_guessed(changed, entries, reason):
    with pytest.raises(StartupError, match=reason):
        ModelTokenizer(str(changed(BYTE_LEVEL, **entries)))
