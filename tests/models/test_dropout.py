"""Dropout, against PEFT and transformers with the same random numbers."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.errors import SpecError
from tunewright.models.common import context, moe

from support import ranks, tiny
from support.oracle import add_to_weights, assert_near, stock_logits, stock_loss, stock_model
from support.tiny import run_batch

BOTH = "lora.dropout=0.3", "train.hidden_dropout=0.2"


def ours(folder, pack, *settings, recompute="none"):
    """The adapters, and the loss and gradients of one pass."""
    model = tiny.load(folder)
    adapters = tiny.adapt(model, *settings)
    model.add_dropout(tiny.spec_for("", "", *settings))
    model.train().recompute = recompute
    torch.manual_seed(5)
    loss = run_batch(model, [pack], 0.3 * model.has_mtp, 2).means[0]
    return adapters, {"loss": loss} | tiny.gradients(adapters)


def theirs(stock, pack):
    torch.manual_seed(5)
    (loss := stock_loss(stock_logits(stock.train(), pack), pack)).backward()
    return {"loss": loss.detach()}


@pytest.fixture(scope="module")
def packs(checkpoint, text_file):
    rows, pack = tiny.packer(checkpoint("llama"), text_file)
    return pack(rows[:1]), pack([rows[n] for n in range(3)])


@pytest.mark.parametrize("name", ["llama", "phi3", "dense"])
def test_adapters_drop_what_pefts_do(checkpoint, packs, name):
    adapters, got = ours(checkpoint(name), packs[0], "lora.dropout=0.3", "lora.targets=linear_qkv,linear_fc2")
    stock = stock_model(checkpoint(name))
    paths = {target: target.modules[0] for target in adapters}
    get_peft_model(stock, LoraConfig(r=4, lora_alpha=6, lora_dropout=0.3, target_modules="|".join(paths.values())))
    factors = {}
    for target, adapter in adapters.items():
        for letter, own in adapter.named_parameters():
            factor = stock.get_parameter(f"{paths[target]}.lora_{letter.upper()}.default.weight")
            factor.data, factors[f"{target.name}.{letter}"] = own.data, factor
    assert_near(got, theirs(stock, packs[0]) | {key: factor.grad for key, factor in factors.items()})


@pytest.mark.parametrize(
    ("name", "setting", "config"),
    [
        ("llama", "train.attention_dropout=0.3", {"attention_dropout": 0.3}),
        ("phi3", "train.attention_dropout=0.3", {"attention_dropout": 0.3}),
        ("phi3", "train.hidden_dropout=0.3", {"resid_pdrop": 0.3}),
        ("llama", "train.hidden_dropout=0.3", {}),
        ("moe", "train.hidden_dropout=0.3", {}),
    ],
)
def test_layers_drop_what_transformers_do(checkpoint, packs, name, setting, config):
    adapters, got = ours(checkpoint(name), packs[0], setting)
    stock = stock_model(checkpoint(name), **config)
    add_to_weights(stock, adapters)
    for path, layer in stock.named_modules():  # these families have no such setting of their own
        if not config and path.endswith(("self_attn.o_proj", ".mlp", ".mixer")):
            layer.register_forward_hook(
                lambda _, __, y: (F.dropout(y[0], 0.3), *y[1:]) if isinstance(y, tuple) else F.dropout(y, 0.3)
            )
    assert_near(got, theirs(stock, packs[0]) | tiny.gradients(adapters))


def test_attention_with_dropout_keeps_packed_rows_apart(checkpoint, packs):
    (_, got), (_, want) = (ours(checkpoint("llama"), packs[1], f"train.attention_dropout={p}") for p in (1e-12, 0))
    assert_near(got, want)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("latent", "lora.experts=shared"), ("moe", "lora.experts=per_expert"), ("llama", "train.attention_dropout=0.2")],
)
def test_recomputation_drops_the_same_values(checkpoint, packs, name, setting):
    (_, want), (_, plain) = ours(checkpoint(name), packs[1], *BOTH, setting), ours(checkpoint(name), packs[1])
    assert abs(want["loss"] - plain["loss"]) > 1e-3
    for recompute in "selective", "full":
        assert_near(ours(checkpoint(name), packs[1], *BOTH, setting, recompute=recompute)[1], want)


def test_experts_in_pieces_drop_the_same_values_again(checkpoint, packs, monkeypatch):
    monkeypatch.setattr(moe, "EXPERT_CHUNK_TOKENS", 50)
    job = checkpoint("moe"), packs[1], *BOTH, "lora.experts=per_expert"
    _, got = ours(*job, recompute="selective")
    monkeypatch.setattr(context, "checkpoint", lambda function, *inputs, **_: function(*inputs))
    assert_near(got, ours(*job, recompute="selective")[1])


def figures(run, kind="step"):
    return [(event["loss"], event.get("grad_norm")) for event in run.events(kind)]


def test_a_run_resumes_exactly_and_validates_without_dropout(checkpoint, text_file, tmp_path):
    plain = tiny.spec_for(checkpoint("moe"), text_file, "data.validation=0.25")
    spec = plain.updated(*BOTH)
    unbroken, without = tunewright.train(spec, tmp_path / "unbroken"), tunewright.train(plain, tmp_path / "plain")
    assert figures(unbroken, "validation")[0] == figures(without, "validation")[0]
    assert figures(unbroken)[0] != figures(without)[0]

    def stop(event):
        if event["event"] == "step" and event["step"] == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        tunewright.train(spec.updated("train.save_every=1"), tmp_path / "broken", on_event=stop)
    assert figures(resumed := tunewright.train(spec, tmp_path / "broken", resume=True)) == figures(unbroken)
    assert resumed.events("resume")


def test_split_layers_recompute_what_they_dropped_in_dpo(checkpoint, tmp_path):
    pairs = [{"prompt": " ".join(tiny.WORDS[n:]), "chosen": "net cash", "rejected": "cost fell"} for n in range(4)]
    layout = [f"parallel.{key}" for key in ("processes=4", "pp=2", "tp=2", "ep=2")]
    spec = tiny.spec_for(checkpoint("even_vision"), write_rows(tmp_path / "pairs.jsonl", pairs), *BOTH, *layout)
    spec = spec.updated("objective=dpo", "train.epochs=2")
    runs = [ranks.train(spec.updated(f"train.recompute={mode}"), tmp_path / mode) for mode in ("none", "full")]
    assert_near(*(torch.tensor(figures(run)) for run in runs))


@pytest.mark.parametrize(("name", "key"), [("moe", "train.attention_dropout"), ("gemma2", "train.hidden_dropout")])
def test_dropout_that_a_family_lacks_is_refused(checkpoint, text_file, tmp_path, name, key):
    spec = tiny.spec_for(checkpoint(name), text_file, f"{key}=0.1")
    with pytest.raises(SpecError, match=key):
        tunewright.plan_training(spec, "1xH100")
    with pytest.raises(SpecError, match=key):
        tunewright.train(spec, tmp_path)
