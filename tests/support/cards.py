"""Model cards as their readers use them, and the trained model that they should give."""

import contextlib
import io
import shlex
from pathlib import Path

import torch
import yaml
from markdown_it import MarkdownIt

from tunewright.data.conversation import Conversation
from tunewright.data.encoder import Encoder
from tunewright.data.packing import make_micro_batch
from tunewright.inference.trained import TrainedRun

from support import tiny


def read_card(folder):
    """Return the card's front matter and its Markdown."""
    _, front, text = f"\n{(folder / 'README.md').read_text()}".split("\n---\n", 2)
    return yaml.safe_load(front), text


def blocks(folder, language):
    tokens = MarkdownIt().parse(read_card(folder)[1])
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def run_card(folder):
    """Run the card's Python, and return the names that it defines."""
    (code,), names = blocks(folder, "python"), {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(code, names)
    return names


def flags(command):
    """A `vllm serve` command's model, and the value of each flag, which is True for a switch."""
    _, _, model, *words = shlex.split(command)
    values = [True if word.startswith("--") else word for word in [*words[1:], "--"]]
    return {"model": model} | {word: value for word, value in zip(words, values, strict=True) if word.startswith("--")}


def our_prompt(run, question, images=()):
    """Return the prompt that we make for the question, as a micro-batch."""
    encoder = Encoder(Path(run.spec.model.path), run.spec.data)
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}] if images else question
    row = Conversation([{"role": "user", "content": content}], None, tuple(map(str, images)), frozenset())
    return make_micro_batch([encoder.encode_prompt(row)], encoder.media)


@torch.no_grad()
def trained_logits(run, question, images=()):
    """The prompt's tokens, and the trained model's logits for them."""
    trained, batch = TrainedRun.open(run), our_prompt(run, question, images)
    model = trained.base(tiny.CPU)[1]
    model.load(None, torch.float32, tiny.CPU)
    trained.apply(model)
    return batch.ids, model.logits(model.eval()(batch).hidden)
