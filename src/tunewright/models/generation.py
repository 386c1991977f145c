"""What every family's generation shares: requests, their admission to a batch, and the choice of each next token.

The tokens then become text, which can be streamed as they arrive.
"""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.data.chat_template import END_THINK, THINK
from tunewright.data.packing import MicroBatch
from tunewright.data.supervision import Framing
from tunewright.errors import ModelError
from tunewright.kernels.backend import send

_ROWS_AT_ONCE = 32  # since sampling makes several float64 copies of their logits
# A prefill reads every expert however few prompts it has, and so takes as long as several decoding steps. In a large
# batch some answer ends at every step. New prompts therefore wait for this share of the slots, or for so many steps.
_LEAST_FREE, _MOST_STEPS = 1 / 8, 32
_LENGTH_BLOCK = 256  # tokens
_PARTIAL_CHARACTER = "\ufffd"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. As in transformers, the temperature acts first, then top-k, and then top-p."""

    temperature: float = 0  # 0 is greedy
    top_p: float = 1
    top_k: int = 0  # 0 keeps every token
    top_logprobs: int = 0  # how many of the likeliest tokens to report beside the chosen one
    tempered_logprobs: bool = False  # whether log-probabilities are those at this temperature, and not at 1

    @property
    def is_plain(self) -> bool:
        """Whether the likeliest token is all that it needs."""
        return not (self.temperature or self.top_logprobs)


@dataclass(eq=False)
class Completion:
    """One continuation of a prompt. It has its own random numbers, so the rest of its batch does not affect it.

    Log-probabilities are the model's own, as training computes them. If the scheduler asks for `routes`, they are the
    experts that each token was sent to, as arrays of [tokens, MoE layers, top k]. The prompt's come first, and the
    last token has none, since it never passes through the model.
    """

    max_tokens: int
    stop_ids: Collection[int] = ()
    sampling: Sampling = field(default_factory=Sampling)
    rng: random.Random = field(default_factory=random.Random)
    on_token: Callable[["Completion"], object] | None = None  # it may set `done`
    on_error: Callable[[ModelError], None] | None = None  # without it, an error stops the whole batch
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one ended it
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[tuple[int, float]] = field(default_factory=list)  # in the latest token's place
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    done: bool = False

    @property
    def has_stop_token(self) -> bool:
        return self.tokens[-1] in self.stop_ids

    def add(self, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            error = ModelError("The model's logits are not finite numbers, so its weights are damaged.")
            if not self.on_error:
                raise error
            self.done = True
            self.on_error(error)
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.done = self.has_stop_token or len(self.tokens) >= self.max_tokens
        if self.on_token:
            self.on_token(self)


@dataclass(frozen=True)
class Request:
    """One prompt, and the completions to generate from it."""

    prompt: MicroBatch
    completions: Sequence[Completion]
    tuned: bool = True  # if not, the base model answers, without any adapters that are attached
    withdraw: Callable[[], bool] = lambda: False  # is asked while it waits for slots, and says whether to drop it

    @property
    def length(self) -> int:
        """The most tokens that one of its sequences can reach."""
        return self.prompt.tokens + max(one.max_tokens for one in self.completions)


class Scheduler:
    """Admits requests to a batch in the order of their arrival."""

    def __init__(self, poll: Callable[[], Request | None], slots: Callable[[int], int], prefill_tokens: int) -> None:
        """`poll` returns the next request, if one has arrived. `slots` says how many sequences of a length fit."""
        self.slots, self.prefill_tokens = slots, prefill_tokens
        self.records_routes = False  # of sampled tokens, in the families that run packed
        self._poll = poll
        self._next: Request | None = None
        self._steps = 0  # since the last admission

    def admit(self, running: int = 0, length: int = 0) -> list[Request]:
        """Return the requests that fit beside so many running sequences, which may reach `length` tokens."""
        admitted: list[Request] = []
        self._steps += 1
        if running and self._steps < _MOST_STEPS and (slots := self.slots(length)) - running < int(_LEAST_FREE * slots):
            return admitted
        while request := self._next or self._poll():
            if request.withdraw():
                self._next = None
                continue
            length, self._next = max(length, request.length), request
            free = self.slots(length) - running
            if len(request.completions) > free and running:
                break
            # A request that is too large even for an empty batch is taken in parts.
            now, later = request.completions[: max(free, 1)], request.completions[max(free, 1) :]
            self._next = replace(request, completions=later) if later else None
            admitted.append(replace(request, completions=now))
            running, self._steps = running + len(now), 0
        return admitted


def by_tuning(requests: Sequence[Request]) -> list[list[Request]]:
    """Separate the base model's requests from the tuned one's."""
    return [alike for tuned in (False, True) if (alike := [one for one in requests if one.tuned == tuned])]


def cache_length(length: int) -> int:
    """Round a length up, so that the KV cache need not be resized for every prompt that is a little longer."""
    return -(-length // _LENGTH_BLOCK) * _LENGTH_BLOCK


def likeliest_tokens(logits: Tensor) -> Tensor:
    """Return each row's likeliest token and its log-probability, [rows, 2], without waiting for the GPU."""
    parts = logits.split(_ROWS_AT_ONCE)
    return torch.cat([_with_logprobs(some.argmax(1), some.log_softmax(1, torch.float32)) for some in parts])


def choose_tokens(completions: Sequence[Completion], logits: Tensor) -> None:
    """Add a token to each completion, from its row of the logits."""
    starts = range(0, len(completions), _ROWS_AT_ONCE)
    chosen = [_choose(completions[at : at + _ROWS_AT_ONCE], logits[at : at + _ROWS_AT_ONCE]) for at in starts]
    for completion, (token, logprob) in zip(completions, torch.cat(chosen).tolist(), strict=True):
        completion.add(int(token), logprob)


def _with_logprobs(tokens: Tensor, logprobs: Tensor) -> Tensor:
    """One tensor takes one copy to the host. Float32 holds a token's id exactly."""
    return torch.cat([tokens[:, None], logprobs.gather(1, tokens[:, None])], dim=1)


def _choose(completions: Sequence[Completion], logits: Tensor) -> Tensor:
    tokens, scaled = logits.argmax(1), logits
    temperatures = [one.sampling.temperature if one.sampling.tempered_logprobs else 1 for one in completions]
    if {*temperatures} != {1}:
        scaled = logits / send(torch.tensor(temperatures, dtype=torch.float32), logits.device)[:, None]
    logprobs = scaled.log_softmax(1, torch.float32)
    if sampled := [row for row, one in enumerate(completions) if one.sampling.temperature]:
        rows = send(torch.tensor(sampled), logits.device)
        tokens[rows] = _sample([completions[row] for row in sampled], logits[rows])
    if count := max(one.sampling.top_logprobs for one in completions):
        values, indices = (part.tolist() for part in logprobs.topk(min(count, logits.shape[1])))
        for row, one in enumerate(completions):
            one.likeliest = list(zip(indices[row], values[row], strict=True))[: one.sampling.top_logprobs]
    return _with_logprobs(tokens, logprobs)


def _sample(completions: Sequence[Completion], logits: Tensor) -> Tensor:
    """Invert each row's distribution at one number from the host, so that a seed means the same on any device."""
    vocabulary, samplings = logits.shape[1], [one.sampling for one in completions]
    settings = [(one.temperature, one.top_k or vocabulary, one.top_p) for one in samplings]
    numbers = [(*own, one.rng.random()) for own, one in zip(settings, completions, strict=True)]
    temperature, top_k, top_p, drawn = send(torch.tensor(numbers, dtype=torch.float64), logits.device).split(1, dim=1)
    weights = ((logits.double() - logits.amax(1, keepdim=True)) / temperature).exp_()
    if any(one.top_k or one.top_p < 1 for one in samplings):
        order = logits.argsort(dim=1, descending=True, stable=True)
        ranks, ordered = torch.arange(vocabulary, device=logits.device), weights.gather(1, order)
        ordered *= ranks < top_k
        totals = ordered.cumsum(1)  # keep the fewest tokens whose probabilities add up to top-p
        ordered *= ranks <= torch.searchsorted(totals, top_p * totals[:, -1:])
        weights.scatter_(1, order, ordered)
    totals = weights.cumsum(1)
    tokens = torch.searchsorted(totals, drawn * totals[:, -1:], right=True)[:, 0]
    return tokens.clamp_(max=vocabulary - 1)  # a NaN finds no token


# From tokens to text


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
