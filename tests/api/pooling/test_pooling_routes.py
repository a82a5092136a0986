"""Embeddings and scores over HTTP, in batches and from `AsyncLLMEngine`, against transformers."""

import json

import numpy as np
import pytest
import transformers
from batch_jobs import line
from pooling_checkpoints import expected_embeddings, expected_logits
from serving import sum_of_metric

from headway import InvalidRequestError, PoolingParams
from headway.api.app import ADAPTERS
from headway.api.generation import paths, routes
from headway.api.pooling import adapter

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXTS = ["The quick brown fox", "", "hello, wörld \ud83d", "a b c d e f g h"]
VALID_TEXTS = [text.replace("\ud83d", "\ufffd") for text in TEXTS]
QUERY, DOCUMENTS = "a fox", ["the dog", "quick fox", "hello", ""]
LONG = "a b c d e f g h i j " * 5


async def post(client, path, status=200, **body):
    reply = await client.http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
    assert reply.status_code == status, reply.text
    return reply.json()


async def embed(client, given, **fields):
    return [each["embedding"] for each in (await post(client, "/v1/embeddings", input=given, **fields))["data"]]


async def test_openais_client_gets_transformers_vectors_in_both_encodings(embedder, embedder_folder):
    create = embedder.openai.embeddings.create
    packed = await create(model="tiny", input=VALID_TEXTS, user="ann")  # it asks for base64
    floats = await create(model="tiny", input=VALID_TEXTS, encoding_format="float")
    vectors = [each.embedding for each in packed.data]
    np.testing.assert_allclose(vectors, expected_embeddings(embedder_folder, VALID_TEXTS), atol=2e-3)
    assert floats.data == packed.data
    assert [each.index for each in packed.data] == [0, 1, 2, 3]
    assert await embed(embedder, TEXTS) == vectors
    token_ids = transformers.AutoTokenizer.from_pretrained(embedder_folder)(VALID_TEXTS).input_ids
    assert packed.usage.prompt_tokens == packed.usage.total_tokens == sum(map(len, token_ids))
    assert await embed(embedder, token_ids) == vectors
    assert await embed(embedder, token_ids[0]) == await embed(embedder, TEXTS[0]) == vectors[:1]
    assert (await post(embedder, "/tokenize", prompt=TEXTS[0]))["tokens"] == token_ids[0]
    assert [each.embedding for each in await embedder.engine.embed(TEXTS)] == vectors


async def test_long_reply_comes_whole_in_several_writes(embedder, monkeypatch):
    whole = await embed(embedder, TEXTS)
    monkeypatch.setattr(routes, "MAX_BYTES_IN_A_WRITE", 100)
    assert await embed(embedder, TEXTS * 30) == whole * 30


async def test_vector_is_cut_before_it_is_normalised(embedder, embedder_folder):
    raw = expected_embeddings(embedder_folder, TEXTS[:1], normalizes=False)[0, :8]
    np.testing.assert_allclose((await embed(embedder, TEXTS[0], dimensions=8))[0], raw / raw.norm(), atol=5e-3)
    for name in ("use_activation", "normalize"):
        np.testing.assert_allclose((await embed(embedder, TEXTS[0], dimensions=8, **{name: False}))[0], raw, atol=0.01)


@pytest.mark.parametrize(("keep", "tokens"), [(-1, 32), (10, 10), (1000, 32)])
async def test_truncation_keeps_the_start_and_the_special_tokens(embedder, embedder_folder, keep, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder_folder)
    expected = await embed(embedder, tokenizer.encode(LONG, truncation=True, max_length=tokens))
    for given in (LONG, LONG * 1000, tokenizer.encode(LONG)):
        assert await embed(embedder, given, truncate_prompt_tokens=keep) == expected


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": ["a", "b", LONG]}, "input", "is 32 tokens. However, input[2] has 52 tokens"),
        ({"input": LONG * 1000}, "input", "input[0] has at least"),
        ({"input": [[5], [5] * 999]}, "input", "input[1] has 999 tokens"),
        ({"input": [[5], [5, 99_000] * 99]}, "input", "tiktoken's ids, which are another vocabulary's"),
        ({"input": [-1]}, "input", "check_embedding_ctx_length=False"),
        ({"input": []}, "input", "empty list"),
        ({"input": [[5], []]}, "input", "input[1] is empty"),
        ({"input": "", "add_special_tokens": False}, "input", "input[0] is empty"),
        ({"input": [[5]] * 40 + ["a"]}, "input", "or a list of either"),
        ({"input": [[5]] * 32 + ["a"]}, "input", "or a list of either"),
        ({"input": [[5]] * 32 + [5]}, "input", "or a list of either"),
        ({"input": ["a"] * (adapter.MAX_INPUTS + 1)}, "input", "at most 16384 inputs"),
        ({"input": "a", "dimensions": 73}, "dimensions", "have only 72"),
        ({"input": "a", "dimensions": 0}, "dimensions", "from 1"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "at least 3"),
        ({"input": "a", "truncate_prompt_tokens": -2}, "truncate_prompt_tokens", "from -1"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1 for the context length"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "'float' or 'base64'"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side", "not supported"),
        ({"input": "a", "normalize": True, "use_activation": False}, "use_activation", "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_request_is_told_why(embedder, body, param, words):
    error = (await post(embedder, "/v1/embeddings", 400, **body))["error"]
    assert (error["param"], words in error["message"]) == (param, True), error
    assert not embedder.engine.requests


async def test_tokens_of_all_inputs_are_limited(reranker, monkeypatch):
    monkeypatch.setattr(adapter, "MAX_TOKENS", 20)
    error = (await post(reranker, "/rerank", 400, query="a b c", documents=["d"] * 5))["error"]
    assert "at most 20 tokens in all. The first 3" in error["message"]


async def test_cross_encoder_scores_pairs_under_every_spelling(reranker, reranker_folder):
    logits = expected_logits(reranker_folder, [(QUERY, each) for each in DOCUMENTS])
    scores = [each.score for each in await reranker.engine.score(QUERY, DOCUMENTS)]
    np.testing.assert_allclose(scores, logits.sigmoid(), atol=2e-3)
    entries = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    for one, other in (("text_1", "text_2"), ("queries", "documents"), ("queries", "items"), ("data_1", "data_2")):
        assert (await post(reranker, "/v1/score", **{one: QUERY, other: DOCUMENTS}))["data"] == entries
    assert (await post(reranker, "/score", queries=[QUERY] * 4, documents=DOCUMENTS))["data"] == entries
    raw = await post(reranker, "/score", queries=[QUERY, "b"], documents=["c", "d"], use_activation=False)
    expected = expected_logits(reranker_folder, [(QUERY, "c"), ("b", "d")])
    np.testing.assert_allclose([each["score"] for each in raw["data"]], expected, atol=0.01)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_rerank_gives_the_best_first(reranker, path):
    outputs = await reranker.engine.score(QUERY, DOCUMENTS)
    ranked = [
        {"index": index, "relevance_score": outputs[index].score, "document": {"text": DOCUMENTS[index]}}
        for index in np.argsort([-each.score for each in outputs])
    ]
    reply = await post(reranker, path, query=QUERY, documents=DOCUMENTS, top_n=0)
    assert (reply["results"], reply["usage"]["total_tokens"]) == (ranked, sum(each.prompt_tokens for each in outputs))
    objects = [{"text": each} for each in DOCUMENTS]
    best = await post(reranker, path, query=QUERY, documents=objects, top_n=2, return_documents=False)
    assert best["results"] == [{name: each[name] for name in ("index", "relevance_score")} for each in ranked[:2]]


async def test_query_and_documents_are_cut_on_request(reranker):
    error = (await post(reranker, "/rerank", 400, query=QUERY, documents=["a", LONG]))["error"]
    assert (error["code"], "documents[1] with its query has" in error["message"]) == ("context_length_exceeded", True)
    cut = await post(reranker, "/score", text_1=LONG, text_2=LONG, max_tokens_per_query=2, max_tokens_per_doc=3)
    assert cut["data"] == (await post(reranker, "/score", text_1="a b", text_2="a b c"))["data"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"queries": ["a", "b"], "documents": ["c"] * 3}, "they have 2 and 3"),
        ({"queries": "a"}, "exactly one of documents, text_2"),
        ({"queries": "a", "text_1": "a", "items": "b"}, "exactly one of queries, text_1"),
        ({"queries": "a", "documents": []}, "documents is an empty list"),
        ({"queries": "a", "documents": "b", "instruction": "Be fair"}, "instruction"),
    ],
)
async def test_bad_pairs_are_told_why(reranker, body, words):
    assert words in (await post(reranker, "/score", 400, **body))["error"]["message"]


async def test_embedding_model_scores_by_cosine(embedder):
    query, *documents = np.array(await embed(embedder, [QUERY, *DOCUMENTS]))
    scored = await post(embedder, "/v1/score", queries=QUERY, documents=DOCUMENTS)
    np.testing.assert_allclose([each["score"] for each in scored["data"]], documents @ query, atol=1e-6)
    pairwise = await embedder.engine.score([QUERY, DOCUMENTS[0]], DOCUMENTS[:2])
    np.testing.assert_allclose(
        [each.score for each in pairwise], [documents[0] @ query, documents[1] @ documents[0]], atol=1e-6
    )
    letters = list("abcdefghijklmnopqrstuvwxyz")
    assert all(1 - 1e-9 < each.score <= 1 for each in await embedder.engine.score(letters, letters))


async def test_route_that_the_model_cant_serve_names_those_that_it_can(embedder, reranker, generator):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": chat, "/v1/messages": chat}
    anything = {"input": "Hi", "query": "a", "queries": "a", "documents": ["b"]}
    for client, served in (
        (embedder, paths.EMBEDDING_PATHS + paths.SCORING_PATHS),
        (reranker, paths.SCORING_PATHS),
        (generator, paths.GENERATING_PATHS),
    ):
        assert set(served) < set(ADAPTERS)
        for path in set(ADAPTERS) - set(served):
            reply = await post(client, path, 400, model="tiny", **bodies.get(path, anything))
            assert f"It serves {', '.join(served)}." in reply["error"]["message"]
            assert reply.get("type") == ("error" if path == "/v1/messages" else None)
        assert [card.id for card in (await client.openai.models.list()).data] == ["tiny"]
    counted = await post(embedder, "/v1/messages/count_tokens", 400, model="tiny", **chat)
    assert "It serves /v1/embeddings" in counted["error"]["message"]
    for call, advice in (
        (anext(embedder.engine.generate("Hi")), "use embed or score"),
        (reranker.engine.embed("Hi"), "use score"),
        (generator.engine.score("a", "b", PoolingParams()), "use generate"),
    ):
        with pytest.raises(InvalidRequestError, match=advice):
            await call


async def test_keys_targets_and_metrics_apply(embedder):
    async def counts():
        text = (await embedder.http.get("/metrics")).text
        names = "request_success_total", "prompt_tokens_total", "generation_tokens_total"
        return np.array([sum_of_metric(text, name) for name in names])

    before, fields = await counts(), {"priority": -3, "scheduling_params": {"ttft_slo_ms": 1e9}}
    reply = await post(embedder.server.client("bulk"), "/v1/embeddings", input=["a", "b c"], **fields)
    assert (reply["scheduling"]["priority"], reply["scheduling"]["slo_met"]) == (5, True)
    assert list(await counts() - before) == [2, 7, 0]
    timeline = (await embedder.server.client("bulk").http.get("/scheduler/timeline")).json()
    assert [(each["id"], each["outcome"]) for each in timeline["requests"]] == [(reply["id"], "finished")]
    assert timeline["generates"] is False
    usage = (await embedder.server.client("bulk").http.get("/usage")).json()["data"]
    assert [(each["requests"], each["prompt_tokens"], each["output_tokens"]) for each in usage] == [(1, 7, 0)]
    for status in (200, 429):
        await post(embedder.server.client("capped"), "/v1/embeddings", status, input="a b")


async def test_batch_of_embeddings_completes_with_its_usage(embedder):
    inputs = {"one": TEXTS[0], "many": VALID_TEXTS, '"body":null': "a", "long": LONG}
    lines = [line(name, "/v1/embeddings", input=given) for name, given in inputs.items()]
    batch = await embedder.run(lines, endpoint="/v1/embeddings")
    bodies = {each["custom_id"]: each["response"]["body"] for each in await embedder.read(batch.output_file_id)}
    assert (batch.status, list(bodies)) == ("completed", list(inputs)[:3])
    for name, body in bodies.items():
        assert [each["embedding"] for each in body["data"]] == await embed(embedder, inputs[name])
    assert batch.usage.input_tokens == sum(body["usage"]["prompt_tokens"] for body in bodies.values())
    assert [each["error"]["code"] for each in await embedder.read(batch.error_file_id)] == ["context_length_exceeded"]


async def test_batch_reranks_but_fails_on_a_route_that_the_model_cant_serve(reranker):
    body = {"query": QUERY, "documents": ["é\u2028", "b"]}
    batch = await reranker.run([line(1, "/rerank", **body)], endpoint="/rerank")
    (result,) = await reranker.read(batch.output_file_id)
    assert result["response"]["body"]["results"] == (await post(reranker, "/rerank", **body))["results"]
    batch = await reranker.run([line(1)])
    assert (batch.status, [each.code for each in batch.errors.data]) == ("failed", ["unsupported_task"])
