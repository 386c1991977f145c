"""One answer, a token at a time: drawing each, and turning them into text that can be shown at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.supervision import Framing
from tunewright.errors import ModelError

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Sampler:
    """Draws are made on the host, so a seed means the same on any device."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        self._temperature, self._top_p, self._generator = temperature, top_p, torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def draw(self, logits: Tensor) -> int:
        if not (best := logits.max()).isfinite():
            raise ModelError("Its scores for the next token are not finite numbers, so its weights are damaged.")
        if self._temperature == 0:
            return int(logits.argmax())
        chances = ((logits.double() - best) / self._temperature).softmax(0)
        if self._top_p < 1:  # the fewest of the likeliest tokens whose chances reach it
            ordered, tokens = chances.sort(descending=True, stable=True)
            chances[tokens[1:][ordered.cumsum(0)[:-1] >= self._top_p]] = 0
        return int(torch.multinomial(chances.cpu(), 1, generator=self._generator))


class Transcript:
    """It holds back part of a character, and whatever may turn out to be the start of a stop sequence."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], before: Sequence[int] = ()) -> None:
        """`before` is what the text continues. A token's text may depend on the one before it, for a space."""
        self._decode, self._stops = decode, stops
        self._read, self._unread, self._held = list(before), list[int](), ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._unread.append(token)
        text = self._pending()
        if text and not text.endswith(_UNFINISHED):
            self._read, self._unread = self._unread, []
            self._held += text
        elif any(stop in self._held + text.rstrip(_UNFINISHED) for stop in self._stops):
            return self.finish()
        return self._release(len(self._held) - _unfinished(self._held, self._stops))

    def finish(self) -> str:
        self._held += "" if self.stopped else self._pending()
        return self._release(len(self._held))

    def _pending(self) -> str:
        return self._decode(self._read + self._unread)[len(self._decode(self._read)) :]

    def _release(self, count: int) -> str:
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self.stopped, self._held, count = True, self._held[: min(found)], min(found)
        text, self._held = self._held[:count], self._held[count:]
        return text


class AnswerReader:
    """Removes the chat template's own markup from generated text as it arrives, such as gpt-oss's channel headers.

    Whatever markup the model reasons in, the reasoning comes out in think tags, before the answer.
    """

    def __init__(self, framing: Framing) -> None:
        self._framing, self._held, self._at_start = framing, "", True

    def add(self, piece: str) -> str:
        """The text that is now certain."""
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
        end = len(self._held) - _unfinished(self._held, [framing.after_reasoning, framing.after_answer + "\0"])
        text, self._held = self._held[:end], self._held[end:]
        return shown + text

    def finish(self) -> str:
        return self._held.removesuffix(self._framing.after_answer)


def _unfinished(text: str, markers: Sequence[str]) -> int:
    """How many of the text's last characters may be the beginning of one of these."""
    starts = (marker[:count] for marker in markers for count in range(1, len(marker)))
    return max(map(len, filter(text.endswith, starts)), default=0)
