"""OpenAI's formats: the bodies of its two requests, its errors, and tool calls in a model's output.

A parameter that would change the answer either takes effect or is refused.
"""

import json
import re
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, model_validator
from starlette.exceptions import HTTPException

from tunewright.errors import ModelError
from tunewright.inference.chat_messages import Failure, GenerationInput, SamplingParams
from tunewright.service.api import ApiModel, Invalid, one_or_many

_COMPLETION_TOKENS = 16  # OpenAI's default
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("echo", "ignore_eos", "store", "vision"), (False,)),
    **dict.fromkeys(("logit_bias", "nvext"), ({},)),
    "suffix": ("",),
    "function_call": ("none",),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "verbosity": ("medium",),
}
_LABELS = {"user", "safety_identifier", "metadata"}  # for the caller's own records
_SPEED_HINTS = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction", "service_tier"}
_RESERVED_TEMPLATE_ARGS = ("messages", "tools", "documents", "add_generation_prompt")  # to every template
Tokens = Annotated[int, Field(ge=1, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_ .-]{0,100}$")]  # so that it cannot hold a control token
_CODES = {404: "model_not_found", 409: "model_not_ready", 429: "too_many_requests", 503: "unavailable"}
_OPENERS = ("<tool_call>", "<TOOLCALL>", "[TOOL_CALLS]", "<|python_tag|>")
_END_THINK = "</think>"
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_BARE = re.compile(r"\s*[{\[]")  # Llama's calls are a whole answer of JSON, with no mark
_BETWEEN = re.compile(rf"(?:[\s;]|{_OPENER.pattern}|</tool_call>|</TOOLCALL>)*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
Call = dict[str, str]  # a function's "name", and its "arguments" in JSON


def _unwrap_single(value: Any) -> Any:
    if isinstance(value, list) and not (len(value) == 1 and isinstance(value[0], str)):
        raise ValueError("several prompts, and token ids, are not supported. Send one text in each request")
    return value[0] if isinstance(value, list) else value


def _check_not_reserved(name: str) -> str:
    if name in _RESERVED_TEMPLATE_ARGS or name.endswith("_token"):
        raise ValueError(f"{name} is the server's to set")
    return name


Argument = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$"), AfterValidator(_check_not_reserved)]


class StreamOptions(ApiModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _GenerationParameters(ApiModel):
    model: str
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # vLLM's; -1 and 0 keep every token
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Stops, BeforeValidator(one_or_many, json_schema_input_type=Stops | str)] = Field([])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _nothing_ignored(cls, given: Any) -> Any:
        """Drop nulls, which stand for defaults, and refuse an unsupported parameter unless its value is neutral."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        if not given.get("tools") or given.get("tool_choice") == "none":
            given.pop("parallel_tool_calls", None)
        for name in given.keys() - cls.model_fields.keys() - _LABELS - _SPEED_HINTS:
            if given[name] not in _NEUTRAL_VALUES.get(name, ()):
                raise ValueError(f"{name[:100]!a} is not supported. Leave it out")
        return given

    def _sampling(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        shared = self.model_dump(include={"temperature", "top_p", "n", "seed", "stop"})
        return SamplingParams(max_tokens=max_tokens, top_k=max(self.top_k, 0), logprobs=logprobs, **shared)


class CompletionRequest(_GenerationParameters):
    prompt: Annotated[str, BeforeValidator(_unwrap_single)] = Field(
        description="One text, continued with no chat template."
    )
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda given: None if given is False else given)] = None
    top_logprobs: Literal[0] = 0  # a chat's parameter

    def to_input(self) -> GenerationInput:
        sampling = self._sampling(self.max_tokens or _COMPLETION_TOKENS, self.logprobs)
        return GenerationInput(prompt=self.prompt, sampling=sampling)


class ChatRequest(_GenerationParameters):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Tokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[Argument, StrictBool | StrictInt | Word] = Field({}, max_length=16)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []

    def to_input(self) -> GenerationInput:
        return GenerationInput(
            messages=[turn | {"weight": 0} for turn in self.messages],  # or an empty earlier answer would be refused
            tools=self.offered_tools,
            template_args=self.chat_template_kwargs,
            sampling=self._sampling(
                self.max_completion_tokens or self.max_tokens, self.top_logprobs if self.logprobs else None
            ),
        )


class GenerationError(HTTPException):
    def __init__(self, failure: Failure) -> None:
        status = 503 if failure.code in ("no_room", "failure") else 400
        super().__init__(status, failure.message, {"retry-after": "5"} if status == 503 else None)
        self.code = failure.code


class OpenAiRoute(APIRoute):
    """A route whose errors have both the `error` that OpenAI's clients read and the `detail` that NVIDIA's read."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def explained(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                problem = error.errors()[0]  # without its input, which may be large
                place = ".".join(part[:100] for part in map(str, problem["loc"][1:]))
                cause = f"{place and f'{place}: '}{problem['msg'].removeprefix('Value error, ')}."
                return _openai_error_response(HTTPException(400, cause), place or None)
            except ModelError as error:
                return _openai_error_response(GenerationError(Failure(code="unusable_model", message=str(error))))
            except Invalid as error:
                return _openai_error_response(HTTPException(400, error.message))
            except HTTPException as error:
                return _openai_error_response(error)

        return explained


def error_body(error: HTTPException, parameter: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    code = error.code if isinstance(error, GenerationError) else _CODES.get(error.status_code, "invalid_request")
    return {"error": {"message": error.detail, "type": kind, "param": parameter, "code": code}, "detail": error.detail}


def _openai_error_response(error: HTTPException, parameter: str | None = None) -> Response:
    return Response(json.dumps(error_body(error, parameter)), error.status_code, error.headers, "application/json")


class ToolCallParser:
    """Finds tool calls in streamed text, as Nemotron, Llama, Qwen and Mistral models write them.

    Text passes through until a call may have begun. Whatever turns out not to be a call stays text.
    """

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._functions = {str(one.get("name")): one for one in functions if isinstance(one, dict)}
        self._text, self._passed = "", 0

    def add(self, piece: str) -> str:
        """Take the next piece of text, and return what can now be shown."""
        if not self._functions:
            return piece
        self._text += piece
        end = self._start(self._passed)
        if end is None:
            starts = (opener[:count] for opener in _OPENERS for count in range(1, len(opener)))
            end = len(self._text) - max(map(len, filter(self._text.endswith, starts)), default=0)
        passing = self._text[self._passed : end].rstrip()  # the space before a call is no part of the text
        self._passed += len(passing)
        return passing

    def finish(self) -> tuple[str, list[Call]]:
        """Return the remaining text and the calls. Calls inside the model's reasoning are ignored."""
        thought, mark, _ = self._text.rpartition(_END_THINK)
        if (start := self._start(len(thought + mark))) is not None:
            with suppress(ValueError, RecursionError):
                if calls := list(self._calls(self._text[start:])):
                    return self._text[self._passed : start].rstrip(), calls
        return self._text[self._passed :], []

    def _start(self, position: int) -> int | None:
        if position == 0 and _BARE.match(self._text):
            return 0
        return found.start() if (found := _OPENER.search(self._text, position)) else None

    def _calls(self, text: str) -> Iterator[Call]:
        """Parse the calls. Raises `ValueError` if the text holds anything else."""
        while text := _BETWEEN.sub("", text, count=1):
            if tagged := _FUNCTION.match(text):
                found, end = {"name": tagged[1], "arguments": self._arguments(*tagged.groups())}, tagged.end()
            else:
                found, end = json.JSONDecoder().raw_decode(text)
            yield from map(self._call, found if isinstance(found, list) else [found])
            text = text[end:]

    def _call(self, found: Any) -> Call:
        if not isinstance(found, dict) or str(found.get("name")) not in self._functions:
            raise ValueError("not a function on offer")
        arguments = found.get("arguments", found.get("parameters", {}))
        if not isinstance(arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("not arguments")
        return {"name": str(found["name"]), "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}

    def _arguments(self, function: str, body: str) -> dict[str, Any]:
        if _PARAMETER.sub("", body).strip():
            raise ValueError("not parameters")
        return {name: self._typed(function, name, text) for name, text in _PARAMETER.findall(body)}

    def _typed(self, function: str, parameter: str, text: str) -> Any:
        """Convert an XML parameter by its schema, which alone tells "7" from 7. Templates print Python's True."""
        with suppress(KeyError, TypeError):
            kind = self._functions[function]["parameters"]["properties"][parameter]["type"]
            if kind == "string" or (isinstance(kind, list) and "string" in kind):
                return text
        with suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        return text
