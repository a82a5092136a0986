import pytest

from headway.store import batches, files, lines, workers


@pytest.fixture
def queued(store):
    """Makes a running batch. Each line is given as its priority, or None."""

    def create(db, priorities, priority, owner):
        file = files.complete(db, files.begin(db, "team", "batch", "in.jsonl", 0, None), 3600)
        facts = {"endpoint": "/v1/completions", "completion_window": "24h", "model": "m", "model_version": "v"}
        limits = {"priority": priority, "best_priority": -100, "output_lifetime_s": 3600}
        new = batches.NewBatch(owner=owner, adapters=[], input_file_id=file.id, metadata=None, **facts, **limits)
        batch = batches.create(db, new, 86_400, None)
        for worker in ("validator", "a", "b"):
            workers.renew(db, worker)
        assert batches.claim_for_validation(db, batch.id, "validator")
        rows = [
            lines.NewLine(n, own, b"", 10, 1, f"id{n}", f"c{n}", b"0123456789") for n, own in enumerate(priorities, 1)
        ]
        lines.add(db, batch.id, "validator", rows)
        batches.start(db, batch.id, "validator", len(rows), 10 * len(rows), [])
        return batches.find(db, batch.id, None)

    return lambda priorities, priority=10, owner="team": store.write(create, priorities, priority, owner)
