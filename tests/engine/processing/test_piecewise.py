import random
from unittest.mock import patch

import pytest
from checkpoints import sentencepiece_tokenizer
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from headway.engine.processing import piecewise
from headway.engine.processing.piecewise import PiecewiseEncoder

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PARTS = [
    *("the", "lazy", "Dog", "it", "'s", "'ll", "'", " ", " ", " ", "\n", "\r\n", "\t", ".", ", ", "_", "-", "{", '":'),
    *(
        "7",
        "2024",
        "e\u0301",
        "\u0301",
        "日本語",
        "。",
        "🙂",
        "\u1100\u1161",
        "<|im_end|>",
        "<|im_",
        "two words",
        "[x]",
    ),
]


def random_text(rng):
    return "".join(rng.choice(PARTS) * rng.choices([1, 2, 70], [60, 9, 1])[0] for _ in range(1500))


def as_llama_3(tokenizer):
    split = pre_tokenizers.Split(Regex(LLAMA_3), "isolated")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([split, bytes_only])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])


def with_prefix_space(tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)


def with_odd_tokens(tokenizer):
    tokenizer.add_tokens([AddedToken("two words", rstrip=True), AddedToken("[x]", lstrip=True, single_word=True)])


@pytest.mark.parametrize("change", [id, as_llama_3, with_prefix_space, with_odd_tokens])
def test_pieces_give_the_ids_of_the_whole_text(monkeypatch, change):
    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    change(tokenizer)
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 20)
    encoder, rng = PiecewiseEncoder(tokenizer), random.Random(0)
    for is_added in (False, True):
        text = random_text(rng)
        assert len(list(encoder._pieces(text))) > 50
        expected = tokenizer.encode(text, add_special_tokens=is_added).ids
        assert encoder.encode(text, add_special_tokens=is_added) == expected


def as_llama_2(tokenizer):
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


def as_mistral(tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)


def as_gemma(tokenizer):
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")


@pytest.mark.parametrize("change", [as_llama_2, as_mistral, as_gemma])
def test_pieces_give_the_ids_of_the_whole_text_where_tokens_reach_across_words(monkeypatch, change):
    tokenizer, rng = Tokenizer(models.BPE()), random.Random(0)
    change(tokenizer)
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>", "<|im_end|>"], show_progress=False)
    tokenizer.train_from_iterator([random_text(rng)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    with_odd_tokens(tokenizer)
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 20)
    encoder, text = PiecewiseEncoder(tokenizer), random_text(rng)
    assert len(list(encoder._pieces(text))) > 50
    assert encoder.encode(text, add_special_tokens=True, cache_scope=b"a") == tokenizer.encode(text).ids


def test_tokenizer_of_another_kind_gets_its_text_whole():
    tokenizer = sentencepiece_tokenizer().backend_tokenizer
    tokenizer.normalizer = normalizers.Strip()
    encoder = PiecewiseEncoder(tokenizer)
    with patch.object(encoder, "_whole") as whole:
        encoder.encode("the lazy dog " * 1000, add_special_tokens=True)
    assert whole.call_count == 1


def test_only_the_new_end_of_a_text_is_tokenized_again_within_a_scope(monkeypatch):
    monkeypatch.setattr(piecewise, "MAX_REMEMBERED_PIECES", 10)
    tokenizer, rng = sentencepiece_tokenizer().backend_tokenizer, random.Random(0)
    encoder, text = PiecewiseEncoder(tokenizer), " ".join(rng.choices(["the", "lazy", "dog"], k=9000))

    def long_calls(text, scope):
        with patch.object(encoder, "_whole", wraps=encoder._whole) as whole:
            assert encoder.encode(text, add_special_tokens=True, cache_scope=scope) == tokenizer.encode(text).ids
        return sum(len(call.args[0]) > 1000 for call in whole.call_args_list)

    assert [long_calls(text, b"a"), long_calls(text + " barks", b"a")] == [10, 1]
    assert [long_calls(text, scope) for scope in (None, None, b"b", b"a")] == [10] * 4
