"""Checks LangChain's `OpenAIEmbeddings` and Cohere's client against the real all-MiniLM-L6-v2.

    python benchmarks/pooling/clients.py --langchain PATH_OF_PYTHON --cohere PATH_OF_PYTHON

The first Python needs langchain-openai, and the second cohere. The model must be in the Hugging Face cache, since
this runs in a network of loopback alone.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

import httpx

sys.path.append(str(Path(__file__).resolve().parents[1] / "agents"))

from rig import KEY, NAME, Rig, check, enter_namespace, serve

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "Where does the Rhine end?"
TEXTS = ["Bread needs time to rise.", "The Rhine reaches the North Sea near Rotterdam.", "Grüße aus\nBasel am Rhein"]
LANGCHAIN = """
from langchain_openai import OpenAIEmbeddings
embeddings = OpenAIEmbeddings(model=name, base_url=f"{url}/v1", api_key=key, check_embedding_ctx_length=False)
result = [*embeddings.embed_documents(texts), embeddings.embed_query(query)]
"""
COHERE = """
import cohere
asked = {"model": name, "query": query, "documents": texts, "top_n": 2}
replies = (
    cohere.ClientV2(key, base_url=url).rerank(**asked, max_tokens_per_doc=4096),
    cohere.Client(key, base_url=url).rerank(**asked, return_documents=True),
)
result = [[[each.index, each.relevance_score] for each in reply.results] for reply in replies]
"""


def result_of(rig: Rig, python: Path, code: str) -> object:
    given = f"url, name, key, query, texts = {rig.url, NAME, KEY, QUERY, TEXTS!r}"
    done = rig.run([python.absolute(), "-"], {}, stdin=f"import json\n{given}\n{code}\nprint(json.dumps(result))")
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


def post(rig: Rig, path: str, **body: object) -> dict:
    return httpx.post(rig.url + path, json=body, headers={"Authorization": f"Bearer {KEY}"}).raise_for_status().json()


def check_langchain(rig: Rig, python: Path) -> bool:
    expected = [each["embedding"] for each in post(rig, "/v1/embeddings", input=[*TEXTS, QUERY])["data"]]
    found = result_of(rig, python, LANGCHAIN)
    return check("LangChain gets the same vectors", found == expected, str(found)[-2000:])


def check_cohere(rig: Rig, python: Path) -> bool:
    scores = [each["score"] for each in post(rig, "/v1/score", queries=QUERY, documents=TEXTS)["data"]]
    found, expected = result_of(rig, python, COHERE), [[1, scores[1]], [2, scores[2]]]
    return check("both of Cohere's clients get the best two documents", found == [expected] * 2, found)


async def main(options: argparse.Namespace, flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("home", "project"):
            Path(scratch, name).mkdir()  # noqa: ASYNC240
        async with serve(MODEL, "--served-model-name", NAME, "--api-key", KEY, *flags) as server:
            rig = Rig(server, Path(scratch))
            return check_langchain(rig, options.langchain) & check_cohere(rig, options.cohere)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `headway serve`.")
    parser.add_argument("--langchain", type=Path, required=True)
    parser.add_argument("--cohere", type=Path, required=True)
    arguments, server_flags = parser.parse_known_args()
    enter_namespace()
    sys.exit(not asyncio.run(main(arguments, server_flags)))
