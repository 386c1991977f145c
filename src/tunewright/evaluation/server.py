"""Answers from an OpenAI-compatible server, such as vLLM."""

import base64
import io
import json
import os
import re
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from tunewright.data.conversation import Conversation
from tunewright.data.images import open_image
from tunewright.errors import RunError, SpecError
from tunewright.inference.generation import Answer

_URL = re.compile(r"(?P<origin>https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?)(?P<path>/[\w./~%-]*)?", re.ASCII)
_PAUSES = (1, 4, 0)  # seconds after each failed try
_TIMEOUT = 1800  # a loaded server queues requests


class Server:
    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise SpecError("--url must look like http://localhost:8000/v1. A key belongs in OPENAI_API_KEY.")
        path = (parts["path"] or "").rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = f"{parts['origin']}{path}/chat/completions"
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()

    def answer(self, model: str, prompt: Conversation, template_args: dict[str, Any], max_new_tokens: int) -> Answer:
        body = {"model": model, "messages": _wire_messages(prompt), "max_tokens": max_new_tokens, "temperature": 0}
        extras = {"chat_template_kwargs": template_args, "tools": prompt.tools}
        reply = self._post(body | {key: value for key, value in extras.items() if value})
        try:
            choice = json.loads(reply)["choices"][0]
            if choice.get("finish_reason") in ("abort", "error"):
                raise RunError(f"{self.url} gave up on an answer. Those so far are kept; run the command again.")
            return Answer(choice["message"].get("content") or "", choice.get("finish_reason") != "length")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RunError(f"{self.url} did not reply with a chat completion: {self._shown(reply)}") from None

    def _post(self, body: dict[str, Any]) -> bytes:
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        for pause in _PAUSES:
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                    return response.read()
            except urllib.error.HTTPError as error:
                cause = f"status {error.code}: {self._shown(error.read())}"
                if error.code < 500 and error.code != 429:
                    break
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error))
            except ValueError:  # its message would quote the key
                raise SpecError("OPENAI_API_KEY holds a character that cannot be sent in a header.") from None
            time.sleep(pause)
        raise RunError(f"{self.url} gave no answer ({cause}). The answers so far are kept; run the command again.")

    def _shown(self, reply: bytes) -> str:
        text = reply.decode(errors="replace")
        return (text.replace(self._key, "***") if self._key else text)[:300]


def _wire_messages(prompt: Conversation) -> list[dict[str, Any]]:
    """Images travel inline, as training saw them, since the server may not share our disk."""
    images, messages = iter(prompt.images), []
    for message in prompt.messages:
        wire = dict(message)
        if isinstance(message["content"], list):
            wire["content"] = [part if "text" in part else _image_part(next(images)) for part in message["content"]]
        if "tool_calls" in message:
            wire["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        messages.append(wire)
    return messages


def _image_part(place: str) -> dict[str, Any]:
    open_image(place).save(png := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }
