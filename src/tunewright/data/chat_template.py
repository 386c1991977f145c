"""Chat templates: rendering messages as a server does, learning how a template writes a turn, and extending one.

Nothing here knows a model family. A template's habits are all learned by rendering small probe conversations.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.resources import files
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2

from tunewright.data.columns import PromptTemplate
from tunewright.data.conversation import Message, images_in, text_of
from tunewright.data.sandbox import Sandbox
from tunewright.errors import DataError, ModelError, SpecError

# Unicode noncharacters, which text may not hold. ESCAPE breaks up a control token that a row merely quotes, and the
# tokenizer then deletes it. MARKER brackets a message's number, to show that the message was rendered.
ESCAPE, MARKER = "\ufdd0", "\ufdd1"
# Probe conversations are made of these, so that each part can be found in what a template renders.
QUESTION, ANSWER, REASONING, ARGUMENT, REPLY = (
    f"probe {part}" for part in ("question", "answer", "thought", "argument", "reply")
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Any.", "parameters": _PARAMETERS}}]
_NOW = re.compile(r"""strftime_now\((["'])(?P<format>[^"']*)\1\)""")
THINK, END_THINK = "<think>", "</think>"
_THINK_TAG = re.compile(f"{THINK}|{END_THINK}")
SWITCH_NAME = re.compile(r"\b\w{0,30}(?:think|reason)\w{0,30}\b")
_MOST_NAMES = 24  # the most argument names that are tried as a reasoning switch
_LEVELS: dict[str, list[tuple[Any, Any]]] = {  # by the last word of a switch's name, its values for on and off
    "effort": [("high", "none"), ("high", "no_think")],
    "mode": [("thinking", "chat")],
    "budget": [(-1, 0)],
}
PROBE_QUESTION: Message = {"role": "user", "content": QUESTION}
PROBE_ANSWER: Message = {"role": "assistant", "content": ANSWER}
USE_PROMPT_TEMPLATE = "use_prompt_template"  # the argument that `with_prompt_template` gives a template
PLAIN_TEMPLATE = """\
{{- bos_token or "" -}}
{%- for message in messages -%}
  {%- set end = eos_token if message.role == "assistant" else "" -%}
  {{- (message.role | capitalize) ~ ": " ~ message.content ~ end ~ "\\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt -}}
"""


class ChatTemplate:
    """Renders messages, first converting their content and tool calls to the form that this template takes."""

    def __init__(self, tokenizer: Any, source: Any, today: date, sandbox: Sandbox | None = None) -> None:
        """`today` is the date that a template may print, which must not change when a run resumes."""
        self._tokenizer, self._source, self._today, self._sandbox = tokenizer, source, today, sandbox
        self.text = str(source or tokenizer.chat_template)  # to search: it may hold several named templates
        self.day = today.isoformat() if "strftime_now" in self.text else None
        self.takes_text = self._takes_content(QUESTION)
        self.takes_parts = self._takes_content([{"type": "text", "text": QUESTION}])
        self._arguments_as_text = False  # a call's arguments are an object, unless only JSON text is rendered
        if not self._renders_calls(1):
            self._arguments_as_text = True
        self.renders_calls, self.renders_several_calls = self._renders_calls(1), self._renders_calls(2)

    def render(self, messages: Sequence[Message], tools: Any = None, **arguments: Any) -> str:
        """Render messages as a chat, even if the template would write a lone question as plain text."""
        return self._render([*map(self._adapted, messages)], tools=tools, **arguments, **{USE_PROMPT_TEMPLATE: False})

    def serving_prompt(self, messages: Sequence[Message], tools: Any, arguments: Mapping[str, Any]) -> str:
        """Render the prompt that a server would build for these messages."""
        return self._render([*map(self._adapted, messages)], tools=tools, add_generation_prompt=True, **arguments)

    def after_question(self, *messages: Message, tools: Any = None, **arguments: Any) -> str:
        """Render a probe question followed by these messages, and return the text after the question."""
        text = self.render([PROBE_QUESTION, *messages], tools, **arguments)
        if QUESTION not in text:
            raise DataError("the chat template leaves out the user's message")
        return text.split(QUESTION, 1)[1]

    def _adapted(self, message: Message) -> Message:
        if images_in(message) and not self.takes_parts:
            raise DataError("the model's chat template takes no images")
        content = message["content"]
        if isinstance(content, str):
            content = content if self.takes_text else [{"type": "text", "text": content}]
        elif self.takes_text and not images_in(message):  # many take parts only in a question or an answer
            content = content if self.takes_parts and message["role"] in ("user", "assistant") else text_of(message)
        if self._arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message | {"content": content}

    def _takes_content(self, content: Any) -> bool:
        try:
            text = self._render([{"role": role, "content": content} for role in ("user", "assistant")])
        except DataError:
            return False
        return text.count(QUESTION) == 2 and "'type'" not in text

    def _renders_calls(self, count: int) -> bool:
        try:
            text = self.after_question(probe_calls(count), tools=PROBE_TOOLS)
        except DataError:
            return False
        return text.count(ARGUMENT) == count and "{'key'" not in text  # which would be Python's way to print an object

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            source = self._tokenizer.get_chat_template(self._source, options.get("tools"))
            source = _NOW.sub(lambda call: repr(self._today.strftime(call["format"])), source)
            if self._sandbox:
                unset = {"tools": None, "documents": None, "add_generation_prompt": False}
                variables = self._tokenizer.special_tokens_map | unset | options | {"messages": messages}
                return self._sandbox.render(source, variables)
            return self._tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except ModelError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise DataError(f"the chat template refuses it: {error}") from None


def probe_calls(count: int) -> Message:
    """Return an assistant message that calls the probe tool. Mistral's templates need ids of nine characters."""
    function = {"name": "probe", "arguments": {"key": ARGUMENT}}
    calls = [{"id": f"probe000{number}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def replies_to(turn: Message) -> list[Message]:
    """Return a probe reply to each tool call in a message."""
    return [
        {"role": "tool", "content": REPLY, "name": call["function"]["name"], "tool_call_id": call.get("id")}
        for call in turn["tool_calls"]
    ]


def escape_tokens(value: Any, controls: re.Pattern[str]) -> Any:
    """Escape these control tokens in messages or tools, so that the tokenizer reads them as plain text."""
    if isinstance(value, str):
        if ESCAPE in value or MARKER in value:
            raise DataError("holds one of the Unicode noncharacters U+FDD0 and U+FDD1")
        return controls.sub(lambda token: f"{token.group()[0]}{ESCAPE}{token.group()[1:]}", value)
    if isinstance(value, dict):
        return {escape_tokens(key, controls): escape_tokens(item, controls) for key, item in value.items()}
    return [escape_tokens(item, controls) for item in value] if isinstance(value, list) else value


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


# The format of an assistant's turn


@dataclass(frozen=True)
class ReasoningSwitch:
    """The template argument that turns reasoning on or off, such as `enable_thinking`."""

    name: str
    on: Any
    off: Any
    is_on: bool  # when no value is given

    def arguments(self, reasoning: bool) -> dict[str, Any]:
        """Return the arguments that turn reasoning on or off. A default level of effort that reasons is kept."""
        if reasoning and self.is_on and not isinstance(self.on, bool):
            return {}
        return {self.name: self.on if reasoning else self.off}


@dataclass(frozen=True)
class ReasoningMarkup:
    """The text that a template writes before and after reasoning."""

    opening: str
    closing: str

    @property
    def is_think_tags(self) -> bool:
        return END_THINK in self.closing

    def is_open_in(self, prompt: str) -> bool:
        return bool(self.opening.strip()) and prompt.rstrip().endswith(self.opening.strip())

    def is_closed_in(self, prompt: str) -> bool:
        """Return whether the prompt ends with an empty reasoning block, so that the model cannot reason."""
        rest = prompt.rstrip().removesuffix(self.closing.strip())
        return rest != prompt.rstrip() and (self.is_think_tags or self.is_open_in(rest))

    def after_empty_block(self, turn: str) -> str:
        """Strip the reasoning markup from the start of a turn that has no reasoning."""
        opening, closing = (re.escape(text.strip()) for text in (self.opening, self.closing))
        return re.sub(rf"\A\s*(?:{opening}\s*{closing}|{closing}|{opening})\s*", "", turn)


class TurnFormat:
    """How a template writes an assistant's turn: where it ends, how it marks reasoning, and what turns that on."""

    def __init__(
        self, template: ChatTemplate, added_tokens: Collection[str], stops: Collection[str], given: Collection[str]
    ) -> None:
        """Probe the template, and raise `DataError` if it is unusable.

        `stops` are the checkpoint's declared stop tokens, and `given` names the template arguments that the user set.
        """
        self._template, self._added = template, token_pattern(token for token in added_tokens if token.strip())
        self.switch = next(self._switches(given), None)
        self._headers = {reasoning: self._header(reasoning) for reasoning in (False, True)}
        self.role_header = self._headers[False].removeprefix(template.after_question())  # without the question's end
        self.stop_tokens = {*stops}
        self._answer_end = self._call_end = self._learn_answer_end()
        with suppress(DataError):
            self._learn_call_end()
        self.stop = token_pattern(self.stop_tokens)
        self.markup = self._learn_markup()
        chat = template.render([PROBE_QUESTION, PROBE_ANSWER, PROBE_QUESTION], add_generation_prompt=True)
        self.controls = {*self.stop_tokens, *self._added.findall(chat)} - {THINK, END_THINK}  # these delimit turns

    def arguments(self, reasoning: bool) -> dict[str, Any]:
        """Return the template arguments that ask for an answer with or without reasoning."""
        return self.switch.arguments(reasoning) if self.switch else {}

    def body(self, *turns: Message, tools: Any = None, reasoning: bool) -> str:
        """Render an assistant's turn, and any after it, without the header that opens the first."""
        text = self._template.after_question(*turns, tools=tools, **self.arguments(reasoning))
        if not text.startswith(header := self._headers[reasoning]):
            raise DataError("the chat template opens this turn in another way than its generation prompt does")
        return text.removeprefix(header)

    def through_stop(self, text: str, turn: Message) -> str:
        """Cut the text after its first stop token, or add a stop token if it has none."""
        if stop := self.stop.search(text):
            return text[: stop.end()]
        return text + (self._call_end if "tool_calls" in turn else self._answer_end)

    def _switches(self, given: Collection[str]) -> Iterator[ReasoningSwitch]:
        """Yield the arguments named for reasoning whose value changes the prompt, the user's own first."""
        found = {*SWITCH_NAME.findall(self._template.text)}
        names = sorted(found, key=lambda name: (name not in given, name != "enable_thinking", "effort" in name, name))
        for name in names[:_MOST_NAMES]:
            for on, off in self._values_of(name):
                with suppress(DataError):
                    usual, with_on, with_off = map(self._prompt, ({}, {name: on}, {name: off}))
                    # A template that expects a word merely prints a boolean.
                    is_printed = isinstance(off, bool) and with_off.count(str(off)) > usual.count(str(off))
                    if with_on != with_off and not is_printed:
                        yield ReasoningSwitch(name, on, off, usual != with_off)

    def _values_of(self, name: str) -> list[tuple[Any, Any]]:
        """Return pairs of values that may turn reasoning on and off."""
        if (kind := name.rpartition("_")[2]) in _LEVELS:
            text = self._template.text.replace('"', "'")  # a template may print a word that it does not know
            return [(on, off) for on, off in _LEVELS[kind] if repr(off) in text]
        return [(False, True) if re.match("no_?|disable|skip", name) else (True, False)]

    def _prompt(self, arguments: dict[str, Any]) -> str:
        return self._template.render([PROBE_QUESTION], add_generation_prompt=True, **arguments)

    def _header(self, reasoning: bool) -> str:
        """Return the text between a question and the point where reasoning would begin."""
        arguments = self.arguments(reasoning)
        prompt = self._template.after_question(add_generation_prompt=True, **arguments)
        answered = self._template.after_question(PROBE_ANSWER, **arguments)
        if ANSWER not in answered:
            raise DataError("it leaves out the answer")
        return commonprefix([_THINK_TAG.split(text)[0] for text in (prompt, answered.split(ANSWER)[0])])

    def _learn_answer_end(self) -> str:
        """Find the token that ends an answer. A template may write several, or only the next role's."""
        last = self._template.after_question(PROBE_ANSWER).split(ANSWER)[-1].rstrip()
        followed = self._template.after_question(PROBE_ANSWER, PROBE_QUESTION).split(ANSWER)[-1].split(QUESTION)[0]
        own, shared = self._added.findall(last), self._added.findall(commonprefix([last, followed]))
        self._ends_at_next_role = not own
        if declared := [token for token in shared if token in self.stop_tokens]:
            return declared[0]
        if own and followed.startswith(last):
            end = own[-1]
        elif not (end := next(iter(own or self._added.findall(followed)), "")):
            raise DataError("it puts no end-of-turn token after an answer, so the model would never learn to stop")
        self.stop_tokens.add(end)
        return end

    def _learn_call_end(self) -> None:
        """Find the token that ends a tool call, which may be its own or the one that opens the tool's reply."""
        if not self._template.renders_calls:
            return
        turn = probe_calls(2 if self._template.renders_several_calls else 1)
        last = self._template.after_question(turn, tools=PROBE_TOOLS).split(ARGUMENT)[-1]
        if self._ends_at_next_role:
            followed = self._template.after_question(turn, *replies_to(turn), tools=PROBE_TOOLS)
            ends = self._added.findall(followed.split(ARGUMENT)[-1].split(REPLY)[0].removeprefix(last))[:1]
        else:
            ends = [] if any(stop in last for stop in self.stop_tokens) else self._added.findall(last)[-1:]
        self.stop_tokens.update(ends)
        self._call_end = ends[0] if ends else self._call_end

    def _learn_markup(self) -> ReasoningMarkup | None:
        """Find the reasoning markup. Some templates write it only beside a tool call, or only open it in the prompt."""
        for turn, tools in ((PROBE_ANSWER, None), (probe_calls(1), PROBE_TOOLS)):
            with suppress(DataError):
                reasoned = self.body(turn | {"reasoning_content": REASONING}, tools=tools, reasoning=True)
                opening, found, rest = reasoned.partition(REASONING)
                if found and (tagged := re.match(rf"\s*{END_THINK}\s*", rest)):
                    return ReasoningMarkup(opening, tagged.group())
                plain = self.body(turn, tools=tools, reasoning=True)
                if found and rest.endswith(plain) and (closing := rest.removesuffix(plain)).strip():
                    return ReasoningMarkup(opening, closing)
        knows_tags = END_THINK in self._template.text or self._prompt(self.arguments(True)).rstrip().endswith(THINK)
        return ReasoningMarkup(f"{THINK}\n", f"\n{END_THINK}\n\n") if knows_tags else None


# Extending a template. Settings that change the prompt are written into it, so that serving an export needs no flags.


def template_text(setting: str | None) -> str | None:
    """Resolve `data.template`, which is either a file or the template itself, as a run stores it."""
    if setting is None or "{%" in setting:
        return setting
    try:
        text = Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SpecError(f"data.template: cannot read {setting}: {getattr(error, 'strerror', error)}.") from None
    if "{%" not in text or re.match(r'\s*\{\s*"', text):  # a tokenizer's JSON holds one too
        raise SpecError(f"data.template: {setting} should hold a Jinja chat template and nothing else.")
    return text


def single_template(templates: str | Mapping[str, str]) -> str:
    """Combine a checkpoint's default template with any that it keeps for conversations with tools."""
    if isinstance(templates, str):
        return templates
    if "default" not in templates:
        raise SpecError(f"The model has the chat templates {', '.join(templates)}. Name a file as data.template.")
    usual, with_tools = templates["default"], templates.get("tool_use")
    return _either("tools", with_tools, usual) if with_tools else usual


def with_system(template: str, system: str, as_parts: bool) -> str:
    """Make a template add this system prompt to a conversation that has none, or an empty one."""
    message = {"role": "system", "content": [{"type": "text", "text": system}] if as_parts else system}
    is_system = 'messages[0].role in ("system", "developer")'
    is_empty = f"{is_system} and not (messages[0].content or '') | trim"
    dropping = f"{{%- if {is_empty} and messages | length > 1 %}}{{%- set messages = messages[1:] %}}{{%- endif %}}"
    adding = f"{{%- if not {is_system} %}}{{%- set messages = [{message!r}] + messages %}}{{%- endif %}}"
    return f"{dropping}{adding}\n{template}"


def with_prompt_template(template: str, joining: PromptTemplate, beginning: str) -> str:
    """Make a template write a lone question as plain text when its `use_prompt_template` argument is true.

    The question fills the prompt template's one column or, if there are several, is the whole prompt. `beginning` is
    what the tokenizer starts a text with.
    """
    before, after = (joining.texts[0], joining.texts[1].rstrip(" ")) if len(joining.columns) == 2 else ("", "")
    content = "messages[0].content"
    question = f'({content} if {content} is string else {content} | map(attribute="text") | join)'
    is_text = f'({content} is string or not {content} | rejectattr("type", "eq", "text") | list)'
    is_lone = f"{USE_PROMPT_TEMPLATE} and add_generation_prompt and messages | length == 1 and not tools and {is_text}"
    return _either(is_lone, f"{{{{- {beginning + before!r} ~ {question} ~ {after!r} -}}}}", template)


def _either(condition: str, first: str, second: str) -> str:
    """Choose between two templates. Jinja drops a template's last line break, and the first one after a tag."""
    first, second = first.removesuffix("\n"), second.removesuffix("\n")
    return f"{{% if {condition} %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


def with_defaults(template: str, arguments: Mapping[str, Any]) -> str:
    """Make these arguments the template's own defaults."""
    try:
        names = {word for _, kind, word in jinja2.Environment().lex(template) if kind == "name"}
    except jinja2.TemplateSyntaxError as error:
        raise SpecError(f"The chat template is not valid Jinja: {error}.") from None
    for name, value in arguments.items():
        if name not in names:
            raise SpecError(f"data.template_args.{name} would do nothing: the chat template never reads it.")
        if not isinstance(value, str | int | float):
            raise SpecError(f"data.template_args.{name} must be text, a number, true or false.")
    lines = (f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in arguments.items())
    return "".join(lines) + template


def with_image_parts(template: str) -> str:
    """Make a text model's template accept image parts, for use with a Nemotron vision model."""
    return files(__package__).joinpath("image_parts.jinja").read_text() + template
