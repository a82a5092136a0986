"""A model's files may hold programs: classes, pickles and chat templates."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json, save_tiny_family
from own_code import TOKENIZER, add_own_config, add_own_tokenizer, marker_of, pickle_weights, write_module

from headway import Chat, EngineConfig, InvalidRequestError, LLMEngine, SamplingParams, StartupError
from headway.api.chat.templates.probe import probe
from headway.engine.processing.tokenizer import ModelTokenizer, check_chat_template

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=2, ignore_eos=True)
SLOW_TOKENIZER = """
class OwnTokenizer(transformers.PreTrainedTokenizer):
    vocab_size = 0
    def get_vocab(self): return {}
"""


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")  # a prompt would lead to the code being run
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    yield Path(shutil.copytree(tiny_model, tmp_path / "model"))
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def load(folder, **settings):
    return LLMEngine(EngineConfig(folder, num_threads=1, **settings))


def answer_of(engine):
    return engine.generate(["hello there"], GREEDY)[0].logprobs


@pytest.fixture(scope="module")
def expected(tiny_model):
    return answer_of(load(tiny_model))


@pytest.mark.parametrize("add_code", [add_own_config, add_own_tokenizer])
def test_own_class_does_not_run_without_the_flag(folder, add_code):
    add_code(folder)
    with pytest.raises(StartupError, match="start with --trust-remote-code"):
        load(folder)
    assert not marker_of(folder).exists()


def test_trusted_classes_take_effect(folder, expected):
    add_own_config(folder)
    add_own_tokenizer(folder)
    engine = load(folder, trust_remote_code=True)
    assert marker_of(folder).exists()
    assert (engine.max_model_len, answer_of(engine)) == (500, expected)
    assert len(engine.generate(["<own>"], GREEDY)[0].prompt_token_ids) == 2


def test_trusted_config_class_works_with_transformers_layers(folder):
    save_tiny_family(folder, "gemma2")
    expected = answer_of(load(folder))
    add_own_config(folder, "Gemma2Config")
    assert answer_of(load(folder, trust_remote_code=True)) == expected


@pytest.mark.parametrize("trusted", [False, True])
def test_own_layers_never_run(folder, trusted):
    write_module(folder, "own", "class Model(transformers.LlamaForCausalLM): pass")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(StartupError, match="even with --trust-remote-code"):
        load(folder, trust_remote_code=trusted)
    assert not marker_of(folder).exists()


def test_code_that_transformers_has_adopted_is_not_run_even_if_trusted(folder):
    save_tiny_family(folder, "phi3")
    add_own_config(folder, "Phi3Config")
    classes = {"AutoConfig": "own_config.OwnConfig", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit_json(folder / "config.json", auto_map=classes)
    assert load(folder, trust_remote_code=True).max_model_len == 512
    assert not marker_of(folder).exists()


@pytest.mark.parametrize(
    ("add_code", "argument", "reason"),
    [
        (add_own_config, "Qwen2Config", "must extend LlamaConfig"),
        (add_own_tokenizer, TOKENIZER + "    def _encode_plus(self): pass", r"its own _encode_plus\(\)"),
        (add_own_tokenizer, SLOW_TOKENIZER, "isn't built on the tokenizers library"),
        (add_own_tokenizer, "raise OSError('broken')", "tokenizer.*broken"),
    ],
    ids=["other family", "own encoding", "pure Python", "broken"],
)
def test_trusted_class_that_would_be_served_wrongly_is_refused(folder, add_code, argument, reason):
    add_code(folder, argument)
    with pytest.raises(StartupError, match=reason):
        load(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"names": ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]},
        {"names": ["model.pt"], "change": lambda tensor: torch.nn.Parameter(tensor.t().contiguous().t())},
        {"_use_new_zipfile_serialization": False},
    ],
    ids=["whole", "shards", "strided parameters", "before torch 1.6"],
)
def test_pickled_weights_give_the_same_model(folder, expected, options):
    pickle_weights(folder, **options)
    assert answer_of(load(folder, load_format="pt")) == expected


def test_pickles_are_not_opened_without_their_flag(folder, monkeypatch):
    pickle_weights(folder)
    monkeypatch.setattr("torch.load", None)
    with pytest.raises(StartupError, match="need --load-format pt"):
        load(folder, trust_remote_code=True)


def test_pickle_may_hold_only_tensors(folder):
    class Program:
        def __reduce__(self):
            return Path.touch, (marker_of(folder),)

    for content, reason in (({"a": Program()}, "could run code"), ({"state_dict": {}}, "only tensors by name")):
        torch.save(content, folder / "pytorch_model.bin")
        with pytest.raises(StartupError, match=reason):
            load(folder, load_format="pt", trust_remote_code=True)
    assert not marker_of(folder).exists()


@pytest.mark.parametrize(
    "escape",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(PATH) }}",
        "{{ raise_exception.__globals__.__builtins__.open(PATH, 'w') }}",
        "{{ (raise_exception | attr('__globals__')).__builtins__.open(PATH, 'w') }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ ('{0.__globals__[json]}' | attr('format'))(raise_exception) }}",
        "{{ messages.clear() }}",
        "{% include '/etc/passwd' %}",
        "{{ range(10 ** 9) | length }}",
        "{{ lipsum(10 ** 9) }}",
        "{{ raise_exception('refused') }}",
    ],
)
def test_chat_template_stays_in_its_sandbox_wherever_it_runs(folder, escape):
    sound = "{{ messages | tojson }}"
    template = sound + escape.replace("PATH", repr(str(marker_of(folder))))
    (folder / "chat_template.jinja").write_text(template)
    check_chat_template(template)
    for tokenizer in (ModelTokenizer(str(folder)), ModelTokenizer(str(folder), template)):
        with pytest.raises(InvalidRequestError, match="The chat template refused"):
            tokenizer.render_chat(Chat([{"role": "user", "content": "hi"}]))
    assert (probe(sound).takes_system, probe(template).takes_system) == (True, False)
    assert not marker_of(folder).exists()


def test_messages_are_not_run_as_templates(folder):
    assert "{{ 6 * 7 }}" in ModelTokenizer(str(folder)).render_chat(Chat([{"role": "user", "content": "{{ 6 * 7 }}"}]))
