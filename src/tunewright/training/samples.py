"""What a run keeps of its training data, so that later checks work after the data has gone.

The probe is one example, on which a merged model is compared with the trained one. The prompt digests tell an
evaluation which of its rows were trained on; they ignore case and spacing, and compare images by their pixels.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from tunewright.config.spec import Spec
from tunewright.data.columns import Columns
from tunewright.data.conversation import Conversation, Message, images_in, text_of
from tunewright.data.encoder import Example
from tunewright.data.files import RawRow, describe_line
from tunewright.data.images import open_images, pixel_digest
from tunewright.data.packing import MicroBatch
from tunewright.data.questions import parse_question
from tunewright.data.rows import RowKind
from tunewright.data.schemas import parse_row
from tunewright.data.sources import find_rows, format_of, is_streaming
from tunewright.data.supervision import styles_of
from tunewright.errors import DataError, TunewrightError
from tunewright.models.base import Model
from tunewright.runs import atomic
from tunewright.runs.folder import STYLES, Run, read_inputs, run_at
from tunewright.training.objectives import objective_of
from tunewright.weights.io import load_tensors, save_with_checksum

PROBE = "probe.safetensors"
PROMPTS = "prompts.bin"  # the sorted digests, followed by the SHA-256 of them all

_PROBE_POSITIONS = 256
_DIGEST_BYTES, _CHECKSUM_BYTES = 8, 32
_UNKNOWN = bytes(_DIGEST_BYTES)  # stands for prompts that were trained on, but cannot be listed
_MAX_STREAMED_BYTES = 2**28  # reading more than this just for the digests would defeat the point of streaming
_MAX_STYLE_ROWS = 5000


def save_probe(run: Path, example: MicroBatch) -> None:
    with atomic.staged(run / PROBE) as draft:
        save_with_checksum(draft, {"ids": example.ids, "supervised": example.loss_mask, **example.media[0]})


def probe_prompt(run: Path) -> list[int]:
    """Return the probe's tokens up to the start of its last trained answer."""
    probe = load_tensors(run / PROBE)
    starts = (probe["supervised"].int().diff() == 1).nonzero()
    return probe["ids"][: int(starts[-1]) + 1].tolist() if len(starts) else []


def probe_length(run: Path) -> int:
    return len(load_tensors(run / PROBE)["ids"])


@torch.no_grad()
def probe_logits(model: Model, run: Path) -> Tensor:
    """Return the model's logits at the probe's last positions."""
    media = load_tensors(run / PROBE)
    ids, loss_mask = media.pop("ids"), media.pop("supervised")
    hidden = model.eval()(MicroBatch(ids, loss_mask, (len(ids),), (media,))).hidden
    return model.logits(hidden[-_PROBE_POSITIONS:]).float().cpu()


def save_prompts(run: Run, spec: Spec, examples: Sequence[Example], on_each: Callable[[], None]) -> None:
    """Save digests of the training examples' prompts, and of those that any initial adapters were trained on."""
    if (run.path / PROMPTS).exists():
        return
    digests = set[bytes]()
    with suppress(DataError):  # training itself reports a bad file in streamed data
        image_digests = (
            None if is_streaming(spec) else {one.origin: "" if one.scoring else one.image_digest for one in examples}
        )
        digests = _digest_training_data(spec, image_digests, on_each)
    if digests:
        content = b"".join(sorted(digests | _inherited_digests(spec)))
        with atomic.staged(run.path / PROMPTS) as draft:
            draft.write_bytes(content + hashlib.sha256(content).digest())


def trained_on(run: Run, prompts: Iterable[Conversation]) -> list[bool] | None:
    """Return whether the run was trained on each prompt, or None if that is unknown."""
    if not (digests := _run_digests(run)):
        return None
    seen = [_digest(prompt.messages, _pixels(prompt.images)) in digests for prompt in prompts]
    return seen if any(seen) or _UNKNOWN not in digests else None


def is_from_first_release(run: Run) -> bool:
    """Return whether release 0.1.0 began this run. That release did not record the styles of its answers."""
    return STYLES not in read_inputs(run)


def training_styles(spec: Spec) -> set[str]:
    """Return the answer styles in the first rows of the training data, as far as they can still be read."""
    styles = set[str]()
    with suppress(TunewrightError):
        for _, conversation in () if is_streaming(spec) else islice(_read_training_data(spec), _MAX_STYLE_ROWS):
            if conversation:
                styles |= styles_of(conversation)
    return styles


def _run_digests(run: Run) -> set[bytes]:
    """Return the digests that the run saved or, failing that, those of its training data."""
    if saved := _read_digests(run.path):
        return saved
    own = _recompute_digests(run)
    return own | _inherited_digests(run.spec, but=run) if own else set()


def _inherited_digests(spec: Spec, but: Run | None = None) -> set[bytes]:
    """Return the digests of the run that `lora.init` names. They are unknown for a folder of adapters."""
    if not spec.lora.init:
        return set()
    earlier = run_at(Path(spec.lora.init).expanduser())
    is_other = earlier.exists() and not (but and earlier.path.samefile(but.path))
    return (_run_digests(earlier) if is_other else set()) or {_UNKNOWN}


def _read_digests(folder: Path) -> set[bytes]:
    """Read the saved digests. There are none if the file is absent or damaged."""
    try:
        stored = (folder / PROMPTS).read_bytes()
    except OSError:
        return set()
    content = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() != stored[-_CHECKSUM_BYTES:]:
        return set()
    return {content[start : start + _DIGEST_BYTES] for start in range(0, len(content), _DIGEST_BYTES)}


def _recompute_digests(run: Run) -> set[bytes]:
    """Digest the run's training data again, unless it has gone or its number of rows has changed."""
    spec = run.spec
    reports = [start["data"][0] for start in run.events("start") if "data" in start]
    counts = [report["rows"] + report["skipped"] for report in reports]
    try:
        if counts and not is_streaming(spec) and sum(1 for _ in _records(spec)) not in counts:
            return set()
        return _digest_training_data(spec, None, lambda: None)
    except (TunewrightError, OSError):
        return set()


def _digest_training_data(
    spec: Spec, image_digests: Mapping[str, str] | None, on_each: Callable[[], None]
) -> set[bytes]:
    """Digest the prompt of every trained turn.

    `image_digests` selects rows by their origin, and saves opening their images again. Without it, all rows count.
    """
    digests = set[bytes]()
    for record, row in _read_training_data(spec):
        on_each()
        origin = describe_line(record.line, record.file)
        if not row or (image_digests is not None and origin not in image_digests):
            continue
        known = image_digests[origin] if image_digests and not record.where else ""  # rows may share a line
        with suppress(DataError):  # training skipped a row with a bad image too
            for turn in row.trained:
                images = row.images[: sum(len(images_in(message)) for message in row.messages[:turn])]
                pixels = known if known and images == row.images else _pixels(images)
                digests.add(_digest(row.messages[:turn], pixels))
    return digests


def _read_training_data(spec: Spec) -> Iterator[tuple[RawRow, Conversation | None]]:
    """Yield each record of the training data with its conversation, or with None if it is bad or is plain text."""
    kind = RowKind.of(spec)
    columns = Columns.of(spec.data, pairs=kind.pairs)
    for record in _records(spec):
        content: object = None
        with suppress(DataError):
            if kind.sampling:
                content = parse_question(record, columns, bool(kind.sampling.metrics), spec.data.confined).answered
            else:
                content = parse_row(record.row(), record.image_root(spec.data.confined), columns).content
        yield record, content if isinstance(content, Conversation) else None


def _records(spec: Spec) -> Iterator[RawRow]:
    """Yield the training data's records, or nothing for a corpus that is large or is not made of rows."""
    data = spec.data
    names = list(data.blend) or [data.path]
    formats = {format_of(name, data.format) for name in names}
    if objective_of(spec).trains_on_every_token or formats - {"auto", "rows", "customizer"}:
        return
    sources = [find_rows(name, data.format) for name in names]
    files = (file for source in sources for file in source.files.values())
    if is_streaming(spec) and sum(file.stat().st_size for file in files) > _MAX_STREAMED_BYTES:
        return
    for source in sources:
        yield from source.rows(Columns.of(data).known)


def _pixels(images: Sequence[str]) -> str:
    return pixel_digest(open_images(images)) if images else ""


def _digest(messages: Sequence[Message], pixels: str) -> bytes:
    turns = [(message["role"], text_of(message).casefold().split()) for message in messages]
    content = json.dumps([[turn for turn in turns if turn != ("system", [])], pixels])
    return hashlib.blake2b(content.encode(), digest_size=_DIGEST_BYTES).digest()
