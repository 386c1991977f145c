"""The two backends that answer an evaluation's questions: our own engine, and an OpenAI-compatible server.

Both have the same interface. `prepare` checks a question, sets its token limit and returns a cache key for its prompt.
`identity` returns what else decides the answers of one role, "base" or "model", and `answer` generates them.
"""

import base64
import hashlib
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.config.spec import WeightFormat
from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.conversation import Conversation
from tunewright.data.encoder import Encoder, Example
from tunewright.data.images import image_bytes, is_video, open_image, open_images, sized_digest
from tunewright.data.questions import Question
from tunewright.errors import DataError, ModelError, RunError, SpecError
from tunewright.inference.engine import Answer, Engine

_URL = re.compile(r"(?P<origin>https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?)(?P<path>/[\w./~%-]*)?", re.ASCII)
_ROUTE = "/chat/completions"
_TIMEOUT_SECONDS = 1800  # a busy server queues requests
_RETRIES = 3
_RUN_AGAIN = "The answers so far are kept; run the command again."

DEFAULT_MAX_NEW_TOKENS = 512
_HEADROOM = 1.5  # a right answer may be longer than its reference
Asked = tuple[str, Question]  # a role, and a question for it


def cache_key(*parts: object) -> str:
    """Hash everything that decides an answer, so that a changed model, row or limit never gets a stale one."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class LocalBackend:
    """Generates answers in this process. For a run, both its base and the tuned model answer."""

    def __init__(self, engine: Engine, max_new_tokens: int | None, default_limit: int) -> None:
        self._engine, self._max_new_tokens, self._default_limit = engine, max_new_tokens, default_limit
        self._encoder = engine.encoder  # which is opened before several threads prepare questions
        self.weight_format: WeightFormat | None = None  # set before any answer is looked up
        self._prompts: dict[Question, Example] = {}
        self.limits: dict[Question, int] = {}
        self.roles = ["base", "model"] if engine.trained else ["model"]

    def prepare(self, question: Question) -> str:
        prompt = self._prompts[question] = self._engine.encode(question.prompt, question.style)
        limit = token_limit(question, self._max_new_tokens, self._encoder, len(prompt), self._default_limit)
        self.limits[question] = limit
        return cache_key(prompt.ids.tolist(), prompt.image_digest)

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its answer may have."""
        return max(len(self._prompts[question]) + limit for question, limit in self.limits.items())

    def identity(self, role: str) -> object:
        return self._engine.base_identity, self.weight_format

    def answer(self, asked: Sequence[Asked]) -> Iterator[tuple[Asked, Answer]]:
        groups = defaultdict(list)
        for role, question in asked:
            is_later = role == "model" and not self._engine.shares_weights  # its weights replace the base's
            groups[is_later, self.limits[question]].append((role, question))
        for (_, limit), group in sorted(groups.items(), key=lambda item: (item[0][0], -item[0][1])):
            prompts, tuned = [self._prompts[question] for _, question in group], [role == "model" for role, _ in group]
            for index, answer in self._engine.answer(prompts, limit, tuned=tuned):
                yield group[index], answer


class ServerBackend:
    """Requests answers from a server. The engine supplies only settings and a tokenizer, and loads no weights."""

    def __init__(
        self, engine: Engine, max_new_tokens: int | None, default_limit: int, url: str, model: str, base: str | None
    ) -> None:
        self._engine, self._max_new_tokens, self._default_limit = engine, max_new_tokens, default_limit
        self._client = ChatClient(url)
        self._names = {"base": base, "model": model} if base else {"model": model}
        self.limits: dict[Question, int] = {}
        self.roles = list(self._names)

    def prepare(self, question: Question) -> str:
        if (prompt := question.prompt).plain:
            raise DataError("data.prompt_template joins it as plain text, and a server is only asked in chat")
        self.limits[question] = token_limit(question, self._max_new_tokens, self._encoder, default=self._default_limit)
        pixels = sized_digest(open_images(prompt.images))
        return cache_key(prompt.messages, prompt.tools, pixels, self._template_args(question))

    def identity(self, role: str) -> object:
        return self._client.url, self._names[role]

    def answer(self, asked: Sequence[Asked]) -> Iterator[tuple[Asked, Answer]]:
        """A server may hold one model at a time, so the roles take turns."""
        for role in self.roles:
            yield from self._answer(role, [question for own, question in asked if own == role])

    def _answer(self, role: str, questions: Sequence[Question]) -> Iterator[tuple[Asked, Answer]]:
        pool, requests = ThreadPoolExecutor(self._engine.batch_size), {}
        try:
            for question in questions:
                arguments = self._names[role], question.prompt, self._template_args(question), self.limits[question]
                requests[pool.submit(self._client.complete, *arguments)] = role, question
            for request in as_completed(requests):
                yield requests[request], request.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _encoder(self) -> Encoder | None:
        """The encoder of a model in a local folder. A server's name for its model need not exist on the hub."""
        with suppress(ModelError):
            return self._engine.encoder if Path(self._engine.spec.model.path).expanduser().is_dir() else None
        return None

    def _template_args(self, question: Question) -> dict[str, Any]:
        return self._engine.spec.data.template_args | self._engine.template_args(question.style)


class ChatClient:
    """Requests greedy chat completions with the `openai` package, which retries transient failures."""

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise SpecError("--url must look like http://localhost:8000/v1. A key belongs in OPENAI_API_KEY.")
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SpecError("OPENAI_API_KEY holds a character that cannot be sent in a header.")
        base_url = parts["origin"] + ((parts["path"] or "").rstrip("/").removesuffix(_ROUTE) or "/v1")
        self.url = base_url + _ROUTE

        import openai  # it is slow to import, and only --url needs it

        # A redirect would take the key to another address.
        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._set_headers]})
        self._openai = openai.OpenAI(
            base_url=base_url, api_key="unused", timeout=_TIMEOUT_SECONDS, max_retries=_RETRIES, http_client=http
        )

    def complete(self, model: str, prompt: Conversation, template_args: dict[str, Any], max_tokens: int) -> Answer:
        import openai

        body = {"model": model, "messages": _openai_messages(prompt), "max_tokens": max_tokens, "temperature": 0}
        extras = {"chat_template_kwargs": template_args, "tools": prompt.tools}
        body |= {key: value for key, value in extras.items() if value}
        try:
            return self._parse(self._openai.post(_ROUTE, body=body, cast_to=str))
        except openai.APIStatusError as error:
            cause = f"status {error.status_code}: {self._redact(error.response.text)}"
        except openai.APIError as error:
            cause = self._redact(str(error.__cause__ or error))
        raise RunError(f"{self.url} gave no answer ({cause}). {_RUN_AGAIN}")

    def _parse(self, reply: str) -> Answer:
        try:
            choice = json.loads(reply)["choices"][0]
            if choice.get("finish_reason") in ("abort", "error"):
                raise RunError(f"{self.url} gave up on an answer. {_RUN_AGAIN}")
            return Answer(choice["message"].get("content") or "", choice.get("finish_reason") != "length")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RunError(f"{self.url} did not reply with a chat completion: {self._redact(reply)}") from None

    def _set_headers(self, request: Any) -> None:
        """Replace the package's headers, which carry OPENAI_* variables that were not meant for this server."""
        request.headers.clear()
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["User-Agent"] = "tunewright"
        request.headers["Content-Type"] = "application/json"
        request.headers["Content-Length"] = str(len(request.content))
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _redact(self, text: str) -> str:
        return (text.replace(self._key, "***") if self._key else text)[:300]


def token_limit(
    question: Question,
    requested: int | None,
    encoder: Encoder | None,
    prompt_tokens: int = 0,
    default: int = DEFAULT_MAX_NEW_TOKENS,
) -> int:
    """Return the limit on new tokens for one question.

    The `requested` limit holds unless the reference itself would not fit. Otherwise the limit is doubled until there is
    room for the reference and its reasoning. Doubling leaves few distinct limits, so rows can still share batches.
    For the same reason, a larger `default` is halved until the model's context has room for it.
    """
    least = _count_tokens(question.reference, "", encoder)
    if requested is not None and least <= requested:
        return requested
    limit, context = requested or default, encoder.context if encoder else None
    while not requested and context and prompt_tokens + limit > context and limit > DEFAULT_MAX_NEW_TOKENS:
        limit //= 2
    wanted = _HEADROOM * _count_tokens(question.reference, question.reasoning, encoder)
    while limit < wanted:
        limit *= 2
    if not (context and prompt_tokens):
        return limit
    if prompt_tokens + least > context:
        raise DataError(f"{prompt_tokens} tokens and its reference's {least} exceed the model's {context}")
    return min(limit, context - prompt_tokens)


def _count_tokens(answer: str, reasoning: str, encoder: Encoder | None) -> int:
    """Count an answer's tokens, with its markup and its stop token. Without a tokenizer, each byte counts as one."""
    thought = f"{THINK}{reasoning}{END_THINK}" if reasoning else ""
    if not encoder:
        return len(f"{thought}{answer}".encode(errors="replace")) + 1
    text = f"{thought}{encoder.framing.before_answer}{answer}{encoder.framing.after_answer}"
    text = text.encode(errors="replace").decode()
    return len(encoder.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)) + 1


def _openai_messages(prompt: Conversation) -> list[dict[str, Any]]:
    """Convert a prompt to OpenAI's format. Files are sent inline, since the server may not share our disk."""
    images = iter(prompt.images)
    messages = [dict(message) for message in prompt.messages]
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = [part if "text" in part else _image_part(next(images)) for part in message["content"]]
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
    return messages


def _image_part(place: str) -> dict[str, Any]:
    if is_video(place):  # a server tells its format from its bytes, and chooses the frames itself
        open_image(place)  # so that a playlist, or anything else that is no video, is never sent
        url = f"data:video/mp4;base64,{base64.b64encode(image_bytes(place)).decode()}"
        return {"type": "video_url", "video_url": {"url": url}}
    open_image(place).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
