"""Compares Headway's embeddings and scores with those of sentence-transformers, which has to be installed.

    python benchmarks/pooling/parity.py [MODEL ...] [--quantization int8]

It fails if a cosine is below 0.9995, if a score is off by more than 0.02, or if an input's result alone isn't the
same as in the batch. Texts that are too long are cut on both sides.
"""

import argparse
import json
import sys

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from headway import EngineConfig, LLMEngine, PoolingParams
from headway.engine.models.config_files import spec_from
from headway.engine.weights import checkpoint

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
MIN_COSINE, MAX_SCORE_ERROR, MAX_LENGTH_ERROR = 0.9995, 0.02, 0.01
CUT = PoolingParams(truncate_prompt_tokens=-1)

LOGBOOK = " ".join(
    f"On day {day}, the ferry left at {5 + day % 7} o'clock with {day * 13 % 90} passengers and a load of {cargo}."
    for day, cargo in enumerate(["timber", "salted fish", "letters", "roof tiles", "sheep"] * 8, start=1)
)
QUERIES = ("When does the ferry leave?", "où acheter des crêpes")
TEXTS = (
    "",
    " \n\t ",
    "tide",
    "The first ferry leaves the harbour at six, and the last one returns before dark.",
    "  Spaces around it,\r\nTWO LINES and a\ttab.  ",
    "Zoë's café on the Rue Hélène sells crêpes, smörgåsbord and jalapeños.",
    "Zoe\u0308's cafe\u0301, with combining accents, a ﬁ ligature and a zero\u200bwidth space",
    "渡轮每天早上六点离开港口。",
    "フェリーは毎朝六時に港を出ます。배는 여섯 시에 떠납니다.",
    "Паром уходит в шесть. تغادر العبارة في السادسة",
    "All aboard ⛴️🌊 with the family 👨‍👩‍👧 🇳🇴",
    "def fare(age): return 0 if age < 6 else 12.50  # per_trip",
    "A text that spells [SEP], [PAD], <pad> and </s> itself",
    "a" * 300,
    LOGBOOK[:500],
    LOGBOOK,
)


def compare_embeddings(model: str, engine: LLMEngine) -> tuple[str, bool]:
    expected = SentenceTransformer(model, device="cpu").encode(list(TEXTS), batch_size=1).astype(np.float64)
    outputs = engine.embed(TEXTS, CUT)
    actual = np.array([each.embedding for each in outputs])
    lengths, expected_lengths = np.linalg.norm(actual, axis=1), np.linalg.norm(expected, axis=1)
    cosine = ((actual * expected).sum(axis=1) / lengths / expected_lengths).min()
    length_error = np.abs(lengths / expected_lengths - 1).max()
    is_same = outputs == [engine.embed([text], CUT)[0] for text in TEXTS]
    summary = f"least cosine {cosine:.7f}, lengths within {length_error:.1e}, same bits alone: {is_same}"
    return summary, cosine >= MIN_COSINE and length_error <= MAX_LENGTH_ERROR and is_same


def compare_scores(model: str, engine: LLMEngine) -> tuple[str, bool]:
    pairs = [(query, text) for query in QUERIES for text in TEXTS] + [(LOGBOOK, TEXTS[3]), (LOGBOOK, LOGBOOK[700:])]
    expected = CrossEncoder(model, device="cpu").predict(pairs, batch_size=1)
    outputs = engine.score(*zip(*pairs, strict=True), CUT)
    error = np.abs([each.score for each in outputs] - expected).max()
    is_same = outputs == [engine.score(*pair, CUT)[0] for pair in pairs]
    return f"scores within {error:.5f}, same bits alone: {is_same}", error <= MAX_SCORE_ERROR and is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--pooler-config", type=json.loads)
    parser.add_argument("--num-threads", type=int)
    settings = vars(parser.parse_args())
    failures = 0
    for model in settings.pop("models"):
        engine = LLMEngine(EngineConfig(model, **settings))
        pooling = spec_from(checkpoint.fetch_config(model, None)).pooling
        summary, passes = (compare_scores if pooling.task == "classify" else compare_embeddings)(model, engine)
        print(f"{'ok  ' if passes else 'FAIL'} {model}: {summary}", flush=True)
        failures += not passes
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
