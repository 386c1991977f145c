"""Sampling answers from the model that is being trained, for the objectives that learn from their own answers.

The sampler runs on the trainer's own weights, so there is no second copy to keep up to date. With several processes,
each answers its share of the prompts, and then all of them train on all the answers as on any other batch.
"""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from tunewright.data.encoder import Example, Media
from tunewright.data.files import threaded_map
from tunewright.data.packing import MicroBatch, make_micro_batch
from tunewright.models.generation import AnswerText, Completion, Request, Sampling, Transcript
from tunewright.runs.folder import seed_for
from tunewright.training import hardware
from tunewright.training.objectives import SamplingPlan
from tunewright.training.trainer import PackedBatch, Trainer

_MOST_SLOTS = 512
_USABLE_SHARE = 0.9  # of the free memory
_SHOWN_EVERY, _SHOWN_CHARACTERS = 10, 2000


@dataclass(eq=False)
class Rollout:
    """One sampled answer. An objective with rewards fills in the last two fields."""

    row: int  # its prompt's position in the batch
    tokens: list[int]  # with the stop token, if one ended it
    logprobs: list[float]  # the sampler's, at its temperature, for those that can be trained on
    routes: tuple[np.ndarray, ...]
    text: str
    finished: bool  # false if it was cut off
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None  # their weighted sum


@dataclass(frozen=True)
class SampledBatch(PackedBatch):
    """Its rows are the answers that are trained on, each after its prompt."""

    rollouts: Mapping[Example, Rollout] = field(default_factory=dict)


class Sampler:
    def __init__(self, trainer: Trainer, plan: SamplingPlan) -> None:
        """Call this once every model has loaded, and before the optimizer has any state."""
        assert trainer.data.encoder
        self._trainer, self._plan, self._encoder = trainer, plan, trainer.data.encoder
        model, world = trainer.model, trainer.world
        free = hardware.free_bytes(model.device, trainer.spec.train.memory_gib)
        free //= world.local_size if model.device.type == "cpu" else 1
        trained = sum(one.shard.count for one in trainer.parallel.parameters.values())
        self._gradient_bytes, self._at_first = 4 * trained, self._allocated_bytes()
        self._usable_bytes = int(_USABLE_SHARE * free)
        self._token_bytes = model.token_bytes(model.dtype)
        # transformers' own code finds the images by their token, so there an answer ends if the model writes it.
        image_token = None if model.shares_prefixes else trainer.data.image_token
        self._image_ids = set() if image_token is None else {image_token}
        self.stop_ids = self._image_ids | (set() if plan.ignore_eos else self._encoder.stop_ids)
        self._seconds = 0.0

    def read_prompts(self, rows: Sequence[Example]) -> PackedBatch:
        """Give each of this process's prompts a micro-batch of its own, with its images."""
        world, read = self._trainer.world, partial(make_micro_batch, media=self._trainer.pinned_media)
        return PackedBatch(rows, list(threaded_map(read, ([row] for row in rows[world.rank :: world.size]))))

    def sample(self, batch: PackedBatch, *, greedy: bool = False) -> list[Rollout]:
        """Answer this process's prompts. Its random numbers depend only on the seed, the step and the row's place."""
        trainer, model, plan, started = self._trainer, self._trainer.model, self._plan, time.perf_counter()
        sampling = Sampling() if greedy else Sampling(plan.temperature, tempered_logprobs=True)
        is_training = model.training

        def request(row: int, prompt: MicroBatch) -> Request:
            place = trainer.spec.train.seed, "sample", trainer.step * is_training, row
            rngs = (random.Random(seed_for(*place, n)) for n in range(1 if greedy else plan.generations))
            return Request(prompt, [Completion(plan.max_new_tokens, self.stop_ids, sampling, rng) for rng in rngs])

        own = range(len(batch.rows))[trainer.world.rank :: trainer.world.size]
        requests = {row: request(row, prompt) for row, prompt in zip(own, batch.micro_batches, strict=True)}
        longest_first = iter(sorted(requests.values(), key=lambda one: -one.length))
        trainer.optimizer.zero_grad()
        poll = partial(next, longest_first, None)
        scheduler = model.scheduler(poll, _MOST_SLOTS, self._spare_bytes(), self._token_bytes)
        scheduler.records_routes = is_training
        try:
            with model.keeping_casts(self._gradient_bytes):  # in the memory that the gradients have left
                for _ in model.eval().complete(scheduler):
                    trainer.world.advance()
        finally:
            model.train(is_training)
        self._seconds = time.perf_counter() - started
        return [self._rollout(row, one) for row, asked in requests.items() for one in asked.completions]

    def gather(self, own: list[Rollout]) -> list[Rollout]:
        """Return every process's rollouts, in the order of their prompts."""
        return sorted((one for some in self._trainer.runner.all_gather(own) for one in some), key=lambda one: one.row)

    def pack(self, prompts: PackedBatch, trained: Sequence[Rollout], fields: Mapping[str, Any]) -> SampledBatch:
        """Pack the rollouts that are trained on. Those of one prompt share its tokens and its images."""
        rollouts = {_example(prompts.rows[one.row], one): one for one in trained}
        read = {batch.rows[0]: batch.media[0] for batch in prompts.micro_batches}

        def media(example: Example) -> Media:
            prompt = prompts.rows[rollouts[example].row]
            own = read[prompt] = read.get(prompt) or self._trainer.pinned_media(prompt)
            answer = 0, len(example) - len(prompt)
            return {name: F.pad(x, answer) if x.shape == (1, len(prompt)) else x for name, x in own.items()}

        micro_batches = self._trainer.pack(list(rollouts), media).micro_batches if rollouts else []
        return SampledBatch(list(rollouts), micro_batches, fields, rollouts)

    def step_fields(self, prompts: Sequence[Example], rollouts: Sequence[Rollout]) -> dict[str, Any]:
        """Describe a step's sampling for its event. Every tenth step, and the first and last, show some answers."""
        step, logprobs = self._trainer.step, [value for one in rollouts for value in one.logprobs]
        fields = describe_answers(rollouts) | {
            "rows": len(prompts),
            "images": sum(len(prompt.images) for prompt in prompts),
            "entropy": -fmean(logprobs or [0]),
            "sampled_tokens": len(logprobs),
            "sampling_seconds": round(self._seconds, 4),
        }
        is_shown = step in (1, self._trainer.steps) or step % _SHOWN_EVERY == 0
        return fields | ({"answers": _shown(prompts, rollouts)} if is_shown else {})

    def _spare_bytes(self) -> int:
        """Return the room for the cache. Training keeps Adam's two moments, and any buffers for offloaded layers."""
        kept = max(2 * self._gradient_bytes, self._allocated_bytes() - self._at_first)
        return self._usable_bytes - kept - self._gradient_bytes

    def _allocated_bytes(self) -> int:
        device = self._trainer.model.device
        return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0

    def _rollout(self, row: int, completion: Completion) -> Rollout:
        tokens, text = completion.tokens, AnswerText(Transcript(self._encoder.decode, ()), self._encoder.framing)
        text.read(completion)
        kept = len(tokens) - (tokens[-1] in self._image_ids)
        finished = text.finished and kept == len(tokens)
        prompt_routes, later = completion.routes[:1], completion.routes[1:]
        routes = (*prompt_routes, *([np.concatenate(later)] if later else []))
        return Rollout(row, tokens, completion.logprobs[:kept], routes, text.text, finished)


def describe_answers(rollouts: Sequence[Rollout]) -> dict[str, float]:
    return {
        "answer_length": fmean(len(one.tokens) for one in rollouts),
        "cut_off": fmean(not one.finished for one in rollouts),
    }


def _example(prompt: Example, rollout: Rollout) -> Example:
    ids = np.concatenate([prompt.ids, np.array(rollout.tokens[: len(rollout.logprobs)], np.int32)])
    return replace(prompt, ids=ids, loss_mask=np.arange(len(ids)) >= len(prompt), scoring=None, routes=rollout.routes)


def _shown(prompts: Sequence[Example], rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    """Return the best and the worst answer to the prompt whose rewards differ the most."""
    scored = [one for one in rollouts if one.reward is not None] or rollouts
    groups = (sorted(group, key=lambda one: one.reward or 0) for _, group in groupby(scored, key=lambda one: one.row))
    worst, best = max(
        ((one[0], one[-1]) for one in groups), key=lambda ends: (ends[1].reward or 0) - (ends[0].reward or 0)
    )
    prompt = prompts[best.row]
    asked = {"row": prompt.origin, "prompt": prompt.text[-_SHOWN_CHARACTERS:]}
    return [
        asked | {"answer": one.text[-_SHOWN_CHARACTERS:], "reward": one.reward, "cut_off": not one.finished}
        for one in dict.fromkeys([best, worst])
    ]
