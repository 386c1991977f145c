"""Splitting a conversation into the prompt that a server sends for each assistant turn, and the completion to learn.

The rendering of a shorter conversation need not be a prefix of a longer one's, so each turn's prompt is rendered on its
own, exactly as a server renders it. `docs/data.md` states the rule.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from tunewright.data.chat_template import (
    ANSWER,
    END_THINK,
    MARKER,
    PROBE_ANSWER,
    PROBE_QUESTION,
    THINK,
    ChatTemplate,
    TurnFormat,
    escape_tokens,
    replies_to,
    token_pattern,
)
from tunewright.data.conversation import Conversation, Message, images_in, text_of
from tunewright.errors import DataError

# How an answer is asked for: in a chat, with or without reasoning, or as plain text by `data.prompt_template`.
AnswerStyle = Literal["with_reasoning", "without_reasoning", "plain_text"]

_ASKED = "asked_to_reason"  # marks a turn that is asked for reasoning, whether or not it has any


@dataclass(frozen=True)
class RenderedTurn:
    prompt: str
    completion: str  # ends with a stop token
    images: int  # how many the prompt holds


@dataclass(frozen=True)
class Framing:
    """The markup that the model writes around its answer and its reasoning, which is hidden from the user."""

    before_answer: str = ""
    after_answer: str = ""
    before_reasoning: str = ""  # these two are empty where they are think tags, which are shown
    after_reasoning: str = ""


class TurnRenderer:
    """Renders the prompt and the completion of each assistant turn that carries loss."""

    def __init__(self, template: ChatTemplate, format: TurnFormat) -> None:
        self._template, self._format, self._markup = template, format, format.markup

    def prepared(self, conversation: Conversation, controls: Collection[str]) -> Conversation:
        """Prepare a conversation for the other methods. Any `controls` or turn delimiters that it quotes stay text."""
        if not self._template.renders_calls:
            conversation = conversation.with_tool_tags()
        pattern = token_pattern({*self._format.controls, *controls})
        messages = [*map(_deduplicate_reasoning, conversation.messages)]
        if self._markup and not self._markup.is_think_tags:  # the tags mean nothing to this template
            messages = [
                _split_reasoning(turn) if text_of(turn).lstrip().startswith(THINK) else turn for turn in messages
            ]
        return replace(
            conversation, messages=escape_tokens(messages, pattern), tools=escape_tokens(conversation.tools, pattern)
        )

    def whole(self, conversation: Conversation) -> str:
        """Render the whole conversation, which usually contains every turn right after its prompt."""
        messages = conversation.messages
        return self._render(messages, conversation.tools, is_reasoning(messages, max(conversation.trained)))

    def turns(self, conversation: Conversation, whole: str) -> Iterator[RenderedTurn]:
        """Yield the turns that carry loss, last first. Raises `DataError` if the template drops any content."""
        messages, tools, last = conversation.messages, conversation.tools, max(conversation.trained)
        if not self._template.renders_calls and any("tool_calls" in message for message in messages[: last + 1]):
            raise DataError("the model's chat template does not render tool calls")
        self._check_history(conversation)
        for index in sorted(conversation.trained, reverse=True):
            try:
                if not index:
                    raise DataError("an assistant's turn comes first, so nothing asks for it")
                history, reasoning = messages[:index], is_reasoning(messages, index)
                prompt = self._render(history, tools, reasoning, add_generation_prompt=True)
                rendered = whole if index == len(messages) - 1 else None
                completion = self._completion(history, messages[index], tools, reasoning, prompt, rendered)
            except DataError as error:
                raise DataError(f"message {index + 1}: {error}") from None
            yield RenderedTurn(prompt, completion, sum(len(images_in(message)) for message in history))

    @cached_property
    def framing(self) -> Framing:
        prompt = self._render([PROBE_QUESTION], None, False, add_generation_prompt=True)
        before, _, after = self._completion([PROBE_QUESTION], PROBE_ANSWER, None, False, prompt).partition(ANSWER)
        framing, markup = Framing(before, self._format.stop.sub("", after)), self._markup
        if markup and not markup.is_think_tags:
            return replace(framing, before_reasoning=markup.opening.strip("\n"), after_reasoning=markup.closing.strip())
        return framing

    def _completion(
        self, history: list[Message], turn: Message, tools: Any, reasoning: bool, prompt: str, whole: str | None = None
    ) -> str:
        """Return the first candidate completion that keeps all of the turn's content."""
        if len(turn.get("tool_calls", ())) > 1 and not self._template.renders_several_calls:
            raise DataError("the chat template renders only one tool call in a turn")
        whole = whole or self._render([*history, turn], tools, reasoning)
        missing = None
        for text in self._continuations(history, turn, tools, reasoning, prompt, whole):
            completion = self._format.through_stop(text, turn)
            if not (missing := _missing_from(completion, turn, self._markup is not None)):
                return completion
        raise DataError(missing or "the chat template writes this turn after another prompt than serving sends")

    def _continuations(
        self, history: list[Message], turn: Message, tools: Any, reasoning: bool, prompt: str, whole: str
    ) -> Iterator[str]:
        """Yield candidate completions, starting with the template's own rendering if that continues the prompt."""
        split = _split_reasoning(turn) if self._markup else turn
        if whole.startswith(prompt) and self._is_sound(prompt, whole[len(prompt) :], has_tags=split is not turn):
            yield self._after(prompt, whole)
        if split is not turn and (text := self._render([*history, split], tools, reasoning)).startswith(prompt):
            yield self._after(prompt, text)
        yield self._composed(prompt, split, [], tools, reasoning)
        if "tool_calls" in turn:  # a template may write a call as the model does only once a reply follows it
            with suppress(DataError):
                yield self._composed(prompt, split, replies_to(turn), tools, reasoning)

    def _after(self, prompt: str, text: str) -> str:
        """Return the text after the prompt, without a role header that only the finished turn has, as after a tool."""
        return text[len(prompt) :].removeprefix("" if prompt.endswith(header := self._format.role_header) else header)

    def _is_sound(self, prompt: str, text: str, has_tags: bool) -> bool:
        """Return false if a turn leaves the prompt's reasoning open, or its own think tags repeat the template's."""
        if not (markup := self._markup):
            return True
        supplied = markup.is_open_in(prompt) or markup.is_closed_in(prompt)
        repeats_tag = has_tags and markup.is_think_tags and text.count(THINK) + supplied > 1
        stays_open = markup.is_open_in(prompt) and markup.closing.strip() not in text
        return not (repeats_tag or stays_open)

    def _composed(self, prompt: str, turn: Message, replies: list[Message], tools: Any, reasoning: bool) -> str:
        """Build a completion from the turn's reasoning and answer, starting wherever the prompt leaves off.

        This is for a prompt that supplies what the template does not write in a finished turn, such as an open
        `<think>`, and for a template that writes the history in another way once an answer follows it.
        """
        thought, markup = turn.get("reasoning_content", "").strip(), self._markup
        bare = {key: value for key, value in turn.items() if key != "reasoning_content"}
        answer = self._format.body(bare, *replies, tools=tools, reasoning=reasoning)
        if markup and markup.is_open_in(prompt):
            return thought + markup.closing + markup.after_empty_block(answer)
        if markup and markup.is_closed_in(prompt):
            if thought:
                raise DataError("it has reasoning, but an earlier message turns reasoning off")
            return markup.after_empty_block(answer)
        if markup and thought:
            return markup.opening + thought + markup.closing + markup.after_empty_block(answer)
        return answer

    def _check_history(self, conversation: Conversation) -> None:
        """Check that every message but the assistant's appears in the prompt of the last turn, or else of the next."""
        messages, trained = conversation.messages, sorted(conversation.trained)
        given = [i for i, turn in enumerate(messages[: trained[-1]]) if turn["role"] != "assistant"]
        given = [i for i in given if text_of(messages[i]).strip()]
        marked = [_with_marker(turn, i) if turn["role"] != "assistant" else turn for i, turn in enumerate(messages)]

        def shown_before(index: int) -> set[int]:
            reasoning = is_reasoning(messages, index)
            prompt = self._render(marked[:index], conversation.tools, reasoning, add_generation_prompt=True)
            return {*map(int, re.findall(f"{MARKER}(\\d+){MARKER}", prompt))}

        for index in sorted({*given} - shown_before(trained[-1])) if given else ():
            if index not in shown_before(next(turn for turn in trained if turn > index)):
                role = messages[index]["role"]
                raise DataError(f"message {index + 1}: the chat template leaves out this {role} message")

    def _render(self, messages: Sequence[Message], tools: Any, reasoning: bool, **options: Any) -> str:
        return self._template.render(messages, tools, **self._format.arguments(reasoning), **options)


def styles_of(conversation: Conversation) -> set[AnswerStyle]:
    if conversation.plain:
        return {"plain_text"}
    reasons = {is_reasoning(conversation.messages, index) for index in conversation.trained}
    return {"with_reasoning" if reasoning else "without_reasoning" for reasoning in reasons}


def is_reasoning(messages: Sequence[Message], index: int) -> bool:
    """Return whether the assistant reasons anywhere in the reply that message `index` belongs to.

    A client keeps its setting through a round of tool calls, so all the turns of one reply are prompted alike.
    """
    start = next((i for i in range(index, -1, -1) if messages[i]["role"] == "user"), 0)
    end = next((i for i in range(index, len(messages)) if messages[i]["role"] == "user"), len(messages))
    return any(
        _ASKED in turn or _split_reasoning(turn).get("reasoning_content", "").strip() for turn in messages[start:end]
    )


def align_reasoning(chosen: Conversation, rejected: Conversation) -> tuple[Conversation, Conversation]:
    """Prompt both answers of a pair for reasoning if either has it, since they are compared after one prompt."""

    def asked(chat: Conversation) -> Conversation:
        return replace(chat, messages=[*chat.messages[:-1], chat.messages[-1] | {_ASKED: True}])

    differ = len({is_reasoning(chat.messages, len(chat.messages) - 1) for chat in (chosen, rejected)}) > 1
    return (asked(chosen), asked(rejected)) if differ else (chosen, rejected)


def _deduplicate_reasoning(turn: Message) -> Message:
    """Drop reasoning in think tags if the message also has it in a field, and refuse the two if they differ."""
    if "reasoning_content" not in turn or not text_of(turn).lstrip().startswith(THINK):
        return turn
    split = _split_reasoning({key: value for key, value in turn.items() if key != "reasoning_content"})
    if split.get("reasoning_content", "").split() not in ([], turn["reasoning_content"].split()):
        raise DataError(
            "an answer has two different reasonings; to keep the one in think tags, set data.columns.reasoning="
        )
    return turn | {"content": split["content"]}


def _split_reasoning(turn: Message) -> Message:
    """Move any reasoning in think tags out of a message's content and into "reasoning_content"."""
    thought, tag, answer = text_of(turn).partition(END_THINK)
    before, opened, within = thought.partition(THINK)
    if turn["role"] != "assistant" or not tag or (opened and before.strip()) or "reasoning_content" in turn:
        return turn
    thought = (within if opened else before).strip()
    return turn | {"content": answer.lstrip()} | ({"reasoning_content": thought} if thought else {})


def _missing_from(completion: str, turn: Message, has_markup: bool) -> str | None:
    """Describe what the completion lacks of the turn. Whitespace is ignored, since templates trim and join text."""
    text, turn = "".join(completion.split()), _split_reasoning(turn)
    thought, answer = ("".join(part.split()) for part in (turn.get("reasoning_content", ""), text_of(turn)))
    if thought not in text:
        remedy = "" if has_markup else "; to train on the answers alone, set data.columns.reasoning="
        return f"the chat template leaves out this turn's reasoning{remedy}"
    if answer not in text:
        what = "the text beside a tool call" if "tool_calls" in turn else "some of this answer"
        return f"the chat template leaves out {what}"
    calls = text.replace(thought, "", 1).replace(answer, "", 1)
    if any("".join(call["function"]["name"].split()) not in calls for call in turn.get("tool_calls", ())):
        return "the chat template leaves out a tool call"
    if not (thought or answer or "tool_calls" in turn):
        return "the assistant's turn is empty once it is rendered"
    return None


def _with_marker(message: Message, index: int) -> Message:
    """Append the message's number to its text, so that it can be found in a rendered prompt."""

    def mark(text: str) -> str:
        return f"{text}{MARKER}{index}{MARKER}" if text.strip() else text

    content = message["content"]
    if isinstance(content, str):
        return message | {"content": mark(content)}
    return message | {"content": [part | {"text": mark(part["text"])} if "text" in part else part for part in content]}
