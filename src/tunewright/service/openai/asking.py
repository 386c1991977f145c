"""The bodies of OpenAI's two requests. A parameter that would change the answer takes effect, or is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt, model_validator

from tunewright.inference.orders import Question, Sampling
from tunewright.service.wire import Wire

_COMPLETION_TOKENS = 16  # OpenAI's default
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("echo", "ignore_eos", "store", "vision"), (False,)),
    **dict.fromkeys(("logit_bias", "nvext"), ({},)),
    "logprobs": (False,),
    "top_k": (0, -1),
    "suffix": ("",),
    "function_call": ("none",),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "verbosity": ("medium",),
}
_LABELS = {"user", "safety_identifier", "metadata"}  # for the caller's own records
_HINTS = {
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",
    "service_tier",
}  # of speed
_SUPPLIED = ("messages", "tools", "documents", "add_generation_prompt")  # to every template


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _free_name(name: str) -> str:
    if name in _SUPPLIED or name.endswith("_token"):
        raise ValueError(f"{name} is the server's to set")
    return name


Tokens = Annotated[int, Field(ge=1, lt=2**31)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
Argument = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,63}$"), AfterValidator(_free_name)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_ .-]{0,100}$")]  # so that it cannot hold a control token


class StreamOptions(Wire):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Asking(Wire):
    model: str
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Stops, BeforeValidator(_listed, json_schema_input_type=Stops | str)] = Field([])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _nothing_ignored(cls, given: Any) -> Any:
        """Null stands for a parameter's default."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        if not given.get("tools") or given.get("tool_choice") == "none":
            given.pop("parallel_tool_calls", None)
        for name in given.keys() - cls.model_fields.keys() - _LABELS - _HINTS:
            if given[name] not in _NEUTRAL.get(name, ()) or (name == "logprobs" and given[name] is not False):
                raise ValueError(f"{name[:100]!a} is not supported. Leave it out")
        return given

    def _sampling(self, max_tokens: int | None) -> Sampling:
        return Sampling(max_tokens=max_tokens, **self.model_dump(include={"temperature", "top_p", "seed", "stop"}))


class CompletionRequest(Asking):
    prompt: Annotated[str, BeforeValidator(_only)] = Field(description="One text, continued with no chat template.")

    def question(self) -> Question:
        return Question(prompt=self.prompt, sampling=self._sampling(self.max_tokens or _COMPLETION_TOKENS))


class ChatRequest(Asking):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Tokens | None = None
    tools: list[dict[str, Any]] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[Argument, StrictBool | StrictInt | Word] = Field({}, max_length=16)

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one")
        return self

    @property
    def offered(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []

    def question(self) -> Question:
        return Question(
            messages=[turn | {"weight": 0} for turn in self.messages],  # or an empty earlier answer would be refused
            tools=self.offered,
            template_args=self.chat_template_kwargs,
            sampling=self._sampling(self.max_completion_tokens or self.max_tokens),
        )
