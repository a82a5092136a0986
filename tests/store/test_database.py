import asyncio
import shutil
import stat
import threading
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from databases import PASSWORD, open_store
from sqlalchemy import text

from headway.errors import StartupError, StoreError, StoreFullError
from headway.store import database, files, space, tables
from headway.store.location import database_url_of


async def add_file(store, size_bytes):
    id = await store.grow(files.begin, "", "batch", "in.jsonl", size_bytes, None)
    for number in range(size_bytes >> 18):
        await store.grow(files.add_uploaded_piece, id, number, bytes([number]) * (1 << 18))
    return await store.write(files.complete, id, 3600)


async def test_the_migrations_lead_to_the_schema_that_the_code_uses(store):
    def differences(db):
        return compare_metadata(MigrationContext.configure(db, opts={"version_table": "headway_schema"}), tables.schema)

    assert await store.read(differences) == []


async def test_servers_may_all_start_on_an_empty_database_at_once(database_url):
    with open_store(database_url) as first, open_store(database_url) as second, open_store(database_url) as third:
        await asyncio.gather(*(add_file(each, 0) for each in (first, second, third)))
        assert await first.read(space.used_bytes) == 3 * space.ROW_BYTES


async def test_a_newer_releases_store_is_refused_and_left_alone(store, database_url):
    await store.write(lambda db: db.execute(text("UPDATE headway_schema SET version_num = '9999'")))
    with open_store(database_url) as older, pytest.raises(StoreError, match="newer Headway"):
        await older.read(space.used_bytes)
    assert await store.read(lambda db: db.scalar(text("SELECT version_num FROM headway_schema"))) == "9999"


async def test_calls_run_off_the_loop_and_a_hanging_one_is_given_up(store, monkeypatch):
    await store.read(space.used_bytes)
    monkeypatch.setattr(database, "TIMEOUT_S", 0.05)
    goes_on = threading.Event()
    with pytest.raises(StoreError):
        await store.write(lambda db: goes_on.wait(60))
    goes_on.set()
    assert not store.is_up


async def test_a_deleted_file_frees_its_room_at_once_and_its_rows_when_purged(store):
    file, kept = await add_file(store, 2 << 20), await add_file(store, 1 << 18)
    await store.write(files.discard, file.id)
    assert await store.read(space.used_bytes) == space.ROW_BYTES + (1 << 18)
    while await store.write(files.purge_some):
        pass
    owners = text("SELECT file_id FROM file_chunks UNION ALL SELECT id FROM files")
    assert await store.read(lambda db: list(db.scalars(owners))) == [kept.id, kept.id]


async def test_sqlites_file_is_private_made_at_first_use_and_shrinks(tmp_path):
    path = tmp_path / "a?b#c%41" / "headway.db"
    with closing(database.Store(database_url_of(path.parent, None), 1 << 30)) as store:
        assert not await store.exists()
        assert not path.parent.exists()
        await store.write(files.discard, (await add_file(store, 8 << 20)).id)
        while await store.write(files.purge_some):
            pass
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.stat().st_size < 1 << 20


async def test_the_last_of_the_disk_is_kept_for_deleting(tmp_path, monkeypatch):
    with open_store(f"sqlite:///{tmp_path}/headway.db") as store:
        file = await add_file(store, 1 << 18)
        nearly_full = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        for attempt in (store.require_room(1, "It"), add_file(store, 1 << 18)):
            with pytest.raises(StoreFullError):
                await attempt
        await store.write(files.discard, file.id)
        assert await store.write(files.purge_some)


async def test_a_folder_that_cant_be_made_or_a_foreign_file_is_named_in_the_log_once(tmp_path, caplog):
    (tmp_path / "file").write_text("These are someone's notes. " * 50)
    for name, cause in (("file/headway.db", "File exists"), ("file", "not a database")):
        with open_store(f"sqlite:///{tmp_path}/{name}") as store:
            for _ in range(2):
                with pytest.raises(StoreError, match="can't be reached or written"):
                    await store.read(space.used_bytes)
        assert caplog.text.count(cause) == 1
    assert (tmp_path / "file").read_text().startswith("These are")


async def test_postgresql_may_be_down_at_first_and_restart_later(postgres, caplog):
    with open_store(postgres.new_database()) as store:
        for count in (1, 2):
            postgres.stop()
            with pytest.raises(StoreError):
                await add_file(store, 0)
            postgres.start()
            await add_file(store, 0)
            assert await store.read(space.used_bytes) == count * space.ROW_BYTES
    assert "Connection refused" in caplog.text
    assert PASSWORD not in caplog.text


async def test_a_wrong_password_is_reported_without_being_quoted(postgres, caplog):
    with open_store(postgres.new_database().replace(PASSWORD, "wrong-SECRET")) as store, pytest.raises(StoreError):
        await store.read(space.used_bytes)
    assert "password authentication failed" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(
    "url",
    ["", "SECRET", "mysql://u:SECRET@h/d", "postgresql://u:p@SECRET@h/d", "postgresql://u:SECRET/d", "sqlite://"],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--database-url must be") as refusal:
        database_url_of(None, url)
    assert "SECRET" not in str(refusal.value)


def test_the_default_is_in_the_users_state_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert database_url_of(None, None).database == f"{tmp_path}/headway/headway.db"
    assert database_url_of(tmp_path, "none") is None
