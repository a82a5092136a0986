"""Stores that earlier schemas wrote must open whole. Folders in tests/store/ hold them, and are never edited.

Each has SQLite's own file, pg_dump's output, and what the routes answered when they were written. They hold a completed
batch, a failed one, one that was running and one that hadn't been validated.
"""

import gzip
import json
import time
from pathlib import Path

import psycopg
import pytest

from headway.api.generation import adapter

FOLDERS = sorted((Path(__file__).parents[2] / "store").glob("schema_*"))


def restore(folder, database_url):
    if database_url.startswith("sqlite"):
        (path := Path(database_url.removeprefix("sqlite:///"))).parent.mkdir()
        path.write_bytes(gzip.decompress((folder / "sqlite.db.gz").read_bytes()))
    else:
        with psycopg.connect(database_url) as connection:
            connection.execute((folder / "postgresql.sql").read_bytes())
    return json.loads((folder / f"{database_url.partition(':')[0]}.json").read_text())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
async def test_an_earlier_store_opens_and_its_batches_go_on(folder, database_url, store, start_server, monkeypatch):
    then = restore(folder, database_url)
    monkeypatch.setattr(time, "time", lambda: then["written_at"])
    monkeypatch.setattr(adapter, "model_version", lambda *_: then["model_version"])
    server = await start_server(store)
    ann = server.client("ann")
    day = then["replies"]["/usage"][0]["day"]
    for path, expected in then["replies"].items():
        reply = await ann.http.get(path, params={"start": day, "end": day})
        if path.endswith("/content"):
            assert reply.text == expected
        else:  # a later release may add fields
            assert all(old.items() <= new.items() for old, new in zip(expected, reply.json()["data"], strict=True))
    unvalidated, running, *_ = (await ann.batches.list()).data
    assert (unvalidated.status, running.status) == ("validating", "in_progress")
    async with server.working():
        for batch, names in ((unvalidated, ["later"]), (running, ["first", *"01234"])):
            assert [each["custom_id"] for each in await ann.read((await ann.wait(batch)).output_file_id)] == names
