"""Greedy answers for many conversations, in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunewright.data.encoder import Encoder, Example
from tunewright.data.packing import make_micro_batch, prefetched
from tunewright.inference.sampling import AnswerReader
from tunewright.models.base import Model


@dataclass(frozen=True)
class Answer:
    text: str  # all that the model generated, reasoning included, without the chat template's markup
    finished: bool  # false if the limit on new tokens cut it off


def answer(
    model: Model, encoder: Encoder, prompts: Sequence[Example], max_new_tokens: int, batch_size: int, pack_tokens: int
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's index and its answer, a batch at a time. Prompts of similar length share a batch."""
    model.eval()
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    packs = prefetched(lambda batch: make_micro_batch([prompts[index] for index in batch], encoder.media), batches)
    for batch, pack in zip(batches, packs, strict=True):
        for index, ids in zip(batch, model.generate(pack, max_new_tokens, encoder.stop_ids, pack_tokens), strict=True):
            finished = ids[-1] in encoder.stop_ids
            reader = AnswerReader(encoder.framing)
            yield index, Answer(reader.add(encoder.decode(ids[:-1] if finished else ids)) + reader.finish(), finished)
