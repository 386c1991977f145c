"""The service on a real port: in a thread of this process, or as the command that users run."""

import os
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager

import httpx2
import uvicorn

from tunewright.service.app import make_app
from tunewright.service.server import Settings

from support.cluster import wait_for
from support.outside import COMMAND, command_after
from support.postgres import free_port

NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # these servers speak plain HTTP, and loading them is slow


class Client(httpx2.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, timeout=120, verify=NO_AUTHORITIES, **options)
        self.url = url


@contextmanager
def serving(home, **options):
    """Yields a client. Its `services` are the server's own."""
    settings = Settings(home=home, **{"port": free_port()} | options)
    app = make_app(settings)
    server = uvicorn.Server(uvicorn.Config(app, port=settings.port, log_level="warning", ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started or not thread.is_alive(), pause=0.01)
        with Client(f"http://127.0.0.1:{settings.port}") as client:
            client.services = app.state.services
            yield client
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def served(home, *flags, before=(), prelude=None, **variables):
    """Yields a client, with the server's `process` and the path of its `log`."""
    log = home.with_name(f"{home.name}-{free_port()}.log")
    command = [
        *(command_after(prelude) if prelude else COMMAND),
        *before,
        "serve",
        "--home",
        home,
        "--port",
        "0",
        *flags,
    ]
    with (
        log.open("w") as stream,
        subprocess.Popen(command, stdout=stream, stderr=stream, env=os.environ | variables) as process,
    ):
        try:
            wait_for(lambda: "http://" in log.read_text() or process.poll() is not None, pause=0.05)
            assert process.poll() is None, log.read_text()
            with Client(re.search(r"http://[\d.]+:\d+", log.read_text())[0]) as client:
                client.process, client.log = process, log
                yield client
        finally:
            process.terminate()
