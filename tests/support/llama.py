"""Real llama.cpp and Ollama, on loopback, with homes of their own and their cloud features off."""

import os
import shlex
import subprocess
from contextlib import contextmanager, suppress

import httpx2

from support.cluster import wait_for
from support.outside import ROOT, absent
from support.postgres import free_port
from support.service import Client

FOLDER = ROOT / ".venv/llama"
CHECKOUT = FOLDER / "llama.cpp"


def variables(home):
    """What both programs need in their environment. Threads that wait for one another are slow on a busy machine."""
    if not CHECKOUT.exists():
        absent("llama.cpp and Ollama are absent. With micromamba, run `make .venv/llama/installed`.")
    path = f"{FOLDER}/llama/bin:{FOLDER}/ollama/bin:{os.environ['PATH']}"
    return {"PATH": path, "LLAMA_CACHE": str(home), "LLAMA_OFFLINE": "1", "LLAMA_ARG_THREADS": "1"}


@contextmanager
def _serving(command, home, port, health, environment):
    def is_ready():
        with suppress(httpx2.TransportError):
            return client.get(health).is_success

    home.mkdir(exist_ok=True)
    log, environment = home / "server.log", environment | {"HOME": str(home)}
    with (
        log.open("w") as stream,
        subprocess.Popen(command, stdout=stream, stderr=stream, env=environment) as process,
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        try:
            wait_for(lambda: process.poll() is not None or is_ready(), pause=0.05)
            assert process.poll() is None, log.read_text()[-3000:]
            client.environment = environment
            yield client
        finally:
            process.terminate()


def llama_server(command, home):
    """Runs the command that an export gave."""
    address = ["--host", "127.0.0.1", "--port", str(port := free_port())]
    return _serving([*shlex.split(command), *address], home, port, "/health", variables(home))


def ollama(home):
    own = {"OLLAMA_HOST": f"127.0.0.1:{(port := free_port())}", "OLLAMA_NO_CLOUD": "1"}
    return _serving(["ollama", "serve"], home, port, "/api/version", variables(home) | own)


def create(server, name, modelfile):
    command = ["ollama", "create", name, "--file", modelfile]
    result = subprocess.run(command, env=server.environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-1000:]


def post(server, route, **body):
    reply = server.post(route, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def ollama_chat(server, name, messages, most=16, **body):
    options = {"num_predict": most, "num_thread": 1}
    return post(server, "/api/chat", model=name, messages=messages, stream=False, options=options, **body)


def ollama_prompt(server, name, messages):
    return ollama_chat(server, name, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns
