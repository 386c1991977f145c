"""Evaluating through an OpenAI-compatible server: transformers' real one, and a scripted one for failures."""

import base64
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data.conversation import Conversation
from tunewright.errors import RunError, SpecError
from tunewright.evaluation.backends import ChatClient

from support.outside import SMOL_LM, hub_model
from support.videos import video_row, write_video

KEY = "sk-secret-123"


def test_a_real_server_gives_our_engines_answers(tmp_path):
    model = str(hub_model(SMOL_LM, weights=True))
    rows = [chat_row("What is 2 + 2? Be brief.", "4"), chat_row("Write a long story about a bank.", "The end")]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    process = subprocess.Popen([sys.executable, "-m", "transformers.cli.transformers", "serve", model, *options])
    try:
        ours = tunewright.evaluate(
            tunewright.Spec().updated({"model.path": model, "train.device": "cpu"}),
            file,
            out=tmp_path / "ours",
            max_new_tokens=24,
        )
        for _ in range(1200):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0 or process.poll() is not None:
                    break
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}"
        theirs = tunewright.evaluate(model, file, out=tmp_path / "theirs", max_new_tokens=24, url=url, batch_size=1)
    finally:
        process.kill()
        process.wait()
    assert theirs["rows"] == ours["rows"] and theirs["all"]["model"]["cut_off"] == 0.5


@pytest.fixture
def scripted(monkeypatch):
    """A server's URL, the requests that it got, and statuses for it to fail with before it answers."""
    requests, failures = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers, body))
            status, text = failures.pop(0) if failures else 200, {"old": "1", "new": "so</think>2"}[body["model"]]
            reply = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
            self.send_response(status)
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(reply if status == 200 else {"error": f"bad key {KEY}"}).encode())

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever).start()
        yield f"http://127.0.0.1:{listener.server_port}/v1/", requests, failures
        listener.shutdown()


def test_images_retries_and_the_key(scripted, image_file, tmp_path):
    url, requests, failures = scripted
    file = write_rows(tmp_path / "rows.jsonl", [chat_row("Q", "2", str(image_file.parent / "0.png"))])
    options = {"out": tmp_path / "eval", "url": url, "served_base": "old"}
    failures += [503, 429, 200, 401]
    with pytest.raises(RunError, match=r"status 401.*bad key \*\*\*"):
        tunewright.evaluate("new", file, **options)
    assert tunewright.evaluate("new", file, **options)["all"]["fixed"] == 1

    assert [body["model"] for *_, body in requests] == ["old", "old", "old", "new", "new"]
    path, headers, body = requests[0]
    assert (path, headers["Authorization"], body["temperature"]) == ("/v1/chat/completions", f"Bearer {KEY}", 0)
    assert body["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert len(body["messages"]) == 1 and not any(KEY in kept.read_text() for kept in (tmp_path / "eval").iterdir())


def test_a_video_is_sent_whole(scripted, tmp_path):
    (url, requests, _), video = scripted, write_video(tmp_path / "a.mp4")
    file = write_rows(tmp_path / "rows.jsonl", [video_row("Q", "2", video)])
    tunewright.evaluate("new", file, out=tmp_path / "eval", url=url)
    sent = requests[0][2]["messages"][0]["content"][0]["video_url"]["url"]
    assert base64.b64decode(sent.removeprefix("data:video/mp4;base64,")) == video.read_bytes()


def ask(url, text="Q"):
    return ChatClient(url).complete(
        "old", Conversation([{"role": "user", "content": text}], None, (), frozenset()), {}, 9
    )


@pytest.mark.parametrize("key", [KEY, ""])
def test_the_key_is_the_only_variable_that_is_sent(scripted, monkeypatch, key):
    url, requests, _ = scripted
    monkeypatch.setenv("OPENAI_API_KEY", key)
    for name in ("ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: ambient\nAuthorization: Bearer ambient")
    assert ask(url).text == "1" and "ambient" not in f"{requests[0][0]}{requests[0][1]}"
    assert requests[0][1]["Authorization"] == (f"Bearer {key}" if key else None)


def test_a_redirect_is_not_followed(scripted):
    url, requests, failures = scripted
    failures.append(307)
    with pytest.raises(RunError, match="status 307"):
        ask(url)
    assert len(requests) == 1


def test_a_server_that_is_down_is_named(monkeypatch):
    monkeypatch.setattr("tunewright.evaluation.backends._RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=r"/v1/chat/completions gave no answer .*refused"):
            ask(f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize("ending", ["\nmore", "\N{EN DASH}"])
def test_a_key_that_cannot_be_sent_is_refused_without_being_shown(scripted, monkeypatch, ending):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + ending)
    with pytest.raises(SpecError, match="cannot be sent") as refusal:
        ask(scripted[0])
    assert KEY not in str(refusal.value)


def test_half_a_surrogate_pair_does_not_end_the_evaluation(scripted, tmp_path):
    rows = [json.dumps(chat_row(text, "1")) for text in ("Q", "Q \ud83d")]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    result = tunewright.evaluate("old", file, out=tmp_path / "eval", url=scripted[0], max_skipped=0.5)
    assert result["all"]["rows"] + len(result["skipped"]) == 2


@pytest.mark.parametrize(
    "url", ["127.0.0.1:8000", "file:///v1", "http://[::1:8000/v1", f"http://me:{KEY}@127.0.0.1/v1"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(SpecError, match="must look like") as refusal:
        ChatClient(url)
    assert KEY not in str(refusal.value)
