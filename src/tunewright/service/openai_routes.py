"""OpenAI's completion routes, and NVIDIA's deployment routes.

Deployments start nothing. They exist for clients that deploy a model before they chat with it.
"""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field, field_validator

from tunewright.errors import ModelError
from tunewright.inference.chat_messages import GenerateRequest, TextDelta, TokenLogprob
from tunewright.service import openai_schemas
from tunewright.service.api import (
    Conflict,
    Described,
    Document,
    FullName,
    Listing,
    Name,
    Unavailable,
    describe_error,
    equal,
    full_name,
    new_id,
    now,
)
from tunewright.service.container import Services, ServicesDep
from tunewright.service.db import DocumentTable, documents
from tunewright.service.entities import Deleted
from tunewright.service.inference import PendingRequest
from tunewright.service.openai_schemas import ChatRequest, CompletionRequest, OpenAiRoute, ToolCallParser

router = APIRouter(prefix="/v1", tags=["Inference"], route_class=OpenAiRoute)
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
Json = dict[str, Any]
_EVENT_BYTES = 512
deployment_router = APIRouter(prefix="/v1/deployment", tags=["Deployments"])
_LISTING = Listing(
    {f"filter[{name}]": equal(documents.c[name]) for name in ("name", "namespace", "project")},
    {name: documents.c[name] for name in ("created_at", "name")},
)
Named = Annotated[str, Depends(full_name)]


@router.post("/chat/completions")
async def chat(asked: ChatRequest, request: Request, services: ServicesDep) -> Response:
    """Generate the next turn of a conversation, with a target or a finished job's model."""
    return await _answer(asked, request, services)


@router.post("/completions")
async def complete(asked: CompletionRequest, request: Request, services: ServicesDep) -> Response:
    """Continue a text."""
    return await _answer(asked, request, services)


@router.post("/embeddings", status_code=400, response_description="Always refused")
async def embed() -> None:
    raise HTTPException(400, "Tunewright neither trains nor serves embedding models.")


async def _answer(asked: ChatRequest | CompletionRequest, request: Request, services: Services) -> Response:
    resolver = services.model_resolver
    model = await run_in_threadpool(resolver.find, asked.model)
    pending = PendingRequest(lambda: GenerateRequest(files=resolver.files(model), input=asked.to_input()))
    services.inference.submit(pending)

    async def abandon_on_disconnect() -> None:
        """The server also reports a disconnection after the response has been sent, so this always ends."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        await run_in_threadpool(services.inference.abandon, pending)

    request.state.watcher = asyncio.create_task(abandon_on_disconnect())  # the loop keeps only a weak reference
    builder = ResponseBuilder(asked, pending)
    await builder.begin()
    if asked.stream:
        return StreamingResponse(builder.events(), headers=_UNBUFFERED, media_type="text/event-stream")
    return Response(json.dumps(await builder.whole()), media_type="application/json")


@dataclass
class _Choice:
    """One of a request's `n` answers. Its calls and its reason are known once the text has ended."""

    index: int
    parser: ToolCallParser
    offset: int  # of its next token, in characters from the start of a completion's prompt
    calls: list[Json] = field(default_factory=list)
    reason: str | None = None


class ResponseBuilder:
    """Turns the worker's messages into OpenAI's response, either whole or as server-sent events."""

    def __init__(self, request: ChatRequest | CompletionRequest, pending: PendingRequest) -> None:
        self._request, self._pending = request, pending
        self._chat = isinstance(request, ChatRequest)
        if isinstance(request, ChatRequest):
            tools, offset, self._has_logprobs = request.offered_tools, 0, request.logprobs
        else:
            tools, offset, self._has_logprobs = [], len(request.prompt), request.logprobs is not None
        self._choices = [_Choice(index, ToolCallParser(tools), offset) for index in range(request.n)]
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        kind = f"chat.completion{'.chunk' if request.stream else ''}" if self._chat else "text_completion"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": request.model}
        self._usage: Json = {}

    async def begin(self) -> None:
        """Wait until the model has accepted the request, while a failure can still set the HTTP status."""
        if isinstance(first := await self._pending.next(), TextDelta):
            self._head["system_fingerprint"] = first.device

    async def whole(self) -> Json:
        pieces: list[list[TextDelta]] = [[] for _ in self._choices]
        async for delta in self._deltas():
            pieces[delta.choice].append(delta)
        choices = []
        for choice, deltas in zip(self._choices, pieces, strict=True):
            text = "".join(delta.text for delta in deltas)
            said = {"content": text or None, "tool_calls": choice.calls} if choice.calls else {"content": text}
            part = {"message": {"role": "assistant"} | said} if self._chat else {"text": text}
            tokens = [delta.logprob for delta in deltas if delta.logprob]
            choices.append(_choice(choice.index, part, self._logprobs(choice, tokens), choice.reason))
        return self._head | {"choices": choices, "usage": self._usage}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for choice in self._streamed_choices():
                yield self._event({"choices": [choice]})
            if self._request.stream_options.include_usage:
                yield self._event({"choices": [], "usage": self._usage})
            yield "data: [DONE]\n\n"
        except openai_schemas.GenerationError as error:
            yield f"event: error\ndata: {json.dumps(openai_schemas.error_body(error))}\n\n"

    def _event(self, fields: Json) -> str:
        chunk = self._head | fields
        return f"data: {json.dumps(_padded(chunk) if self._request.stream_options.include_obfuscation else chunk)}\n\n"

    async def _streamed_choices(self) -> AsyncIterator[Json]:
        for choice in self._choices if self._chat else ():
            yield _choice(choice.index, {"delta": {"role": "assistant", "content": ""}})
        async for delta in self._deltas():
            if delta.text or delta.logprob:
                part: Json = {"delta": {"content": delta.text}} if self._chat else {"text": delta.text}
                logprobs = self._logprobs(self._choices[delta.choice], [delta.logprob]) if delta.logprob else None
                yield _choice(delta.choice, part, logprobs)
        for choice in self._choices:
            for index, call in enumerate(choice.calls):
                yield _choice(choice.index, {"delta": {"tool_calls": [{"index": index} | call]}})
            yield _choice(choice.index, {"delta": {}} if self._chat else {"text": ""}, reason=choice.reason)

    async def _deltas(self) -> AsyncIterator[TextDelta]:
        """Yield the worker's text without any tool calls, and fill in what is known at the end."""
        while isinstance(message := await self._pending.next(), TextDelta):
            yield message.model_copy(update={"text": self._choices[message.choice].parser.add(message.text)})
        counts = message.model_dump(include={"prompt_tokens", "completion_tokens"})
        self._usage = counts | {"total_tokens": sum(counts.values())}
        for choice, reason in zip(self._choices, message.reasons, strict=True):
            text, calls = choice.parser.finish()
            # Mistral's template takes back only ids of nine letters and digits.
            choice.calls = [{"id": secrets.token_hex(5)[:9], "type": "function", "function": call} for call in calls]
            choice.reason = "tool_calls" if calls and reason == "stop" else reason
            yield TextDelta(text=text, choice=choice.index)

    def _logprobs(self, choice: _Choice, tokens: list[TokenLogprob]) -> Json | None:
        """Describe a choice's next tokens. The two routes have different formats."""
        if not self._has_logprobs:
            return None
        if self._chat:
            content = [_token(one) | {"top_logprobs": list(map(_token, one.likeliest))} for one in tokens]
            return {"content": content, "refusal": None}
        *offsets, choice.offset = accumulate((len(one.token) for one in tokens), initial=choice.offset)
        return {
            "tokens": [one.token for one in tokens],
            "token_logprobs": [one.logprob for one in tokens],
            "top_logprobs": [{top.token: top.logprob for top in reversed([one, *one.likeliest])} for one in tokens],
            "text_offset": offsets,
        }


def _choice(index: int, part: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, **part, "logprobs": logprobs, "finish_reason": reason}


def _token(one: TokenLogprob) -> Json:
    """A token that is only part of a character has no text of its own, and so its bytes are not known."""
    known = "\ufffd" not in one.token
    return {"token": one.token, "logprob": one.logprob, "bytes": list(one.token.encode()) if known else None}


def _padded(chunk: Json) -> Json:
    """Pad an event with random text, which does not compress, so that its size hides its token's length."""
    lacking = -len(json.dumps(chunk | {"obfuscation": ""})) % _EVENT_BYTES
    return chunk | {"obfuscation": secrets.token_urlsafe(lacking)[:lacking]}


class ServedModel(Described):
    """The model to deploy. `nim_deployment` describes a container and may hold keys, so it is not kept."""

    model: FullName
    external_endpoint: None = None

    @field_validator("external_endpoint", mode="before")
    @classmethod
    def _never_called(cls, endpoint: Any) -> None:
        if endpoint is not None:
            raise ValueError("requests are not passed on to other servers")


class DeploymentConfig(ServedModel, Document):
    name: Name = Field(default_factory=lambda: new_id("deployment_config"))


class Deployment(Document):
    name: Name = Field(default_factory=lambda: new_id("model_deployment"))
    config: ServedModel | FullName


_CONFIGS = DocumentTable("deployment config", DeploymentConfig)
_DEPLOYMENTS = DocumentTable("model deployment", Deployment)


@deployment_router.post("/configs")
def create_deployment_config(config: DeploymentConfig, services: ServicesDep) -> Json:
    with services.database.write() as connection:
        return _CONFIGS.add(connection, config).json_body()


@deployment_router.post("/model-deployments")
def create_deployment(deployment: Deployment, request: Request, services: ServicesDep) -> Json:
    """Record a deployment, which is `ready` once its model's files are here. A config given by name is copied."""
    with services.database.write() as connection:
        if _DEPLOYMENTS.find(connection, deployment.full_name):  # NVIDIA's flywheel looks for these words
            raise Conflict(f"This model deployment already exists: {deployment.full_name}.")
        if isinstance(deployment.config, str):
            deployment.config = ServedModel(model=_CONFIGS.get(connection, deployment.config).model)
        _DEPLOYMENTS.add(connection, deployment)
    return _with_status(deployment.json_body(), request, services)


def _with_status(deployment: Json, request: Request, services: Services) -> Json:
    model = deployment["config"]["model"]
    try:
        services.model_resolver.find(model)
        details = {"status": "ready", "description": f"{model} is loaded when it is asked."}
    except (HTTPException, ModelError) as error:
        later = isinstance(error, Conflict | Unavailable)
        details = {"status": "pending" if later else "failed", "description": describe_error(error)}
    url, ready = str(request.base_url).rstrip("/"), details["status"] == "ready"
    return deployment | {"models": [model], "url": url, "deployed": ready, "status_details": details}


def _add_routes(path: str, word: str, stored: DocumentTable[Any], show: Callable[..., Json]) -> None:
    """Add the routes that list, get and delete one kind of object. `show` turns a stored one into its reply."""

    @deployment_router.get(path, name=f"list_{word}s", openapi_extra=_LISTING.openapi)
    def list_page(request: Request, services: ServicesDep) -> Json:
        with services.database.read() as connection:
            page = stored.page(connection, _LISTING.parse(request))
        return page | {"data": [show(body, request, services) for body in page["data"]]}

    @deployment_router.get(path + "/{namespace}/{name}", name=f"get_{word}")
    def get(name: Named, request: Request, services: ServicesDep) -> Json:
        with services.database.read() as connection:
            found = stored.get(connection, name)
        return show(found.json_body(), request, services)

    @deployment_router.delete(path + "/{namespace}/{name}", name=f"delete_{word}")
    def delete(name: Named, services: ServicesDep) -> Deleted:
        with services.database.write() as connection:
            stored.remove(connection, name)
        return Deleted(id=name, message=f"The {stored.kind} is deleted.", deleted_at=now())


_add_routes("/configs", "deployment_config", _CONFIGS, lambda config, request, services: config)
_add_routes("/model-deployments", "deployment", _DEPLOYMENTS, _with_status)
