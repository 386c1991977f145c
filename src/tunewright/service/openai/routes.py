"""OpenAI's routes."""

import asyncio
import json
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from tunewright.inference.orders import Order
from tunewright.service.openai.asking import ChatRequest, CompletionRequest
from tunewright.service.openai.errors import OpenAiRoute
from tunewright.service.openai.inference import Inference, Ticket
from tunewright.service.openai.library import Library
from tunewright.service.openai.replies import Reply
from tunewright.service.parts import part

router = APIRouter(prefix="/v1", tags=["Inference"], route_class=OpenAiRoute)

TheInference = Annotated[Inference, part(Inference)]
TheLibrary = Annotated[Library, part(Library)]

_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_watchers = set[asyncio.Task[None]]()  # the loop keeps only weak references to its tasks


@router.post("/chat/completions")
async def chat(asked: ChatRequest, request: Request, library: TheLibrary, inference: TheInference) -> Response:
    """The next turn of a conversation, from a target or a finished job's model."""
    return await _answer(asked, request, library, inference)


@router.post("/completions")
async def complete(
    asked: CompletionRequest, request: Request, library: TheLibrary, inference: TheInference
) -> Response:
    """The continuation of a text."""
    return await _answer(asked, request, library, inference)


@router.post("/embeddings", status_code=400, response_description="Always refused")
async def embed() -> None:
    raise HTTPException(400, "Tunewright neither trains nor serves embedding models.")


async def _answer(
    asked: ChatRequest | CompletionRequest, request: Request, library: Library, inference: Inference
) -> Response:
    found = await run_in_threadpool(library.find, asked.model)
    ticket = Ticket(lambda: Order(files=library.files(found), question=asked.question()))
    inference.submit(ticket)

    async def watch() -> None:
        """The server also reports a disconnection when the reply has been sent."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        inference.abandon(ticket)

    _watchers.add(watcher := asyncio.create_task(watch()))
    watcher.add_done_callback(_watchers.discard)
    await (reply := Reply(asked, ticket)).begin()
    if asked.stream:
        return StreamingResponse(reply.events(), headers=_UNBUFFERED, media_type="text/event-stream")
    return Response(json.dumps(await reply.whole()), media_type="application/json")
