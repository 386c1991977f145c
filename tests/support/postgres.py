"""A real PostgreSQL, and a real PgBouncer, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from support.cluster import wait_for
from support.outside import absent

_POOLER = """
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


_given_ports = set()


def free_port():
    """The kernel may name a port again while the server that got it has yet to start."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self.port = programs, folder, free_port()
        self._user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "--wait", "--log", self._folder / "log", "--options", options, "start")

    def stop(self):
        self._run("pg_ctl", "--mode=immediate", "stop")

    def new_database(self):
        import psycopg  # only now, since the GPU tests serve without it

        name, server = f"test_{uuid.uuid4().hex}", f"postgresql://test:hidden-password@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata", self._folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def postgres():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        absent("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(found).parent, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def pgbouncer(server):
    """Yields the URL of a new database, through a pool in transaction mode that hands its connections round."""
    if not (program := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
        absent("PgBouncer is not installed")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text('"test" "hidden-password"\n')
        (folder / "pool.ini").write_text(_POOLER.format(server=server.port, port=(port := free_port()), folder=folder))
        command, log = [program, folder / "pool.ini"], folder / "log"
        with log.open("w") as stream, subprocess.Popen(command, user=server._user, stderr=stream) as process:
            try:
                wait_for(lambda: "process up" in log.read_text() or process.poll() is not None, 30, 0.02)
                assert process.poll() is None, log.read_text()
                yield server.new_database().replace(f":{server.port}/", f":{port}/")
            finally:
                process.kill()
