"""A pooling model's inputs have the tokens that transformers gives them, as sentence-transformers calls it."""

import itertools
import json
import random
import string
from dataclasses import replace

import pytest
import tokenizers
import transformers
from pooling_checkpoints import encoder_config, wordpiece_tokenizer

from headway import InvalidRequestError, PoolingParams
from headway.engine.pooling import PoolingSpec
from headway.engine.processing.pooling import fitting
from headway.engine.processing.pooling.fitting import InputFitter
from headway.engine.processing.pooling.jobs import Embedding, NamedTexts, Scoring
from headway.engine.processing.pooling.text_encoder import TextEncoder, WordPieceShortCut
from headway.engine.processing.tokenizer import load_tokenizer

EMBEDDER, RERANKER = (PoolingSpec(task=task, size=1, method="cls") for task in ("embed", "classify"))
CUT = PoolingParams(truncate_prompt_tokens=-1)
TEXTS = ["", " a  b\n", "Héllo [SEP] <s> 世界", "a b c " * 500, " " * 5000 + "a b " * 500, "ab" * 2000 + " c"]


def save_wordpiece(folder):
    """Its tokenizer.json pads and truncates, as all-MiniLM-L6-v2's does."""
    wordpiece_tokenizer().save_pretrained(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    stored["truncation"] = {"max_length": 5, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"padding": padding}))


def save_only_vocab_txt(folder):
    vocab = wordpiece_tokenizer().get_vocab()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)))
    encoder_config().save_pretrained(folder)


def save_unigram(folder):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "▁b", "ab", *"abcABHlo", "<mask>"]
    transformers.XLMRobertaTokenizer(vocab=[(each, -1.0) for each in pieces]).save_pretrained(folder)


@pytest.fixture(scope="module", params=[save_wordpiece, save_only_vocab_txt, save_unigram])
def folder(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


def fitted(job, tokenizer, max_model_len, vocab_size=1000):
    encoder = TextEncoder(tokenizer, lowercases=job.spec.lowercases)
    return list(job.fitted(InputFitter(encoder, job.params, max_model_len, vocab_size)))


def test_texts_are_tokenized_and_cut_as_by_transformers(folder):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, truncation=True, max_length=20).input_ids
    inputs = fitted(Embedding(EMBEDDER, TEXTS, CUT, "input"), load_tokenizer(folder, None, optional=False), 20)
    assert [each.token_ids for each in inputs] == expected


@pytest.mark.parametrize("context", [12, 13])
def test_pairs_are_tokenized_cut_and_typed_as_by_transformers(folder, context, monkeypatch):
    monkeypatch.setattr(fitting, "MARGIN_TOKENS", 2)  # transformers takes very long over two longer texts
    counts = [*range(12), 30, 70, 71]  # the last are too long to be read whole by themselves
    pairs = list(itertools.product(["a " * count for count in counts], ["b " * count for count in counts]))
    queries, documents = map(list, zip(*pairs, strict=True))
    expected = transformers.AutoTokenizer.from_pretrained(folder)(
        queries, documents, truncation=True, max_length=context
    )
    job = Scoring.by(RERANKER, NamedTexts("queries", queries), NamedTexts("documents", documents), CUT)
    inputs = fitted(job, load_tokenizer(folder, None, optional=False), context)
    assert [each.token_ids for each in inputs] == expected.input_ids
    starts = [types.index(1) for types in expected.get("token_type_ids", [[1]] * len(pairs))]
    assert [each.second_segment for each in inputs] == starts


@pytest.mark.parametrize(("is_cased", "lowercases"), [(False, False), (True, False), (True, True)])
def test_short_cut_gives_the_librarys_ids(tmp_path, is_cased, lowercases):
    wordpiece_tokenizer().save_pretrained(tmp_path)
    tokenizer, rng = load_tokenizer(str(tmp_path), None, optional=False), random.Random(0)
    tokenizer.backend.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not is_cased)
    tokenizer.backend.add_tokens(["c++"])
    parts = [*string.printable, *"\0\x1c\x7fé", "[SEP]", "[sep]", "C++", "##a", "a" * 99, *["The", "quick", " "] * 20]
    texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(2000)]
    short_cut = WordPieceShortCut(tokenizer.backend, lowercases=lowercases)
    assert WordPieceShortCut.suits(tokenizer.backend)
    assert 1000 < sum(short_cut.encode(text) is not None for text in texts) < 2000
    found = TextEncoder(tokenizer, lowercases=lowercases).encode_all(texts)
    assert found == [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def test_checkpoints_prompt_goes_first_and_lowercasing_spares_special_tokens(tmp_path):
    save_unigram(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), None, optional=False)
    expected = tokenizer.encode("b ab</s>", add_special_tokens=True)
    spec = replace(EMBEDDER, prompt="b ", lowercases=True)
    assert fitted(Embedding(spec, "AB</s>", CUT, "input"), tokenizer, 20)[0][0] == expected


def test_text_that_the_model_or_the_tokenizer_cant_take_is_refused(tmp_path, monkeypatch):
    save_wordpiece(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), None, optional=False)
    with pytest.raises(InvalidRequestError, match=r"input\[1\] holds the token 'z'"):
        fitted(Embedding(EMBEDDER, ["a", "z"], CUT, "input"), tokenizer, 20, vocab_size=10)
    monkeypatch.setattr(fitting, "MAX_TEXT_CHARACTERS", 3000)
    with pytest.raises(InvalidRequestError, match=r"At most 3000 characters .* input\[0\] has 3001"):
        fitted(Embedding(EMBEDDER, " " * 3000 + "a", CUT, "input"), tokenizer, 20)
