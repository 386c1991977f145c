"""Sharding tensors and dealing examples, on seeded random cases; and saving in the background."""

import threading
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import tunewright
from tunewright.distributed.runner import assign_to_ranks, even_groups
from tunewright.runs.folder import checkpoint_folder
from tunewright.training import checkpoint as checkpoint_module
from tunewright.training import hardware
from tunewright.training.checkpoint import Snapshot
from tunewright.weights.io import ShardedCheckpoint, named_shards, save_tensors, shard_file_name
from tunewright.weights.matrix import ShardSpec

from support import tiny

SMALL = st.integers(1, 4)


def parts(whole, sections, ways, shards, axis):
    """As tp and then FSDP2 cut a tensor, beside what `torch.chunk` makes of it."""
    for way in range(ways):
        starts = accumulate(sections, initial=0)
        runs = [range(s + way * n // ways, s + (way + 1) * n // ways) for s, n in zip(starts, sections, strict=False)]
        spec = ShardSpec.all_of(whole.shape).along(axis, runs)
        split = torch.cat([section.chunk(ways, axis)[way] for section in whole.split(sections, axis)], axis)
        chunks = [*split.chunk(shards), *[split[:0]] * shards]
        for shard in range(shards):
            own, rows = spec.chunk(shard, shards)
            assert torch.equal(split[rows], chunks[shard])
            yield own, chunks[shard]


@given(st.lists(SMALL, min_size=1, max_size=3), SMALL, st.integers(1, 7), st.integers(1, 7), st.sampled_from([0, 1]))
def test_what_one_layout_saves_another_reads(tmp_path_factory, sizes, ways, shards, other_shards, axis):
    sections, folder = [size * ways for size in sizes], tmp_path_factory.mktemp("pieces")
    whole = torch.randn(sum(sections), 5).transpose(0, axis)
    for rank, (spec, part) in enumerate(parts(whole, sections, ways, shards, axis)):
        assert torch.equal(spec.of(whole), part)
        save_tensors(folder / shard_file_name("weights", rank), dict(named_shards("w", part, spec)))
    saved = ShardedCheckpoint(folder, "weights")
    assert torch.equal(saved.read("w"), whole)
    for spec, part in parts(whole, [sum(sections)], 1, other_shards, axis):
        assert torch.equal(spec.fill(torch.empty(spec.shape), lambda region: saved.read("w", region)), part)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 900), st.integers(1, 9), SMALL)
def test_every_row_is_dealt_once_and_no_group_is_a_pack_ahead(lengths, limit, groups, least):
    packs = [pack for pack in even_groups(lengths, limit, groups, least) if pack]
    sizes = [sum(lengths[row] for row in pack) for pack in packs]
    assert all(size <= limit or len(pack) == 1 for size, pack in zip(sizes, packs, strict=True))
    hands = assign_to_ranks(sizes, groups, least)
    assert len(hands) == groups and len({len(hand) for hand in hands}) == 1 and len(hands[0]) >= least
    held = [[number for number in hand if number is not None] for hand in hands]
    assert sorted(row for hand in held for number in hand for row in packs[number]) == list(range(len(lengths)))
    totals = [sum(sizes[number] for number in hand) for hand in held]
    assert max(totals) - min(totals) <= max(sizes)


@pytest.mark.parametrize("room", [True, False])
def test_training_goes_on_while_a_checkpoint_is_written(checkpoint, text_file, tmp_path, monkeypatch, room):
    """The disk answers only after the next step. With no room for a copy, training must wait for it instead."""
    spec = tiny.spec_for(checkpoint("dense"), text_file, "method=full", "train.max_steps=4", "train.save_every=2")
    plain, next_step, overtaken = tunewright.train(spec, tmp_path / "plain"), threading.Event(), []

    def slowly(*arguments):
        overtaken.append(next_step.wait(60 if room else 0.2))
        return save_tensors(*arguments)

    def listen(event):
        if (event["event"], event.get("step")) == ("step", 3):
            assert tunewright.Run(tmp_path / "slow").last_step == (0 if room else 2)
            next_step.set()

    monkeypatch.setattr(checkpoint_module, "_SMALL_BYTES", 0)
    monkeypatch.setattr(checkpoint_module, "save_tensors", slowly)
    if not room:
        monkeypatch.setattr(hardware, "host_share", lambda world: 50_000_000)
        monkeypatch.setattr(Snapshot, "nbytes", 30_000_000)
    slow = tunewright.train(spec, tmp_path / "slow", on_event=listen)
    assert overtaken[0] == room and [event["step"] for event in slow.events("checkpoint")] == [2, 4]
    for name in "weights", "optimizer":
        got, want = (load_file(checkpoint_folder(run, 2) / f"{name}.safetensors") for run in (slow, plain))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
