import random
from unittest.mock import Mock

import pytest
from checkpoints import sentencepiece_tokenizer
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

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
        text = "".join(rng.choice(PARTS) * rng.choices([1, 2, 70], [60, 9, 1])[0] for _ in range(1500))
        assert len(list(encoder._pieces(text))) > 50
        expected = tokenizer.encode(text, add_special_tokens=is_added).ids
        assert encoder.encode(text, add_special_tokens=is_added) == expected


def test_tokenizer_that_may_merge_across_words_gets_its_text_whole(monkeypatch):
    encoder = PiecewiseEncoder(sentencepiece_tokenizer().backend_tokenizer)
    monkeypatch.setattr(encoder, "_whole", whole := Mock())
    encoder.encode("the lazy dog " * 1000, add_special_tokens=True)
    assert whole.call_count == 1
