"""What the flags, sentence-transformers' files and config.json make of a model. No weights are read."""

import json

import pytest
from checkpoints import edit_json, tiny_config
from pooling_checkpoints import MODE_SWITCHES, encoder_config, save_sentence_modules, write_json

from headway import StartupError
from headway.engine.models.config_files import spec_from
from headway.engine.pooling import PoolingSpec

SCORER, CAUSAL = "BertForSequenceClassification", "LlamaForCausalLM"
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"
DENSE = {"in_features": 72, "out_features": 20, "bias": True}
POOLING, TRANSFORMER, MODEL = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"
PACKAGES = {"Pooling": "sentence_transformer", "Dropout": "sentence_transformer"}  # the others are in base


@pytest.fixture
def save(tmp_path):
    def save(architecture="BertModel", **settings):
        make = encoder_config if architecture.startswith("Bert") else tiny_config
        config = make("bert" if make is encoder_config else "llama", architectures=[architecture], num_labels=1)
        write_json(tmp_path / "config.json", config.to_dict() | settings)

    return save


@pytest.fixture
def pooling(tmp_path):
    return lambda **flags: spec_from(tmp_path / "config.json", **flags).pooling


def chain(*kinds):
    """modules.json, as version 6 of sentence-transformers names the classes."""
    return [
        {
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.{PACKAGES.get(kind, 'base')}.modules.{kind.lower()}.{kind}",
        }
        for index, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize(
    ("architecture", "has_modules", "flags", "expected"),
    [
        (CAUSAL, False, {}, None),
        (CAUSAL, False, {"convert": "none", "pooler_config": {}}, None),
        (CAUSAL, True, {"runner": "generate"}, None),
        (CAUSAL, True, {}, ("embed", "mean")),
        (CAUSAL, False, {"runner": "pooling"}, ("embed", "last")),
        (CAUSAL, False, {"convert": "embed"}, ("embed", "last")),
        (CAUSAL, False, {"pooler_config": {"task": "embed"}}, ("embed", "last")),
        ("LlamaModel", False, {"convert": "none"}, ("embed", "last")),
        ("LlamaForSequenceClassification", False, {}, ("classify", "last")),
        ("BertModel", False, {}, ("embed", "cls")),
        ("BertModel", True, {}, ("embed", "mean")),
        ("BertModel", True, {"pooler_config": {"seq_pooling_type": "LAST"}}, ("embed", "last")),
        ("BertForMaskedLM", False, {}, ("embed", "cls")),
        ("BertForTokenClassification", False, {"convert": "embed"}, ("embed", "cls")),
        (SCORER, False, {"runner": "pooling"}, ("classify", "cls")),
        (SCORER, False, {"convert": "embed"}, ("embed", "cls")),
        (SCORER, True, {}, ("embed", "mean")),
        (SCORER, True, {"convert": "classify"}, ("classify", "cls")),
    ],
)
def test_flags_go_first_then_the_modules_and_then_the_architecture(
    tmp_path, save, pooling, architecture, has_modules, flags, expected
):
    save(architecture)
    if has_modules:
        save_sentence_modules(tmp_path)
    found = pooling(**flags)
    assert (found and (found.task, found.method)) == expected


def test_only_an_encoders_method_can_be_a_guess(save, pooling):
    save("LlamaModel")
    assert not pooling().is_guess
    save()
    assert pooling().is_guess
    assert not pooling(pooler_config={"pooling_type": "CLS"}).is_guess


def test_generating_model_whose_modules_do_not_pool_still_generates(tmp_path, save, pooling):
    save(CAUSAL)
    write_json(tmp_path / "modules.json", chain("Transformer", "LogitScore"))
    assert pooling() is None
    assert pooling(convert="embed") == PoolingSpec(task="embed", size=72, method="last", normalizes=True)


@pytest.mark.parametrize(
    ("architecture", "flags", "message"),
    [
        (CAUSAL, {"runner": "generate", "convert": "embed"}, "--convert embed .* contradicts --runner generate"),
        (CAUSAL, {"runner": "generate", "pooler_config": {"normalize": False}}, "--pooler-config .* contradicts"),
        (CAUSAL, {"runner": "pooling", "convert": "none"}, "--convert none forbids"),
        (CAUSAL, {"convert": "classify"}, "needs a ...ForSequenceClassification"),
        (CAUSAL, {"pooler_config": {"pooling_type": "MEAN"}}, "Add --convert embed"),
        ("LlamaForRewardModel", {}, "this one is a LlamaForRewardModel"),
        ("BertForTokenClassification", {}, "this one is a BertForTokenClassification"),
        ("BertModel", {"runner": "generate"}, "needs a model that generates text"),
        ("BertModel", {"convert": "embed", "pooler_config": {"task": "classify"}}, "contradicts --convert embed"),
        ("BertModel", {"pooler_config": {"pooling_type": "ALL"}}, "must be CLS or MEAN or LAST, not 'ALL'"),
        ("BertModel", {"pooler_config": {"pooling_type": ["CLS"]}}, "must be CLS or"),
        ("BertModel", {"pooler_config": {"normalize": 1}}, "must be true or false"),
        ("BertModel", {"pooler_config": {"normalize": True, "use_activation": False}}, "contradict each other"),
        ("BertModel", {"pooler_config": {"activation": False}}, "is for scores"),
        ("BertModel", {"pooler_config": {"dimensions": 0}}, "above 0"),
        ("BertModel", {"pooler_config": {"dimensions": 73}}, "has only 72"),
        ("BertModel", {"pooler_config": {"enable_chunked_processing": True}}, "doesn't support 'enable_chunked"),
        (SCORER, {"pooler_config": {"dimensions": 1}}, "are for embeddings"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(save, pooling, architecture, flags, message):
    save(architecture)
    with pytest.raises(StartupError, match=message):
        pooling(**flags)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type = 'relative_key'"),
        ({"is_decoder": True}, "is_decoder = True"),
        ({"is_causal": True}, "is_causal = True"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"num_attention_heads": 5}, "must divide hidden_size"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "their own code"),
        ({"model_type": "mpnet", "relative_attention_num_buckets": 64}, "num_buckets = 64"),
        ({"model_type": "roberta", "pad_token_id": None}, "pad_token_id"),
        ({"id2label": {"0": "no", "1": "yes"}, "label2id": None}, "one label.* has 2"),
        ({"sbert_ce_default_activation_function": "own.Sigmoid"}, "own.Sigmoid aren't supported"),
    ],
)
def test_variants_that_are_not_proved_are_refused(save, pooling, settings, message):
    save(SCORER, **settings)
    with pytest.raises(StartupError, match=message):
        pooling()


def test_newest_place_for_a_scores_activation_counts_unless_the_flag_turns_it_off(tmp_path, save, pooling):
    save(SCORER)
    assert (pooling().size, pooling().activation) == (1, "sigmoid")
    assert pooling(pooler_config={"use_activation": False}).activation == "identity"
    edit_json(tmp_path / "config.json", sbert_ce_default_activation_function=IDENTITY)
    assert pooling().activation == "identity"
    edit_json(tmp_path / "config.json", sentence_transformers={"activation_fn": SIGMOID})
    assert pooling().activation == "sigmoid"
    write_json(tmp_path / "modules.json", chain("Transformer"))
    write_json(tmp_path / MODEL, {"model_type": "CrossEncoder", "activation_fn": IDENTITY})
    assert pooling().activation == "identity"


@pytest.mark.parametrize("method", MODE_SWITCHES)
def test_old_files_are_read_even_from_a_windows_editor(tmp_path, save, pooling, method):
    save()
    save_sentence_modules(tmp_path, method, normalizes=False, max_seq_length=99, do_lower_case=True)
    for file in (tmp_path / name for name in ("modules.json", POOLING, TRANSFORMER)):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert pooling() == PoolingSpec(task="embed", size=72, method=method, lowercases=True, max_tokens=99)


def test_current_files_are_read_and_the_flag_overrides_them(tmp_path, save, pooling):
    save()
    files = {
        "modules.json": chain("Transformer", "Pooling", "Dropout", "Dense", "Normalize"),
        TRANSFORMER: {"transformer_task": "feature-extraction", "modality_config": {"text": {"method": "forward"}}},
        POOLING: {"embedding_dimension": 72, "pooling_mode": "lasttoken", "include_prompt": True},
        "3_Dense/config.json": DENSE | {"module_input_name": "sentence_embedding"},
        MODEL: {"prompts": {"ask": "Find: "}, "default_prompt_name": "ask", "truncate_dim": 12},
        "tokenizer_config.json": {"model_max_length": 40},
    }
    for name, value in files.items():
        write_json(tmp_path / name, value)
    common = {"task": "embed", "size": 20, "max_tokens": 40, "prompt": "Find: "}
    assert pooling() == PoolingSpec(**common, method="last", normalizes=True, dimensions=12)
    flag = {"pooling_type": "CLS", "use_activation": False, "dimensions": 20, "max_embed_len": None}
    assert pooling(pooler_config=flag) == PoolingSpec(**common, method="cls", normalizes=False, dimensions=20)


def test_limit_on_tokens_never_exceeds_the_models_positions(tmp_path, save, pooling):
    save(model_type="roberta", pad_token_id=1)
    save_sentence_modules(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 10**30})
    assert pooling().max_tokens is None
    edit_json(tmp_path / TRANSFORMER, max_seq_length=512)
    assert pooling().max_tokens == 510


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", "[{", "JSONDecodeError"),
        ("modules.json", {}, "must hold a JSON array"),
        ("modules.json", [{"type": "Pooling"}], "must have a type and a path"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "leads out"),
        ("modules.json", chain("Transformer", "Pooling", "Normalize", "Dense"), "Pooling, Normalize, Dense"),
        ("modules.json", chain("Transformer", "Pooling", "LayerNorm"), "Pooling, LayerNorm"),
        ("modules.json", [*chain("Transformer"), {"type": "own.Pooling", "path": "1_Pooling"}], "own.Pooling"),
        ("modules.json", chain("Dropout", "Transformer", "Pooling"), "not in a subfolder"),
        (POOLING, None, "FileNotFoundError"),
        (POOLING, {"pooling_mode": "median"}, "not 'median'"),
        (POOLING, {"pooling_mode": ["cls", "mean"]}, "one pooling mode"),
        (POOLING, {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}, "one pooling mode"),
        (POOLING, {"include_prompt": False}, "include_prompt"),
        (TRANSFORMER, {"max_seq_length": "256"}, "must be of type int"),
        (TRANSFORMER, {"max_seq_length": 0}, "at least 1"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "config_args"),
        (TRANSFORMER, {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        (TRANSFORMER, {"modality_config": {"text": {}, "message": {}}}, "chat template"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "other"}, "no such text"),
        ("2_Dense/config.json", DENSE | {"in_features": 71}, "takes 71 numbers, but would get 72"),
        ("2_Dense/config.json", DENSE | {"activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("2_Dense/config.json", DENSE | {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", DENSE | {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("2_Dense/config.json", {}, "must give in_features"),
    ],
)
def test_file_that_is_broken_or_asks_for_too_much_is_named(tmp_path, save, pooling, name, content, message):
    save()
    save_sentence_modules(tmp_path, dense=[DENSE])
    write_json(tmp_path / MODEL, {"prompts": {"ask": "Find: "}, "default_prompt_name": "ask"})
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(StartupError, match=message) as refusal:
        pooling()
    assert str(tmp_path / name.partition("/")[0]) in str(refusal.value)
