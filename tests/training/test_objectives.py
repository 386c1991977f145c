"""DPO and distillation, held to TRL, and to one process's result in any micro-batches and layout."""

import json
import math
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from torch.nn import functional as F
from typer.testing import CliRunner

import tunewright
from tunewright.benchmark.debug_model import LLAMA_8B
from tunewright.cli import app
from tunewright.cookbook.rows import write_rows
from tunewright.errors import ModelError, RunError, SpecError
from tunewright.kernels import loss as loss_module
from tunewright.models import lora
from tunewright.models.nemotron_h.model import NemotronH
from tunewright.plan.memory import GIB
from tunewright.runs.folder import checkpoint_folder
from tunewright.training import trainer as training

from support import ranks, tiny
from support.oracle import add_to_weights, assert_near, read_all, stock_logits, stock_model

pytestmark = pytest.mark.filterwarnings("ignore::trl.import_utils.TRLExperimentalWarning")

DPO = "objective=dpo", "dpo.beta=0.3"
STEADY = "train.max_grad_norm=0", "train.schedule=constant", "train.warmup=0", "train.save_every=1"
TRL_NAMES = {
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "reward_margin": "rewards/margins",
    "reward_accuracy": "rewards/accuracies",
}


@pytest.fixture(scope="module")
def text_pairs(tmp_path_factory):
    return tiny.as_pairs(tiny.write_data(tmp_path_factory.mktemp("pairs"), images=False, count=4))


@pytest.fixture(scope="module")
def image_rows(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("pictured"), images=True, count=7)


def dpo_trainer(model, reference, folder, out, **options):
    """Its loss is called on our tokens: TRL would also train on what a template puts after the end of a turn."""
    settings = trl.DPOConfig(out, beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, **options)
    unused = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>")
    return trl.DPOTrainer(model, reference, settings, train_dataset=unused, processing_class=tokenizer)


def trl_step(trainer, spec):
    """The loss and figures of all the pairs, with gradients left in the model."""

    def ids(row, loss_mask):
        last = max(place for place, target in enumerate(row.supervised) if target) + 1
        return [
            token
            for token, target in zip(row.input_ids[:last], row.supervised[:last], strict=True)
            if target == loss_mask
        ]

    rows = [
        {"prompt_ids": ids(row, False), "chosen_ids": ids(row, True), "rejected_ids": ids(row.rejected, True)}
        for row in tunewright.show_data(spec)
    ]
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows))
    loss.backward()
    return {"loss": loss.item()} | {ours: trainer._metrics["train"][name][-1] for ours, name in TRL_NAMES.items()}


def assert_event(event, want, record_property):
    assert {key: event[key] for key in want} == pytest.approx(want, rel=1e-4)
    record_property("loss error", abs(event["loss"] / want["loss"] - 1))


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ((), {}),
        (("dpo.average_preference=true",), {"loss_type": ["sigmoid_norm"]}),
        (("dpo.sft_weight=0.4", "dpo.average_sft=true", "dpo.preference_weight=2"), {"loss_weights": [2, 0.4]}),
        (("dpo.sft_weight=0.1",), {"loss_weights": [1, 0.1 * 2]}),
    ],
)
def test_dpo_of_all_weights_matches_trl(
    checkpoint, text_pairs, tmp_path, last_gradients, record_property, settings, options
):
    """TRL's supervised term is a mean over tokens. Ours is one over pairs, so these chosen answers are all of two."""
    folder, file = checkpoint("llama"), text_pairs
    if "loss_weights" in options:
        file, options = tiny.as_pairs(file.with_name("rows.jsonl"), "7"), options | {"loss_type": ["sigmoid", "sft"]}
    spec = tiny.spec_for(folder, file, *DPO, *STEADY, "method=full", "train.max_steps=2", "train.lr=1e-4", *settings)
    run = tunewright.train(spec.updated("train.pack_tokens=150"), tmp_path / "run")
    model = stock_model(folder)
    model.load_state_dict(load_file(checkpoint_folder(run, 1) / "weights.safetensors"), strict=False)
    want = trl_step(dpo_trainer(model, stock_model(folder), folder, tmp_path, **options), spec)
    first, second = run.events("step")
    assert first["preference_loss"] == pytest.approx(math.log(2)) and first["rows"] == 4 and first["packs"] > 2
    averaged = spec.dpo.average_preference  # TRL's reported rewards never are
    assert_event(second, {"loss": want["loss"]} if averaged else want, record_property)
    record_property(
        "gradient error", assert_near(last_gradients, {name: p.grad for name, p in model.named_parameters()})
    )


def test_dpo_from_an_adapter_matches_trl_after_a_resume(
    checkpoint, text_pairs, tmp_path, last_gradients, record_property
):
    """TRL's reference is a copy of the adapter that it is given. Ours must be too, even once its files have gone."""
    folder, adapter = checkpoint("llama"), tmp_path / "adapter"
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(stock_model(folder), config)
    model.save_pretrained(adapter)
    spec = tiny.spec_for(
        folder, text_pairs, *DPO, *STEADY, "train.max_steps=2", "train.lr=1e-3", f"lora.init={adapter}"
    )
    run = tunewright.train(spec, tmp_path / "run")
    unbroken = run.events("step")[-1]
    shutil.rmtree(adapter)
    (run.path / "latest_checkpointed_iteration.txt").write_text("1")
    resumed = tunewright.train(spec, run.path, resume=True).events("step")[-1]
    assert run.events("resume") and resumed["loss"] == unbroken["loss"]

    trainer = dpo_trainer(model, None, folder, tmp_path)
    trained = load_file(checkpoint_folder(run, 1) / "adapter.safetensors")
    factors = {name: model.get_parameter(f"base_model.model.{name}.default.weight") for name in trained}
    for name, factor in factors.items():
        factor.data.copy_(trained[name])
    assert_event(resumed, trl_step(trainer, spec), record_property)
    record_property("gradient error", assert_near(last_gradients, {name: p.grad for name, p in factors.items()}))

    (run.path / "reference.safetensors").unlink()
    with pytest.raises(RunError, match=r"reference\.safetensors is missing"):
        tunewright.train(spec, run.path, resume=True)


def test_dpo_with_images_follows_its_equation_from_a_supervised_run(
    checkpoint, image_rows, tmp_path, last_gradients, record_property
):
    folder, pairs = checkpoint("vision"), tiny.as_pairs(image_rows)
    spec = tiny.spec_for(folder, image_rows, *STEADY, "train.batch_size=7", "lora.projector=true")
    start = tunewright.train(spec, tmp_path / "sft")
    spec = spec.updated(*DPO, {"data.path": pairs, "lora.init": start.path}, "train.max_steps=2", "train.lr=1e-4")
    run = tunewright.train(spec, tmp_path / "dpo")
    assert any("MTP block's adapters" in note for note in run.events("start")[0]["notes"])

    rows, pack = tiny.packer(folder, pairs)
    adapters, stock = tiny.adapt(tiny.load(folder, "train.mtp_weight=0"), "lora.projector=true"), stock_model(folder)
    add_to_weights(stock, adapters)
    factors = lora.named_factors(adapters)

    def margins(of):
        for name, values in load_file(checkpoint_folder(of, 1) / "adapter.safetensors").items():
            if name in factors:
                factors[name].data.copy_(values)

        def score(side):
            one = pack([side])
            return -F.cross_entropy(stock_logits(stock, one)[:-1], one.ids[1:], reduction="none")[
                one.loss_mask[1:]
            ].sum()

        return torch.stack([score(row) - score(row.rejected) for row in rows])

    before = margins(start).detach()
    loss = -F.logsigmoid(0.3 * (margins(run) - before)).mean()
    loss.backward()
    assert_event(run.events("step")[1], {"loss": loss.item(), "images": 6}, record_property)
    record_property("gradient error", assert_near(last_gradients, {name: p.grad for name, p in factors.items()}))


def distilled(student, teacher, pack, temperature, ratio):
    """By transformers' logits and TRL's divergence."""
    from trl.experimental.gkd import GKDTrainer  # it takes seconds

    labels = torch.where(pack.loss_mask, pack.ids, -100)[1:]
    ours, theirs = stock_logits(student, pack)[:-1], stock_logits(teacher, pack)[:-1].detach()
    kl = GKDTrainer.generalized_jsd_loss(ours[None], theirs[None], labels[None], beta=0, temperature=temperature)
    hard = F.cross_entropy(ours, labels)
    loss = (1 - ratio) * hard + ratio * temperature**2 * kl
    loss.backward()
    return {"loss": loss.item(), "kl": kl.item(), "sft_loss": hard.item()}


@pytest.mark.parametrize(
    ("student", "teacher", "method"), [("llama", "gemma2", "full"), ("vision", "even_vision", "lora")]
)
def test_distillation_matches_trl(
    checkpoint, image_rows, text_pairs, tmp_path, last_gradients, monkeypatch, record_property, student, teacher, method
):
    monkeypatch.setattr(loss_module, "DIVERGENCE_CHUNK", 16)
    folder, file = checkpoint(student), image_rows if student == "vision" else text_pairs.with_name("rows.jsonl")
    settings = {"objective": "distill", "distill": {"teacher": checkpoint(teacher), "temperature": 1.7, "ratio": 0.8}}
    settings |= {"method": method, "train": {"max_steps": 2, "batch_size": 7, "pack_tokens": 200, "mtp_weight": 0}}
    run = tunewright.train(tiny.spec_for(folder, file, *STEADY, settings), tmp_path / "run")
    stock, (rows, pack) = stock_model(folder), tiny.packer(folder, file)
    if method == "lora":
        add_to_weights(stock, adapters := tiny.adapt(tiny.load(folder, "train.mtp_weight=0")))
    trained = lora.named_factors(adapters) if method == "lora" else dict(stock.named_parameters())
    stem = "adapter" if method == "lora" else "weights"
    for name, values in load_file(checkpoint_folder(run, 1) / f"{stem}.safetensors").items():
        trained[name].data.copy_(values)
    want = distilled(stock, stock_model(checkpoint(teacher)), pack(rows), 1.7, 0.8)
    assert_event(run.events("step")[1], want, record_property)
    record_property("gradient error", assert_near(last_gradients, {name: p.grad for name, p in trained.items()}))


def test_distillation_holds_one_chunk_of_logits(checkpoint, text_file, tmp_path, monkeypatch):
    made, kept, logits = [], [], NemotronH.logits
    monkeypatch.setattr(loss_module, "DIVERGENCE_CHUNK", 16)
    monkeypatch.setattr(NemotronH, "logits", lambda model, hidden: made.append(len(hidden)) or logits(model, hidden))
    spec = tiny.spec_for(checkpoint("dense"), text_file, "objective=distill", f"distill.teacher={checkpoint('moe')}")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        run = tunewright.train(spec.updated("train.max_steps=1", "distill.weights=nvfp4", "train.save=false"), tmp_path)
    assert max(made) == 16 < run.events("step")[0]["supervised_tokens"]
    assert kept and not any(shape[-1:] == (331,) for shape in kept)


@pytest.fixture(scope="module")
def job(checkpoint, image_rows, tmp_path_factory):
    """A spec, and its run in one pack on one process. The second step has one row for all the processes."""
    done = {}

    def get(objective, method):
        common = "train.max_steps=3", "data.validation=0.3", "train.lr=1e-3", f"method={method}", f"{method}.tower=true"
        if objective == "dpo":
            own = *DPO, "dpo.sft_weight=0.01", "train.mtp_weight=0.2", {"data.path": tiny.as_pairs(image_rows)}
        else:
            own = "objective=distill", f"distill.teacher={teacher}", "distill.temperature=2"
        spec = tiny.spec_for(checkpoint("even_vision"), image_rows, *common, *own)
        if (objective, method) not in done:
            done[objective, method] = tunewright.train(spec, tmp_path_factory.mktemp("alone"))
        return spec.updated("train.pack_tokens=150"), done[objective, method]

    other = tiny.EVEN | {"hybrid_override_pattern": "M*E", "hidden_size": 32, "n_routed_experts": 6}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.CONFIGS, "vision_teacher", tiny.VISION | {"llm_config": other})
        teacher = checkpoint("vision_teacher")
    return get


def assert_same(got, want):
    ranks.assert_same(got, want)
    for kind in ("step", "validation"):
        keys = {"kl", "sft_loss", "preference_loss", "chosen_reward", "reward_margin"} & want.events(kind)[0].keys()
        ours, theirs = ([{key: event[key] for key in keys} for event in run.events(kind)] for run in (got, want))
        assert len(keys) > 1
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


LAYOUTS = {  # with the cases that `make test` runs
    "processes=1": [],
    "processes=2 shard=2": [],
    "processes=4 ep=4": [],
    "processes=2 cp=2": [("dpo", "lora")],
    "processes=4 tp=2 cp=2 ep=2": [],
    "processes=4 pp=2 tp=2": [("distill", "full")],
    "processes=4 pp=2 ep=2 stages=1,5": [],
    "processes=8 tp=2 cp=2 pp=2 ep=2": [],
}


@pytest.mark.parametrize(
    ("layout", "objective", "method"),
    [
        pytest.param(layout, objective, method, marks=() if (objective, method) in usual else pytest.mark.exhaustive)
        for layout, usual in LAYOUTS.items()
        for objective in ("dpo", "distill")
        for method in ("lora", "full")
    ],
)
def test_micro_batches_and_layouts_change_no_result(job, tmp_path, layout, objective, method):
    spec, alone = job(objective, method)
    assert_same(ranks.train(spec.updated(*(f"parallel.{part}" for part in layout.split())), tmp_path), alone)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_a_batch_that_runs_out_of_memory_is_split(job, tmp_path, monkeypatch, caplog, objective):
    (spec, alone), run = job(objective, "lora" if objective == "dpo" else "full"), training.run_micro_batches

    def limited(runner, batches, *rest):
        if torch.is_grad_enabled() and any(len(batch.lengths) > 2 for batch in batches):
            raise torch.OutOfMemoryError
        return run(runner, batches, *rest)

    monkeypatch.setattr(training, "run_micro_batches", limited)
    assert_same(tunewright.train(spec.updated("train.pack_tokens=null"), tmp_path), alone)
    assert "ran out of memory" in caplog.text


def test_dpo_resumes_in_another_layout(job, tmp_path):
    spec, alone = job("dpo", "full")
    stopped = ranks.train(spec.updated("parallel.processes=2", "parallel.pp=2"), tmp_path, before=ranks.stopping_at(1))
    assert stopped.events()[-1]["event"] == "stop"
    assert_same(tunewright.train(spec, tmp_path, resume=True), alone)


def test_a_sharded_teacher_that_pads_its_rows_stays_in_step(checkpoint, text_file, tmp_path):
    settings = "objective=distill", f"distill.teacher={checkpoint('phi3')}", "train.max_steps=1", "data.validation=0.3"
    spec = tiny.spec_for(checkpoint("llama"), text_file, *settings, "train.batch_size=5", "train.lr=1e-3")
    assert_same(
        ranks.train(spec.updated("parallel.processes=2"), tmp_path / "two"), tunewright.train(spec, tmp_path / "one")
    )


@pytest.mark.parametrize(("objective", "title"), [("dpo", "Reward margin"), ("distill", "Divergence from the teacher")])
def test_a_run_is_reported_and_exported(job, checkpoint, tmp_path, objective, title):
    _, run = job(objective, "lora" if objective == "dpo" else "full")
    assert title in (run.path / "report.html").read_text()
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert read_all(tmp_path / "merged").keys() == read_all(checkpoint("even_vision")).keys()


def test_validation_is_a_mean_over_pairs(checkpoint, text_pairs, tmp_path):
    """At a rate that changes nothing, in batches of three and one."""
    settings = *DPO, "dpo.sft_weight=1", "train.lr=1e-30", "train.batch_size=3", f"data.validation={text_pairs}"
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), text_pairs, *settings), tmp_path)
    three, one = (event["loss"] for event in run.events("step"))
    assert run.events("validation")[0]["loss"] == pytest.approx((3 * three + one) / 4, rel=1e-5)


def test_a_teacher_may_move_but_not_change(checkpoint, text_file, tmp_path):
    spec = tiny.spec_for(checkpoint("llama"), text_file, "objective=distill", "train.max_steps=2", *STEADY)
    run = tunewright.train(spec.updated({"distill.teacher": checkpoint("mistral")}), tmp_path / "run")
    unbroken = ranks.saved(run)
    (run.path / "latest_checkpointed_iteration.txt").write_text("1")
    with pytest.raises(RunError, match="the teacher changed"):
        tunewright.train(spec.updated({"distill.teacher": checkpoint("phi3")}), run.path, resume=True)
    moved = shutil.copytree(checkpoint("mistral"), tmp_path / "moved")
    tunewright.train(spec.updated({"distill.teacher": moved}), run.path, resume=True)
    torch.testing.assert_close(ranks.saved(run), unbroken, rtol=0, atol=0)


def swap_tokens(tokenizer):
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", swap_tokens, r"another tokenizer.*'a' is \d+ to it"),
        ("tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].pop(), "differ in their merges"),
        (
            "preprocessor_config.json",
            lambda config: config.update(max_num_patches=16),
            "line 1 .* other tokens or pixels",
        ),
    ],
)
def test_a_teacher_that_reads_otherwise_is_refused_without_its_weights(
    checkpoint, image_rows, tmp_path, file, change, message
):
    teacher = shutil.copytree(checkpoint("vision"), tmp_path / "teacher", ignore=shutil.ignore_patterns("model*"))
    change(content := json.loads((teacher / file).read_text()))
    (teacher / file).write_text(json.dumps(content))
    spec = tiny.spec_for(checkpoint("vision"), image_rows, "objective=distill", f"distill.teacher={teacher}")
    with pytest.raises(ModelError, match=message):
        tunewright.train(spec, tmp_path / "run")


def test_a_teacher_of_another_vocabulary_or_without_vision_is_refused(
    checkpoint, image_rows, text_file, tmp_path, monkeypatch
):
    monkeypatch.setitem(tiny.CONFIGS, "wider", tiny.LLAMA | {"vocab_size": 340})
    monkeypatch.setattr(NemotronH, "load", pytest.fail)
    for file, message in ((text_file, "vocabulary of 340 tokens, and the model one of 331"), (image_rows, "only text")):
        spec = tiny.spec_for(checkpoint("vision"), file, "objective=distill", f"distill.teacher={checkpoint('wider')}")
        with pytest.raises(ModelError, match=message):
            tunewright.train(spec, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("objective=dpo", "12 of 12 in .* have only one"),
        ("objective=dpo dpo.preference_weight=0", "both 0"),
        ("objective=dpo moe.capacity=1", "moe.capacity"),
        ("objective=dpo data.fill=true train.max_steps=1", "file of pairs"),
        ("objective=distill", "needs distill.teacher"),
        ("dpo.beta=1", "for objective=dpo"),
        ("distill.teacher=x", "for objective=distill"),
    ],
)
def test_settings_that_do_not_suit_the_objective_are_refused(checkpoint, text_file, tmp_path, settings, message):
    with pytest.raises(SpecError, match=message):
        tunewright.train(tiny.spec_for(checkpoint("moe"), text_file, *settings.split()), tmp_path)


def test_pairs_are_checked_and_shown_on_both_sides(checkpoint, tmp_path):
    said = [{"role": role, "content": text} for role, text in (("user", "cost"), ("assistant", "rose"))]
    rows = [
        {"prompt": "cost", "chosen": "rose", "rejected": "fell"},
        {"prompt": "cost", "chosen": "rose", "rejected": "rose"},
        {"prompt": "cost", "chosen": "rose", "rejected": "fell " * 99},
        {"chosen": "cash " * 99, "rejected": "fell"},
        {"chosen": said, "rejected": [said[0] | {"content": "net"}, said[1]]},
        {"messages": said},
        {"messages": said},
    ]
    file, model = write_rows(tmp_path / "rows.jsonl", rows), checkpoint("moe")
    report = tunewright.check_data(tiny.spec_for(model, file, "objective=dpo", "data.max_length=80"))
    reasons = {row.line: row.reason for row in report.skipped}
    assert list(reasons) == [2, 3, 4] and "are the same" in reasons[2] and "over the limit" in reasons[4]
    assert "differ before their last answers" in report.notes[0] and "2 of 4" in report.notes[-1]
    command = ["data", "show", str(file), "--model", str(model)]
    text = CliRunner().invoke(app, command).stdout
    assert text.index("line 1, chosen") < text.index("⟦rose") < text.index("line 1, rejected") < text.index("⟦fell")
    pair, *_, single = map(json.loads, CliRunner().invoke(app, [*command, "--json"]).stdout.splitlines())
    assert pair["input_ids"] == single["input_ids"] != pair["rejected"]["input_ids"] and "rejected" not in single


def test_the_plan_counts_a_teacher_and_no_reference(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    spec = tunewright.Spec().updated({"model.path": file}, "train.recompute=full", "train.pack_tokens=4096")
    teaching = {"objective": "distill", "distill.teacher": file}
    for gpus, method in (("H100", "lora"), ("8xH100", "full")):
        base = spec.updated({"method": method}, {"parallel.shard": 8} if method == "full" else {})
        sft, dpo, taught = (
            tunewright.plan_training(base.updated(own), gpus) for own in ({}, "objective=dpo", teaching)
        )
        share = 2 * sft.parameters / GIB / (8 if method == "full" else 1)
        assert taught.memory_gib["weights"] - sft.memory_gib["weights"] == pytest.approx(share, rel=0.01)
        assert dpo.peak_gib == sft.peak_gib and dpo.hours > 2 * sft.hours < 2 * taught.hours
    tight = spec.updated("train.memory_gib=28", "model.weights=bf16")
    assert tunewright.plan_training(tight, "H100", host_gib=0).fits
    assert "teacher" in tunewright.plan_training(tight.updated(teaching), "H100", host_gib=0).reason


@pytest.mark.parametrize(
    ("teacher", "message"), [("gemma2", "cannot be split by parallel.tp=2"), ("moe", "3 Mamba groups")]
)
def test_a_layout_that_the_teacher_cannot_share_is_refused(checkpoint, teacher, message):
    spec = tiny.spec_for(checkpoint("even_vision"), "", "objective=distill", f"distill.teacher={checkpoint(teacher)}")
    with pytest.raises(SpecError, match=f"teacher.*{message}"):
        tunewright.plan_training(spec.updated("parallel.tp=2"), "2xH100")
    assert tunewright.plan_training(spec, "2xH100").parallel["tp"] == 1
