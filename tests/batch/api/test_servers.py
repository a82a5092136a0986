"""Real servers that share a store, and die."""

import contextlib
import json

import openai
from batch_jobs import ENDED, jsonl, line
from databases import PASSWORD
from serving import serve, wait_until

LINES = [line(number, temperature=1, seed=number, max_tokens=40, ignore_eos=True) for number in range(100)]


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_two_servers_finish_one_batch_after_one_is_killed(tiny_model, database_url, tmp_path):
    store = ["--data-dir", tmp_path] if database_url.startswith("sqlite") else ["--database-url", database_url]
    flags = [*store, "--max-num-seqs", "4", "--num-threads", "1"]
    with contextlib.ExitStack() as stack:
        doomed, survivor = servers = [stack.enter_context(serve(tiny_model, *flags, ready=False)) for _ in range(2)]
        for server in servers:
            server.wait_until_ready()
        file = client_of(doomed).files.create(file=("in.jsonl", jsonl(LINES)), purpose="batch")
        # The server that is to die holds on to its lines, because better requests fill its slots.
        blocking = {"prompt": "Hi", "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True}
        with doomed.http.stream("POST", "/v1/completions", json=blocking) as blocked:
            assert blocked.status_code == 200
            batch = client_of(doomed).batches.create(
                input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
            )
            wait_until(lambda: doomed.http.get("/scheduler/requests", params={"request_id": batch.id}).json()["data"])
            doomed.process.kill()
        client = client_of(survivor)
        batch = wait_until(lambda: (found := client.batches.retrieve(batch.id)).status in ENDED and found)
        results = [json.loads(text) for text in client.files.content(batch.output_file_id).iter_lines()]
        assert [each["custom_id"] for each in results] == [each["custom_id"] for each in LINES]
        for request, result in list(zip(LINES, results, strict=True))[:20]:
            assert result["response"]["body"]["choices"] == survivor.complete(**request["body"]).json()["choices"]
        survivor.process.terminate()
        assert survivor.process.wait(60) == 0
        assert not [text for text in ("Traceback", "ERROR", PASSWORD) if text in doomed.log + survivor.log]
