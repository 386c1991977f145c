"""Offloading, the memory cap, running out of memory, and what a GPU needs before weights load."""

import pytest
import torch

import tunewright
from tunewright.errors import RunError, SpecError
from tunewright.models.common.layers import Attention
from tunewright.models.registry import open_model
from tunewright.training import hardware
from tunewright.weights.offload import LayerOffloader

from support import tiny
from support.oracle import assert_near
from support.tiny import run_batch

CUDA = torch.device("cuda")


def loaded(folder, storage, recompute, streamed):
    model = open_model(folder, tiny.spec_for(folder), tiny.CPU)
    model.load(storage, torch.float32, tiny.CPU, streamed)
    model.recompute = recompute
    return model


@pytest.fixture
def copies(monkeypatch):
    """The layers that are copied to the device, in order."""
    copy, made = LayerOffloader._copy, []
    monkeypatch.setattr(LayerOffloader, "_copy", lambda self, *given: made.append(given[0]) or copy(self, *given))
    return made


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_lending_buffers_changes_no_bit_and_saves_copies(checkpoint, image_file, recompute, copies, monkeypatch):
    folder, lend, lent = checkpoint("vision", torch.bfloat16), LayerOffloader._lend, []

    def record(offloader):
        alias = lend(offloader)
        lent.append(alias is not None)
        return alias

    monkeypatch.setattr(LayerOffloader, "_lend", record)
    examples, pack = tiny.packer(folder, image_file)
    batches, found = [pack(examples[:1]), pack(examples[1:2])] * 2, []
    for layers in ((), (0, 1, 2, 3, 4)):
        model = loaded(folder, "compressed" if layers else "bf16", recompute, layers)
        if layers:
            model.offloading = tiny.LENDING
        adapters = tiny.adapt(model, "lora.projector=true")
        found.append((run_batch(model, batches, 0.3, 2).loss, tiny.gradients(adapters)))
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=0)
    assert sum(lent) == 2 * len(batches)
    assert len(copies) <= 4 + 5 * len(batches)  # with two buffers, each micro-batch would copy six layers


@pytest.mark.parametrize(
    ("name", "storage", "recompute", "fp8_matmuls"),
    [
        ("latent", "nvfp4", "selective", False),
        ("latent", "fp8", "full", False),
        ("latent", "bf16", "selective", True),
        ("dense", "bf16", "none", False),
        ("latent", "compressed", "selective", False),
        ("latent", "compressed", "full", True),
        ("dense", "compressed", "none", False),
    ],
)
def test_compressing_and_offloading_change_no_bit(checkpoint, text_file, name, storage, recompute, fp8_matmuls):
    folder = checkpoint(name, torch.bfloat16) if storage == "compressed" else checkpoint(name)
    (examples, pack), found = tiny.packer(folder, text_file), []
    for held, streamed in ((storage.replace("compressed", "bf16"), ()), (storage, (0, 1, 2, 4))):
        model = loaded(folder, held, recompute, streamed)
        assert any(one.dtype == torch.int16 for one in model.parameters()) == (held == "compressed")
        adapters = tiny.adapt(model)
        if fp8_matmuls:
            model.multiply_in_fp8()
        loss = run_batch(model, [pack(examples[:2]), pack(examples[2:3])], 0.3 * model.has_mtp, 2).loss
        found.append((loss, tiny.gradients(adapters), model.generate(pack(examples[:2]), 3, stop=())))
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=0)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_each_layer_is_sent_before_it_is_needed(checkpoint, text_file, recompute, monkeypatch):
    model, (examples, pack) = (
        loaded(checkpoint("moe"), None, recompute, range(5)),
        tiny.packer(checkpoint("moe"), text_file),
    )
    fetch, late, used = LayerOffloader.fetch, [], []

    def watched(self, layer):
        late.extend([layer] if layer not in self._held else [])
        used.extend([layer] if used[-1:] != [layer] else [])
        return fetch(self, layer)

    monkeypatch.setattr(LayerOffloader, "fetch", watched)
    tiny.adapt(model)
    run_batch(model, [pack(examples[:1])] * 2)
    assert used == [0, 1, 2, 3, 4, 3, 2, 1] * 2 + [0] and not late


def test_the_cap_is_kept_or_the_job_refused_and_a_run_may_resume_under_another(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=2", "train.save_every=1")
    with pytest.raises(SpecError, match=r"does not fit.*Raise train.memory_gib"):
        tunewright.train(spec.updated("train.memory_gib=0.0001"), tmp_path)
    run = tunewright.train(spec.updated("train.memory_gib=0.005"), tmp_path)
    assert run.spec.train.recompute != "none"
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    assert tunewright.train(spec, tmp_path, resume=True).last_step == 2


def run_out_of_memory_beyond(tokens, monkeypatch):
    """In backward, when some of the gradients have been added."""
    forward = Attention.forward

    def fail(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. It has 1")

    def limited(self, hidden, context):
        out = forward(self, hidden, context)
        if len(hidden) > tokens:
            out.register_hook(fail) if out.requires_grad else fail(None)
        return out

    monkeypatch.setattr(Attention, "forward", limited)


@pytest.mark.parametrize("validation", [0, 0.3])
def test_a_batch_that_runs_out_of_memory_is_split(checkpoint, image_file, tmp_path, monkeypatch, caplog, validation):
    spec = tiny.spec_for(checkpoint("vision"), image_file, f"data.validation={validation}")
    whole = tunewright.train(spec, tmp_path / "whole")
    run_out_of_memory_beyond(200, monkeypatch)
    split = tunewright.train(spec, tmp_path / "split")
    want, got = (
        torch.tensor([[s["loss"], s["grad_norm"], s["tokens"]] for s in r.events("step")]) for r in (whole, split)
    )
    assert_near(dict(enumerate(got.T)), dict(enumerate(want.T)))
    assert split.events("step")[0]["packs"] > whole.events("step")[0]["packs"] and "ran out of memory" in caplog.text


def test_a_row_that_runs_out_of_memory_alone_ends_the_run(checkpoint, text_file, tmp_path, monkeypatch):
    run_out_of_memory_beyond(5, monkeypatch)
    with pytest.raises(RunError, match=r"ran out of memory.*data.max_length"):
        tunewright.train(tiny.spec_for(checkpoint("moe"), text_file), tmp_path)


def test_a_missing_compiler_or_header_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "HAS_TRITON", True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    hardware.check_toolchain(tiny.CPU, torch.bfloat16)
    hardware.check_toolchain(CUDA, torch.float32)
    with pytest.raises(RunError, match=r"C compiler.*apt install gcc"):
        hardware.check_toolchain(CUDA, torch.bfloat16)
    (tmp_path / "gcc").touch(0o755)
    with pytest.raises(RunError, match=r"Python.h is missing. Install python3.\d+-dev"):
        hardware.check_toolchain(CUDA, torch.bfloat16)
    (tmp_path / "Python.h").touch()
    hardware.check_toolchain(CUDA, torch.bfloat16)
    monkeypatch.setenv("CC", "icc")
    with pytest.raises(RunError, match="CC names 'icc'"):
        hardware.check_toolchain(CUDA, torch.bfloat16)


def test_fp8_matmuls_are_refused_on_an_a100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(SpecError, match=r"not the A100. Use train.matmul=bf16"):
        hardware.check_fp8(CUDA)
