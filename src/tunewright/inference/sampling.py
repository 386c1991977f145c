"""Sampling tokens, and turning them into text that can be streamed as it is generated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.supervision import Framing
from tunewright.errors import ModelError

_PARTIAL_CHARACTER = "\ufffd"  # what the first bytes of a character decode to


class Sampler:
    """Samples with a temperature and top-p. It draws on the CPU, so a seed means the same on any device."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p = temperature, top_p
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def draw(self, logits: Tensor) -> int:
        if not (best := logits.max()).isfinite():
            raise ModelError("Its logits for the next token are not finite numbers, so its weights are damaged.")
        if self._temperature == 0:
            return int(logits.argmax())
        probabilities = ((logits.double() - best) / self._temperature).softmax(0)
        if self._top_p < 1:  # keep the fewest tokens whose probabilities add up to it
            ordered, tokens = probabilities.sort(descending=True, stable=True)
            probabilities[tokens[1:][ordered.cumsum(0)[:-1] >= self._top_p]] = 0
        return int(torch.multinomial(probabilities.cpu(), 1, generator=self._generator))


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

    def add(self, token: int) -> str:
        """Add a token, and return the text that can now be shown."""
        self._unread.append(token)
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


def _partial_match(text: str, markers: Sequence[str]) -> int:
    """Count the characters at the end of the text that may be the beginning of one of the markers."""
    starts = (marker[:count] for marker in markers for count in range(1, len(marker)))
    return max(map(len, filter(text.endswith, starts)), default=0)
