"""Tokenizers and chat templates as the models' makers store them."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from checkpoints import TEMPLATE, TEXT, edit_json, sentencepiece_tokenizer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers.integrations.mistral import tokenizer as mistral_integration
from transformers.models.auto import tokenization_auto

from headway import Chat, EngineConfig, LLMEngine, SamplingParams, StartupError, StructuredOutputs
from headway.engine.processing.tokenizer import ModelTokenizer

SAMPLES = [*TEXT, " the  lazy\tfox ", "if there:\n" + " " * 7 + "the café 鱻 🙂", "over<sep>the <sep> dog", ""]
LLAMA_2 = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
TRAININGS = {
    "llama 2": LLAMA_2 | {"allow_whitespace_only_pieces": True},
    "gemma": LLAMA_2 | {"add_dummy_prefix": False, "user_defined_symbols": ["<sep>", "▁▁", "▁▁▁"]},
    "unigram": {"model_type": "unigram", "user_defined_symbols": ["<sep>"]},
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def use_sentencepiece(folder, training="llama 2", **settings):
    """Returns SentencePiece's own reading of the file."""
    trained, proto = io.BytesIO(), ModelProto()
    corpus = iter([*TEXT, "the   north    there"] * 20)
    options = {"vocab_size": 340, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=corpus, model_writer=trained, **options | TRAININGS[training]
    )
    proto.ParseFromString(trained.getvalue())
    for piece in proto.pieces:
        if piece.type == piece.NORMAL and piece.piece == "▁▁":
            piece.score = -1e9  # as in Llama 2 and Mistral, whose merges are thus not in the order of their ids
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | settings))
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def encode(folder, text):
    return ModelTokenizer(str(folder)).encode(text, add_special_tokens=False)


@pytest.mark.parametrize("training", TRAININGS)
def test_tokenizer_model_alone_gives_sentencepieces_tokens(folder, training):
    oracle, tokenizer = use_sentencepiece(folder, training), ModelTokenizer(str(folder))
    for text in SAMPLES:
        assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text, add_bos=True), text
        assert tokenizer.decode(oracle.encode(text)) == oracle.decode(oracle.encode(text))
    assert tokenizer.eos_token_ids == {oracle.eos_id()}


def test_model_with_tokenizer_model_alone_chats_and_follows_a_grammar(folder):
    use_sentencepiece(folder)
    params = SamplingParams(max_tokens=30, structured_outputs=StructuredOutputs(choice=["the café 鱻"]))
    (output,) = LLMEngine(EngineConfig(folder)).generate([Chat([{"role": "user", "content": "hi"}])], params)
    assert output.text == "the café 鱻"


@pytest.mark.parametrize(("legacy", "after"), [(True, "▁the"), (False, "t")])
def test_legacy_says_whether_a_space_follows_a_special_token(folder, legacy, after):
    oracle = use_sentencepiece(folder, legacy=legacy, add_bos_token=False)
    first, end, following, *_ = ModelTokenizer(str(folder)).encode("the</s>the", add_special_tokens=True)
    assert [oracle.id_to_piece(first), end] == ["▁the", oracle.eos_id()]
    assert oracle.id_to_piece(following).startswith(after)


def test_older_settings_beside_tokenizer_model_say_which_tokens_are_added(folder):
    oracle = use_sentencepiece(folder, add_bos_token=None, add_eos_token=True, bos_token="", eos_token="", unk_token="")
    expected = oracle.encode("the", add_bos=True, add_eos=True)
    assert ModelTokenizer(str(folder)).encode("the", add_special_tokens=True) == expected


def test_folder_without_tokenizer_files_says_so(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(StartupError, match="has no tokenizer files"):
        ModelTokenizer(str(folder))


def test_tokens_that_a_fine_tune_added_or_renamed_keep_their_ids(folder):
    oracle = use_sentencepiece(folder, "gemma")
    renamed, added = oracle.piece_to_id("<sep>"), len(oracle)
    tokens = {renamed: {"content": "<turn>", "special": True}, added: {"content": "<call>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=tokens, eos_token="<turn>")
    assert encode(folder, "<turn><call>") == [renamed, added]
    assert ModelTokenizer(str(folder)).eos_token_ids == {renamed}


def test_older_files_beside_tokenizer_model_name_its_added_tokens(folder):
    oracle = use_sentencepiece(folder)
    (folder / "added_tokens.json").write_text(json.dumps({"<call>": len(oracle), "<end>": len(oracle) + 1}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<end>"}))
    assert encode(folder, "fox<call><end>") == [*oracle.encode("fox"), len(oracle), len(oracle) + 1]
    assert ModelTokenizer(str(folder)).eos_token_ids == {len(oracle) + 1}


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_damaged_tokenizer_model_is_named(folder, content):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(content)
    with pytest.raises(StartupError, match=r"tokenizer\.model is damaged"):
        ModelTokenizer(str(folder))


def assert_tokenizes_as_the_file_says(folder):
    oracle, tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), ModelTokenizer(str(folder))
    for text in TEXT:
        assert tokenizer.encode(text, add_special_tokens=True) == oracle.encode(text).ids
        assert b"".join(map(tokenizer.token_bytes, oracle.encode(text).ids[1:])).decode().strip() == text


def test_byte_level_file_counts_though_llama_2s_class_is_named(folder, monkeypatch):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True, unk_token=None)
    # As transformers 5.17 chooses. Later versions look at the file.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", transformers.LlamaTokenizer.from_pretrained)
    assert_tokenizes_as_the_file_says(folder)


def test_sentencepiece_style_file_counts_though_the_family_is_byte_level(folder):
    sentencepiece_tokenizer().save_pretrained(folder)
    edit_json(folder / "config.json", model_type="qwen2")
    assert_tokenizes_as_the_file_says(folder)


def test_mistral_nemo_keeps_its_template_where_mistral_common_is_installed(folder, monkeypatch):
    edit_json(folder / "config.json", model_type="mistral")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    assert_tokenizes_as_the_file_says(folder)
    assert ModelTokenizer(str(folder)).chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("file", "stored"),
    [
        ("tokenizer_config.json", "plain"),
        ("tokenizer_config.json", [{"name": "default", "template": "plain"}]),
        ("chat_template.json", "plain"),
    ],
)
def test_default_template_is_found_beside_additional_ones(folder, file, stored):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text("{}")
    edit_json(folder / file, chat_template=stored)
    chat = Chat([{"role": "user", "content": "hi"}])
    assert ModelTokenizer(str(folder)).render_chat(chat) == "plain"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    tokenizer = ModelTokenizer(str(folder))
    assert (tokenizer.render_chat(chat), tokenizer.chat_template) == ("plain", "with tools")
