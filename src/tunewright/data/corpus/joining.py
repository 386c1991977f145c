"""Documents to samples. A place is the mark of a record, and how far into what begins there the samples have come."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tunewright.data.corpus.order import draw
from tunewright.data.corpus.protocol import Place, Sample
from tunewright.data.corpus.shuffling import Mark
from tunewright.data.encoder import Example, sides_of

_POOL = 32  # samples' worth of documents are fitted together


@dataclass(frozen=True)
class Document:
    mark: Mark
    whole: Example
    pieces: Sequence[Example]  # the same, in windows if it is too long


Join = Callable[[Iterator[Document], int, int], Iterator[tuple[Sample, Place]]]


def alone(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Place]]:
    for document in documents:
        for number, piece in enumerate(document.pieces[done:], done + 1):
            yield [piece], [*document.mark, number]
        done = 0


def filled(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Place]]:
    """No document is cut. The longest left in a pool joins the first sample that has room for it."""
    for first in documents:
        pool, tokens = list(_apart(first)), len(first.whole)
        while tokens < _POOL * length and (document := next(documents, None)):
            pool += _apart(document)
            tokens += len(document.whole)
        samples, room = list[list[Example]](), list[int]()
        for piece in sorted(pool, key=len, reverse=True):
            if (index := next((i for i, left in enumerate(room) if len(piece) <= left), len(room))) == len(room):
                samples.append([])
                room.append(length)
            samples[index].append(piece)
            room[index] -= len(piece)
        order = sorted(range(len(samples)), key=lambda index: draw(*first.mark, index))
        for number, index in enumerate(order[done:], done + 1):
            yield samples[index], [*first.mark, number]
        done = 0


def _apart(document: Document) -> Iterator[Example]:
    """Each example of a conversation finds its own sample."""
    return (replace(example, earlier=()) for example in sides_of(document.pieces))


def cut(documents: Iterator[Document], length: int, done: int) -> Iterator[tuple[Sample, Place]]:
    """A document that overflows a sample goes on in the next, from its last token. One with images stands alone."""
    sample, room, place = list[Example](), length, list[int]()
    for document in documents:
        whole = document.whole
        if whole.images and sample:
            yield sample, place
            sample, room = [], length
        while done < len(whole) - 1:
            part = slice(done, done + room)
            sample.append(piece := replace(whole, ids=whole.ids[part], loss_mask=whole.loss_mask[part].copy()))
            piece.loss_mask[0] = False
            done, room = done + len(piece) - 1, room - len(piece)
            place = [*document.mark, done]
            if room < 2 or whole.images:
                yield sample, place
                sample, room = [], length
        done = 0
    if sample:
        yield sample, place
