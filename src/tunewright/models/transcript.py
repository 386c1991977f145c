"""Turning generated tokens into text that can be streamed as they arrive."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.supervision import Framing
from tunewright.models.generation import Completion

_PARTIAL_CHARACTER = "\ufffd"  # what the first bytes of a character decode to


class Transcript:
    """Decodes tokens incrementally, until a stop sequence appears.

    It holds back a partial character, and any text that may turn out to be the start of a stop sequence.
    """

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """`before` holds the tokens that the text continues, which may decide whether it begins with a space."""
        self._decode, self._stops = decode, stops
        self._read, self._unread = list(before), list[int]()
        self._held = ""
        self.stopped = False

    def add(self, *tokens: int) -> str:
        """Add tokens, and return the text that can now be shown."""
        self._unread += tokens
        text = self._pending()
        if text and not text.endswith(_PARTIAL_CHARACTER):
            self._read, self._unread = self._unread, []
            self._held += text
        elif any(stop in self._held + text.rstrip(_PARTIAL_CHARACTER) for stop in self._stops):
            return self.finish()
        return self._release(len(self._held) - _partial_match(self._held, self._stops))

    def finish(self) -> str:
        self._held += "" if self.stopped else self._pending()
        return self._release(len(self._held))

    def _pending(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]

    def _release(self, count: int) -> str:
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self.stopped, count = True, min(found)
            self._held = self._held[:count]
        text, self._held = self._held[:count], self._held[count:]
        return text


class AnswerReader:
    """Removes the chat template's own markup from generated text as it arrives, such as gpt-oss's channel headers.

    Whatever markup the model reasons in, the reasoning comes out in think tags, before the answer.
    """

    def __init__(self, framing: Framing) -> None:
        self._framing = framing
        self._held, self._at_start = "", True

    def add(self, piece: str) -> str:
        """Add generated text, and return the text that can now be shown."""
        framing, shown = self._framing, ""
        self._held += piece
        if self._at_start:
            openings = {framing.before_answer: "", framing.before_reasoning: THINK}
            if any(opening.startswith(self._held) and opening != self._held for opening in openings):
                return ""
            if opening := max(filter(self._held.startswith, openings), key=len, default=""):
                shown, self._held = openings[opening], self._held.removeprefix(opening)
            self._at_start = False
        if framing.after_reasoning and framing.after_reasoning in self._held:
            thought, _, self._held = self._held.partition(framing.after_reasoning)
            self._framing, self._at_start = replace(framing, before_reasoning="", after_reasoning=""), True
            return shown + thought + END_THINK + self.add("")
        # The end of an answer is markup only if nothing follows it, so it is held back even when it is whole.
        end = len(self._held) - _partial_match(self._held, [framing.after_reasoning, framing.after_answer + "\0"])
        text, self._held = self._held[:end], self._held[end:]
        return shown + text

    def finish(self) -> str:
        return self._held.removesuffix(self._framing.after_answer)


class AnswerText:
    """A completion's text as it is shown, which is without markup and ends before any stop string."""

    def __init__(self, transcript: Transcript, framing: Framing) -> None:
        self._transcript, self._reader, self._tokens_read = transcript, AnswerReader(framing), 0
        self.text = ""
        self.finished = False  # by a stop token or a stop string, and not by the limit

    def read(self, completion: Completion) -> str:
        """Read any new tokens, and return the text that they add. A stop string ends the completion."""
        if len(completion.tokens) == self._tokens_read:
            return ""
        transcript, reader, has_stop_token = self._transcript, self._reader, completion.has_stop_token
        piece = reader.add(transcript.add(*completion.tokens[self._tokens_read : -1 if has_stop_token else None]))
        completion.done |= transcript.stopped
        piece += reader.add(transcript.finish()) + reader.finish() if completion.done else ""
        self._tokens_read, self.finished = len(completion.tokens), has_stop_token or transcript.stopped
        self.text += piece
        return piece


def _partial_match(text: str, markers: Sequence[str]) -> int:
    """Count the characters at the end of the text that may be the beginning of one of the markers."""
    starts = (marker[:count] for marker in markers for count in range(1, len(marker)))
    return max(map(len, filter(text.endswith, starts)), default=0)
