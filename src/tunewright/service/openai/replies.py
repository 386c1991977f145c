"""An answer in OpenAI's forms: whole, or as server-sent events."""

import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from tunewright.inference.orders import End, Piece, Refusal
from tunewright.service.openai import errors
from tunewright.service.openai.asking import ChatRequest, CompletionRequest
from tunewright.service.openai.inference import Ticket
from tunewright.service.openai.tool_calls import Sieve

Json = dict[str, Any]

_EVENT_BYTES = 512


class Reply:
    def __init__(self, request: ChatRequest | CompletionRequest, ticket: Ticket) -> None:
        self._request, self._ticket, self._chat = request, ticket, isinstance(request, ChatRequest)
        self._sieve = Sieve(request.offered if isinstance(request, ChatRequest) else [])
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        kind = f"chat.completion{'.chunk' if request.stream else ''}" if self._chat else "text_completion"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": request.model}
        self._calls: list[Json] = []  # these three are known once the text has ended
        self._reason = ""
        self._usage: Json = {}

    async def begin(self) -> None:
        """Wait until the model has taken the request, while a refusal can still have a status of its own."""
        if isinstance(first := await self._next(), Piece):
            self._head["system_fingerprint"] = first.device

    async def whole(self) -> Json:
        text = "".join([piece async for piece in self._text()])
        said = {"content": text or None, "tool_calls": self._calls} if self._calls else {"content": text}
        part = {"message": {"role": "assistant"} | said} if self._chat else {"text": text}
        return self._with_choice(part, self._reason) | {"usage": self._usage}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                padded = _padded(chunk) if self._request.stream_options.include_obfuscation else chunk
                yield f"data: {json.dumps(padded)}\n\n"
            yield "data: [DONE]\n\n"
        except errors.Refused as error:
            yield f"event: error\ndata: {json.dumps(errors.body(error))}\n\n"

    async def _chunks(self) -> AsyncIterator[Json]:
        if self._chat:
            yield self._with_choice({"delta": {"role": "assistant", "content": ""}})
        async for text in self._text():
            if text:
                yield self._with_choice({"delta": {"content": text}} if self._chat else {"text": text})
        for index, call in enumerate(self._calls):
            yield self._with_choice({"delta": {"tool_calls": [{"index": index} | call]}})
        yield self._with_choice({"delta": {}} if self._chat else {"text": ""}, self._reason)
        if self._request.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage}

    async def _text(self) -> AsyncIterator[str]:
        while isinstance(report := await self._next(), Piece):
            yield self._sieve.add(report.text)
        text, calls = self._sieve.finish()
        # Mistral's template takes back only ids of nine letters and digits.
        self._calls = [{"id": secrets.token_hex(5)[:9], "type": "function", "function": call} for call in calls]
        self._reason = "tool_calls" if calls and report.reason == "stop" else report.reason
        counts = report.model_dump(include={"prompt_tokens", "completion_tokens"})
        self._usage = counts | {"total_tokens": sum(counts.values())}
        yield text

    async def _next(self) -> Piece | End:
        if isinstance(report := await self._ticket.next(), Refusal):
            raise errors.Refused(report)
        return report

    def _with_choice(self, part: Json, reason: str | None = None) -> Json:
        return self._head | {"choices": [{"index": 0, **part, "logprobs": None, "finish_reason": reason}]}


def _padded(chunk: Json) -> Json:
    """So that an event's size does not show the length of its token. Random text stays long when it is compressed."""
    lacking = -len(json.dumps(chunk | {"obfuscation": ""})) % _EVENT_BYTES
    return chunk | {"obfuscation": secrets.token_urlsafe(lacking)[:lacking]}
