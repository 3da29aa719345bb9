"""A real PostgreSQL on a free port."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.processes import free_address, tool, wait_until


class Postgres:
    def __init__(self):
        self._address, self._names = free_address(), itertools.count()
        self.url = f"postgresql://warmlane@{self._address}/postgres"

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="warmlane-postgres-"))
        self._options = {"cwd": self._folder}
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self._folder, "nobody")
            self._options["user"] = "nobody"
        command = [tool("initdb"), "--username=warmlane", "--auth=trust", "--no-sync", "-EUTF8"]
        subprocess.run([*command, "data"], check=True, capture_output=True, **self._options)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        host, port = self._address.split(":")
        command = [tool("postgres"), "-D", "data", "-h", host, "-p", port, "-k", ""]
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, **self._options)
        wait_until(self._answers)

    def stop(self):
        """As in a crash, it writes no checkpoint and its clients lose their connections."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def signal_all(self, number):
        """Each connection has a process of its own."""
        server = psutil.Process(self.process.pid)
        for process in [server, *server.children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def new_database(self):
        self.query(f"CREATE DATABASE {(name := f'ledger{next(self._names)}')}")
        return f"postgresql://warmlane@{self._address}/{name}"

    def query(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _answers(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError):
            return self.query("SELECT 1")
