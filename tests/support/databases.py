"""Stores for tests, and a real PostgreSQL server on a free loopback port."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from serving import wait_until

from headway.store.database import Store
from headway.store.location import database_url_of

PASSWORD = "pw-SECRET-7f3a"


def open_store(url, max_bytes=1 << 30):
    return contextlib.closing(Store(database_url_of(None, url), max_bytes))


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._data = programs, folder / "data"
        self._as_user = {"cwd": folder} | ({"user": "nobody"} if os.geteuid() == 0 else {})  # it won't run as root
        if "user" in self._as_user:
            shutil.chown(folder, "nobody")
        (folder / "password").write_text(PASSWORD)
        settings = ["-U", "headway", "-A", "password", "--pwfile", folder / "password", "-E", "UTF8", "--no-locale"]
        command = [programs / "initdb", "--no-sync", "-D", self._data, *settings]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._as_user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._url = f"postgresql://headway:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        self._numbers = itertools.count()

    def start(self):
        command = [
            self._programs / "postgres",
            "-D",
            self._data,
            "-h",
            "127.0.0.1",
            "-p",
            str(self._port),
            "-k",
            "",
            "-F",
        ]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as_user)
        wait_until(self._is_ready, timeout_s=60)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # without waiting for clients
        self._process.wait()

    def new_database(self):
        """Its URL. It is really a schema, which is far quicker to make and to remove."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self._url) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self._url}?options=-csearch_path%3D{name}"

    def _is_ready(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url):
            return True


@contextlib.contextmanager
def running_postgres():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(initdb).resolve().parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
