"""Examples that begin alike, and a step on them with and without sharing."""

import random
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from tunewright import Spec
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.data.dataset import read_examples
from tunewright.data.encoder import Encoder
from tunewright.data.packing import make_micro_batch
from tunewright.data.prefixes import find_prefixes

from support import tiny


def write_pages(folder, images=True):
    """Rows with a long introduction. Two pages have the same size, and each has several questions."""
    rng, rows = random.Random(0), []
    introduction = " ".join(rng.choices(tiny.WORDS, k=90))
    for page in range(3):
        pixels = np.random.default_rng(page).integers(0, 256, (160, 160 - 50 * (page == 2), 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{page}.png")
        caption = " ".join(rng.choices(tiny.WORDS, k=70))
        for _ in range(2 + page):
            question, answer = (" ".join(rng.choices(tiny.WORDS, k=rng.randint(1, most))) for most in (20, 9))
            row = chat_row(f"{caption} {question}", answer, f"{page}.png" if images else None)
            rows.append({"messages": [{"role": "system", "content": introduction}, *row["messages"]]})
    return write_rows(folder / "rows.jsonl", rows)


class Pages:
    """Grows random trees of examples from the beginnings of a file's rows."""

    def __init__(self, folder, file):
        self.encoder = encoder = Encoder(folder, Spec().data)
        self.rows = read_examples(str(file), encoder)[0]
        self.image_token = encoder.vision and encoder.tokenizer.convert_tokens_to_ids(encoder.vision.placeholder)

    def tree(self, seed, count=6):
        """Each example leaves another at any place: at its end, or with nothing more, which can make a duplicate."""
        rng = np.random.default_rng(seed)
        examples = [self.rows[index] for index in rng.choice(len(self.rows), 2, replace=False)]
        while len(examples) < count:
            parent = examples[rng.integers(len(examples))]
            least = len(self._row_of(parent)) if parent.images else 2  # a processor checks the text around its images
            kept = rng.choice([len(parent), rng.integers(least, len(parent) + 1)])
            more = rng.integers(20, 300, rng.choice([0, 1, 2, 9, 70]), np.int32)
            examples.append(replace(parent, ids=np.concatenate([parent.ids[:kept], more])))
        masks = [(rng.random(len(one)) < 0.3) & (one.ids != self.image_token) for one in examples]
        return [replace(examples[index], loss_mask=masks[index]) for index in rng.permutation(count)]

    def _row_of(self, example):
        return next(row for row in self.rows if row.line == example.line)

    def micro_batch(self, examples, *, shared, mtp_depth=0, padding=0):
        prefixes = find_prefixes(examples, self.image_token, mtp_depth) if shared else ()
        return make_micro_batch(examples, self.encoder.media, padding, prefixes)


def step(model, batch, mtp_depth=0):
    """The losses and the gradients, and then the experts' loads."""
    model.zero_grad()
    loss = tiny.run_batch(model.train(), [batch], 0.3 * bool(mtp_depth), mtp_depth)
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"losses": loss.means} | gradients, torch.zeros(0) if loss.expert_loads is None else loss.expert_loads
