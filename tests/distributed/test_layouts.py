"""Every layout gives one process's result. `make test-layouts` runs them all, and `make test` a covering subset."""

import json
import re
import shutil
from functools import cache, partial

import pytest
import torch
import transformers

import tunewright
from tunewright.models.hf.family import FUSED
from tunewright.runs.folder import checkpoint_folder

from support import moe_families, ranks, tiny, vision_moe
from support.modelopt import quantise
from support.oracle import read_all, relative_error
from support.quantized import write_quantized

# Nine rows in batches of four, so the third step has one row for all the processes. Every third row has an image.
COMMON = "train.max_steps=4", "data.validation=0.25", "train.pack_tokens=150", "train.lr=1e-3"
METHODS = {
    "lora": ("lora.tower=true", "lora.projector=true"),
    "per_expert": ("lora.experts=per_expert",),
    "full": ("method=full", "full.tower=true"),
}
LAYOUTS = {  # with the methods that `make test` runs
    "processes=2 shard=2": (),
    "processes=2 shard=1": ("lora",),
    "processes=3 shard=3": (),
    "processes=4 shard=2": ("full",),
    "processes=2 ep=2": (),
    "processes=4 ep=2": ("per_expert",),
    "processes=2 tp=2": ("lora",),
    "processes=4 tp=4": ("full",),
    "processes=2 cp=2": (),
    "processes=3 cp=3": ("lora",),
    "processes=8 cp=8": (),
    "processes=2 pp=2": (),
    "processes=3 pp=3 stages=1,4,1": ("lora",),
    # The recipes' combinations, on as many processes as a small machine takes
    "processes=8 tp=2 ep=8": (),
    "processes=8 tp=4 pp=2 ep=4 stages=2,4": (),
    "processes=8 pp=2 ep=4": (),
    "processes=8 pp=2 cp=4 ep=4": (),
    "processes=8 tp=2 cp=2 pp=2 ep=2": ("full",),
    "processes=8 tp=2 ep=2 shard=4": (),
}


def case(*values, usual):
    return pytest.param(*values, marks=() if usual else pytest.mark.exhaustive)


def parallel(layout):
    return [f"parallel.{setting}" for setting in layout.split()]


@pytest.fixture(scope="module")
def job(checkpoint, image_file, text_file, tmp_path_factory):
    """A spec, and its run on one process, which is made once."""
    alone = {}

    def get(model, *settings):
        folder = checkpoint(model) if isinstance(model, str) else model
        file = image_file if "vision_config" in (folder / "config.json").read_text() else text_file
        spec = tiny.spec_for(folder, file, *COMMON, *settings)
        if (folder, settings) not in alone:
            alone[folder, settings] = tunewright.train(spec, tmp_path_factory.mktemp("alone"))
        return spec, alone[folder, settings]

    return get


@pytest.fixture
def compare(job, tmp_path):
    def run(model, settings, layout, *more):
        spec, alone = job(model, *settings)
        spread = ranks.train(spec.updated(*parallel(layout), *more), tmp_path / "run")
        ranks.assert_same(spread, alone)
        return spread, alone

    return run


@pytest.mark.parametrize(
    ("layout", "method"),
    [case(layout, method, usual=method in usual) for layout, usual in LAYOUTS.items() for method in METHODS],
)
def test_a_layout_gives_one_process_s_result(compare, layout, method):
    (start,), (alone,) = (run.events("start") for run in compare("even_vision", METHODS[method], layout))
    held, (whole,) = start["parameters_held"], alone["parameters_held"]
    assert len(held) == start["world_size"] == start["parallel"]["processes"]
    assert start["parameters_trained"] == alone["parameters_trained"]
    assert max(held) > 0.9 * whole if "shard=1" in layout else max(held) < 0.75 * whole


@pytest.mark.parametrize(
    ("method", "recompute"),
    [
        case(m, r, usual=(m, r) in [("lora", "selective"), ("full", "full")])
        for m in METHODS
        for r in ("selective", "full")
    ],
)
def test_recomputation_repeats_the_exchanges_in_step(compare, method, recompute):
    compare("even_vision", METHODS[method], "processes=4 tp=2 cp=2 ep=2", f"train.recompute={recompute}")


@pytest.mark.parametrize("method", [case(method, usual=method == "per_expert") for method in METHODS])
def test_a_process_whose_experts_get_no_tokens(checkpoint, compare, tmp_path, method):
    folder = shutil.copytree(checkpoint("even_vision"), tmp_path / "model")
    first_half = torch.tensor([9.0] * 4 + [0.0] * 4)
    tiny.write_shards(
        folder, {k: first_half.clone() if "correction_bias" in k else x for k, x in read_all(folder).items()}
    )
    spread, _ = compare(folder, METHODS[method], "processes=2 ep=2")
    assert all(step["idle_experts"] >= 0.5 for step in spread.events("step"))
    for name, moment in ranks.saved(spread, "optimizer").items():
        if ".experts." in name and moment.dim() == 3:
            assert moment[:4].any() and not moment[4:].any(), name


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        case("processes=4 tp=2 ep=2", (), usual=True),  # FSDP2 shards what tensor parallelism leaves
        case("processes=3 shard=3", (), usual=False),
        case("processes=4 shard=2", (), usual=False),
        case("processes=4 tp=4", ("train.recompute=full",), usual=False),
        case("processes=8 tp=2 cp=2 pp=2", ("train.recompute=selective",), usual=False),
    ],
)
def test_dora_s_norms_are_those_of_whole_rows(compare, layout, more):
    compare("even_vision", (*METHODS["lora"], "lora.dora=true", "lora.experts=none"), layout, *more)


def test_copies_stay_equal_to_the_bit(job, tmp_path):
    """Each process has its own seed and rows, and all hold the adapter that the experts share."""
    spec, _ = job("even_vision", *METHODS["lora"])
    ranks.train(spec.updated(*parallel("processes=2 ep=2")), tmp_path / "run", before=ranks.compare_copies)
    assert tunewright.Run(tmp_path / "run").events()[-1]["event"] == "end"


@pytest.mark.exhaustive
def test_a_context_in_32_parts(compare):
    """There are more processes than heads, and a row spans most of them."""
    compare("even_vision", ("train.max_steps=2", "data.validation=0"), "processes=32 cp=32 shard=1")


def test_a_stage_with_nothing_to_train(compare):
    compare("even_vision", ("lora.targets=q_proj", "train.mtp_weight=0"), "processes=3 stages=4,1,1")


@pytest.mark.parametrize(
    ("name", "layout"),
    [case("dense", "processes=3 cp=3", usual=False), case("moe", "processes=4 pp=2 cp=2", usual=False)],
)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_text_models_of_awkward_sizes(compare, name, layout, method):
    compare(name, (f"method={method}",), layout)


@pytest.mark.parametrize(
    ("stored", "weights"),
    [
        case(True, "auto", usual=True),
        case(True, "bf16", usual=False),
        case(False, "nvfp4", usual=False),
        case(False, "fp8", usual=False),
    ],
)
def test_packed_weights_are_split_as_they_are(checkpoint, compare, tmp_path, stored, weights):
    folder = checkpoint("even_vision", torch.bfloat16)
    compare(quantise(folder, tmp_path) if stored else folder, (f"model.weights={weights}",), "processes=4 tp=2 ep=2")


@pytest.mark.parametrize(
    ("name", "settings", "layout"),
    [
        case("llama", ("method=full",), "processes=4 shard=2", usual=True),
        case("llama", (), "processes=2", usual=False),
        case("llama", ("model.weights=nvfp4",), "processes=2", usual=False),
        case("llama", ("model.init=random", "train.recompute=full"), "processes=2", usual=False),
        case("qwen2", ("method=full",), "processes=3", usual=False),
        case("gemma2", ("train.recompute=full",), "processes=2", usual=True),
        case("gemma2", ("method=full",), "processes=2", usual=False),
        case("longrope", (), "processes=2", usual=False),
        case("lfm2", ("method=full",), "processes=2", usual=False),
        case("mixtral", ("method=full",), "processes=2", usual=False),
        case("llava", METHODS["lora"], "processes=2", usual=False),
        case("llava", METHODS["full"], "processes=2", usual=True),
    ],
)
def test_other_families_are_sharded(compare, name, settings, layout):
    spread, alone = compare(name, settings, layout)
    assert max(spread.events()[0]["parameters_held"]) < 0.9 * alone.events()[0]["parameters_held"][0]


@pytest.mark.exhaustive
def test_fp8_products_with_spread_experts(compare):
    compare("even_vision", ("train.matmul=fp8", "train.max_steps=1"), "processes=2 ep=2")


def test_a_rank_out_of_memory_names_itself_and_a_leaner_layout(job, tmp_path):
    """Within a pipeline, whose schedule wraps what a stage raises."""
    spec, _ = job("even_vision", *METHODS["lora"])
    with pytest.raises(AssertionError, match="a rank failed"):
        ranks.train(spec.updated(*parallel("processes=2 pp=2")), tmp_path, before=ranks.fill_last_rank)
    (error,) = tunewright.Run(tmp_path).events("error")
    assert re.match(r"Rank 1 on .*ran out of memory.*(parallel|train)\.\w+=", error["message"], re.DOTALL), error


def test_a_family_without_a_split_is_sharded_and_says_so(compare):
    (start,) = compare("gemma2", (), "processes=2 tp=2")[0].events("start")
    assert (start["parallel"]["tp"], start["parallel"]["shard"]) == (1, 2)
    assert any("parallel.tp=2" in note and "FSDP2" in note for note in start["notes"])


def test_each_process_reads_only_its_own_slices(job, tmp_path):
    spec, _ = job("even_vision", *METHODS["lora"])
    ranks.train(spec.updated(*parallel("processes=4 pp=2 ep=2")), tmp_path / "run", before=ranks.count_reads)
    held = tunewright.Run(tmp_path / "run").events()[0]["parameters_held"]
    read = [json.loads((tmp_path / f"read-{rank}.json").read_text()) for rank in range(4)]
    assert all(0.8 * 4 * values < nbytes <= 4 * values for nbytes, values in zip(read, held, strict=True))


@pytest.mark.parametrize(
    ("method", "layouts"),
    [
        case("full", ["processes=4 tp=2 pp=2", "processes=4 ep=2 cp=2", "processes=1"], usual=True),
        case("full", ["processes=1", "processes=3", "processes=4 tp=4 ep=4"], usual=False),
        case("per_expert", ["processes=2 ep=2 tp=2", "processes=1", "processes=2 pp=2"], usual=True),
        case("lora", ["processes=1", "processes=4 tp=2 pp=2", "processes=2 cp=2"], usual=False),
    ],
)
def test_a_run_continues_under_other_layouts(job, tmp_path, method, layouts):
    """The last process alone is told to stop, and all save. One process exports what the first layout saved."""
    spec, alone = job("even_vision", *METHODS[method])
    for layout, last in zip(layouts, (1, 3, None), strict=True):
        run = ranks.train(
            spec.updated(*parallel(layout)), tmp_path / "run", resume=True, before=last and ranks.stopping_at(last)
        )
        assert (run.last_step, run.events()[-1]["event"]) == ((last, "stop") if last else (4, "end"))
        assert last != 3 or run.spec.train.pack_tokens != 150  # that was for the first layout
    ranks.assert_same(run, alone)
    first = ranks.train(spec, tmp_path / "first", before=ranks.stopping_at(1))
    for number, exported in enumerate((run, first)):
        tunewright.export(exported, tmp_path / f"merged-{number}", to="merged", step=1)
    torch.testing.assert_close(read_all(tmp_path / "merged-0"), read_all(tmp_path / "merged-1"), rtol=0, atol=1e-4)


def test_a_folder_that_the_nodes_do_not_share_is_refused_before_loading(job, tmp_path):
    spec, _ = job("even_vision", *METHODS["full"])
    with pytest.raises(AssertionError, match="a rank failed"):
        ranks.train(spec.updated(*parallel("processes=2")), "run", before=partial(ranks.go_apart, tmp_path))
    assert [path.name for path in tmp_path.glob("*/run/*")] == [".lock"]


def test_a_lost_piece_of_a_checkpoint_is_an_error(job, tmp_path):
    spec, _ = job("even_vision", *METHODS["full"])
    run = ranks.train(spec.updated(*parallel("processes=2 shard=2")), tmp_path, before=ranks.stopping_at(1))
    (checkpoint_folder(run, 1) / "optimizer.00001.safetensors").unlink()
    with pytest.raises(tunewright.TunewrightError, match=r"not whole.*optimizer\.00001\.safetensors: No such file"):
        tunewright.train(spec, tmp_path, resume=True)


@pytest.mark.exhaustive
def test_earlier_adapters_are_cut_like_fresh_ones(job, compare):
    _, earlier = job("even_vision", *METHODS["lora"])
    compare(
        "even_vision",
        (*METHODS["lora"], *METHODS["per_expert"], f"lora.init={earlier.path}"),
        "processes=4 tp=2 pp=2 ep=2",
    )


ULTRA = "parallel.shard_optimizer=true", "train.recompute=expert_activation", "train.offload=experts"


@pytest.mark.parametrize(
    "layout",
    [
        case("processes=4 tp=2 ep=2 shard=2", usual=True),  # as in Ultra's recipe
        case("processes=2 shard=1", usual=False),
        case("processes=3 cp=3 shard=1", usual=False),
        case("processes=6 pp=3 shard=1", usual=False),
        case("processes=8 tp=4 ep=4 shard=4", usual=False),
    ],
)
def test_a_sharded_optimizer_with_offloaded_experts_resumes_on_one_process(job, tmp_path, layout):
    spec, alone = job("even_vision", *METHODS["full"])
    spread = spec.updated(*parallel(layout), *ULTRA)
    run = ranks.train(spread, tmp_path / "run", before=partial(ranks.count_gathers, ranks.stopping_at(3)))
    (start,), (whole,) = run.events("start"), alone.events("start")
    assert max(start["parameters_held"]) < 0.55 * whole["parameters_held"][0]
    gathers = json.loads((tmp_path / "gathers.json").read_text())
    assert gathers and set(gathers) == {1}
    ranks.assert_same(tunewright.train(spec, tmp_path / "run", resume=True), alone)


# Tensor parallelism for Llama and its kin

KIN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {},
    "mistral_sliding": {},
    "granite": {},
}


@pytest.fixture(scope="module")
def kin(tmp_path_factory):
    """A checkpoint with twelve query heads and two key heads, whose biases and norms differ from one another."""

    @cache
    def write(name):
        folder = tiny.write_folder(tmp_path_factory.mktemp(name), name)
        changes = KIN[name] | {"num_attention_heads": 12, "intermediate_size": 96, "head_dim": 4}
        torch.manual_seed(0)
        net = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder, **changes))
        for vector in (x.data for x in net.parameters() if x.dim() == 1):
            vector += 0.2 * torch.randn_like(vector)
        net.save_pretrained(folder)
        return folder

    return write


@pytest.mark.parametrize(
    ("name", "method", "layout", "recompute"),
    [
        case("qwen3", "lora", "processes=3 tp=3 shard=1", "selective", usual=True),  # which cannot divide the keys
        *(case(name, m, "processes=2 tp=2 shard=1", "none", usual=False) for name in KIN for m in ("lora", "full")),
        case("llama", "full", "processes=3 tp=3", "selective", usual=False),
        case("qwen2", "full", "processes=4 tp=4", "full", usual=False),
        case("llama", "lora", "processes=4 tp=2", "full", usual=False),
        case("qwen3", "full", "processes=8 tp=2 shard=4", "none", usual=False),
    ],
)
def test_llama_s_kin_are_split_by_heads_and_columns(kin, compare, name, method, layout, recompute):
    spread, alone = compare(kin(name), (f"method={method}",), layout, f"train.recompute={recompute}")
    (start,), (whole,) = spread.events("start"), alone.events("start")
    assert f"tp={start['parallel']['tp']}" in layout
    assert max(start["parameters_held"]) < 0.8 * whole["parameters_held"][0]


def resume_and_export(spec, alone, layouts, tmp_path):
    """Stop in the first layout and resume in the second. Merge that run into "spread", and the other into "alone"."""
    for layout, before in zip(layouts, (ranks.stopping_at(2), None), strict=True):
        run = ranks.train(spec.updated(*parallel(layout)), tmp_path / "run", resume=True, before=before)
    assert [event["step"] for event in run.events("resume")] == [2]
    ranks.assert_same(run, alone)
    for name, exported in ("spread", run), ("alone", alone):
        tunewright.export(exported, tmp_path / name, to="merged", step=4)


@pytest.mark.parametrize(
    ("method", "layouts"),
    [
        case("full", ["processes=4 tp=2", "processes=3 tp=3"], usual=True),
        case("lora", ["processes=2 tp=2", "processes=1"], usual=True),
        case("lora", ["processes=2 shard=2", "processes=4 tp=4"], usual=False),
    ],
)
def test_a_split_llama_resumes_and_its_export_answers_as_one_process_s(kin, job, tmp_path, method, layouts):
    spec, alone = job(kin("llama"), f"method={method}")
    resume_and_export(spec, alone, layouts, tmp_path)
    got, want, base = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.arange(3, 60)[None]).logits
        for folder in (tmp_path / "spread", tmp_path / "alone", kin("llama"))
    )
    assert relative_error(got, want) < 1e-4 < 0.01 * relative_error(base, want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", ["model.weights=nvfp4", "model.weights=fp8", "model.init=random"])
def test_a_split_llama_takes_any_weights(kin, compare, settings):
    compare(kin("llama"), (settings,), "processes=2 tp=2")


@pytest.mark.exhaustive
def test_a_teacher_is_split_like_its_student(kin, compare):
    compare(kin("llama"), ("objective=distill", f"distill.teacher={kin('granite')}"), "processes=2 tp=2")


@pytest.mark.exhaustive
def test_a_split_llama_learns_preferences_with_shared_prefixes(kin, compare, text_file):
    settings = "objective=dpo", f"data.path={tiny.as_pairs(text_file)}", "train.pack_tokens=1000"
    spread, _ = compare(kin("llama"), settings, "processes=2 tp=2")
    assert any(step["computed_tokens"] < step["tokens"] for step in spread.events("step"))


# transformers' mixtures of experts

PACKED = [family for family in moe_families.FAMILIES if family in FUSED]
WITH_IMAGES = "qwen3_5_moe", "qwen3_vl_moe"
EXPERTS = {name: (f"lora.experts={name}",) for name in ("shared", "per_expert", "none")} | {"full": ("method=full",)}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """A tiny checkpoint's folder by its family, written once."""

    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        torch.manual_seed(0)
        if family not in WITH_IMAGES:
            moe_families.write_tiny(folder, family)
            return folder
        vision_moe.write_tiny(folder, family)
        template = folder / "chat_template.jinja"
        template.write_text(template.read_text().replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>"))
        return folder

    return write


@pytest.mark.parametrize(
    ("family", "method"),
    [case(f, m, usual=(f, m) == ("qwen3_moe", "shared")) for f in PACKED for m in EXPERTS],
)
def test_a_packed_family_s_experts_are_spread(moe, compare, family, method):
    """Without FSDP2, only the experts can make a process hold less."""
    spread, alone = compare(moe(family), EXPERTS[method], "processes=2 ep=2 shard=1")
    (start,), (whole,) = spread.events("start"), alone.events("start")
    assert start["parallel"]["ep"] == 2 and max(start["parameters_held"]) < 0.8 * whole["parameters_held"][0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("method", EXPERTS)
def test_spread_experts_are_sharded_and_recomputed(moe, compare, method, recompute):
    compare(moe("gpt_oss"), EXPERTS[method], "processes=4 ep=2", f"train.recompute={recompute}")


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        case(method, layout, usual=(method, layout) == ("lora", "processes=2 ep=2"))
        for method in ("lora", "full")
        for layout in ("processes=2 ep=2", "processes=2")
    ],
)
def test_only_one_process_has_room_to_keep_activations(moe, job, tmp_path, method, layout):
    """They differ too in whether they have an image."""
    spec, alone = job(moe("qwen3_5_moe"), *METHODS[method])
    spec = spec.updated(*parallel(layout), "train.recompute=selective")
    ranks.assert_same(ranks.train(spec, tmp_path / "run", before=ranks.leave_room_on_first_rank), alone)
    assert any(step["images"] for step in alone.events("step"))


@pytest.mark.parametrize(
    ("family", "stored", "settings"),
    [
        case("gpt_oss", "mxfp4", (), usual=False),
        case("gpt_oss", "mxfp4", ("model.weights=bf16", "lora.experts=per_expert"), usual=False),
        case("qwen3_moe", "block-fp8", (), usual=False),
        case("glm4_moe", "modelopt-nvfp4", ("lora.experts=per_expert",), usual=False),
        case("mixtral", None, ("model.weights=nvfp4",), usual=False),
        case("granitemoe", None, ("model.weights=fp8", "lora.experts=none"), usual=False),
        case("qwen3_moe", None, ("model.init=random",), usual=False),
    ],
)
def test_experts_are_spread_in_any_format(moe, compare, tmp_path, family, stored, settings):
    folder = write_quantized(moe(family), tmp_path, stored, block=(32, 32))[0] if stored else moe(family)
    compare(folder, settings, "processes=2 ep=2")


@pytest.mark.parametrize(
    ("family", "method", "layouts"),
    [
        case("gpt_oss", "full", ["processes=4 ep=2", "processes=2 shard=2"], usual=True),
        case("gpt_oss", "per_expert", ["processes=2 shard=2", "processes=4 ep=4"], usual=False),
        case("mixtral", "full", ["processes=1", "processes=2 ep=2"], usual=False),
        case("qwen3_moe", "per_expert", ["processes=2 ep=2", "processes=1"], usual=False),
        case("glm4_moe", "shared", ["processes=2 ep=2", "processes=3"], usual=False),
    ],
)
def test_spread_experts_resume_and_export(moe, job, tmp_path, family, method, layouts):
    spec, alone = job(moe(family), *EXPERTS[method])
    resume_and_export(spec, alone, layouts, tmp_path)
    torch.testing.assert_close(read_all(tmp_path / "spread"), read_all(tmp_path / "alone"), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [case(f, layout, usual=(f, layout) == ("mixtral", "ep=2")) for f in PACKED for layout in ("ep=2", "shard=2")],
)
def test_each_process_reads_only_its_own_experts(moe, text_file, tmp_path, family, layout):
    spec = tiny.spec_for(moe(family), text_file, *parallel(f"processes=2 {layout}"))
    held = ranks.train(spec, tmp_path / "run", before=ranks.count_reads).events()[0]["parameters_held"]
    read = [json.loads((tmp_path / f"read-{rank}.json").read_text()) for rank in range(2)]
    whole = sum(tensor.nbytes for tensor in read_all(moe(family)).values())
    assert all(nbytes <= 4 * values < 0.6 * whole for nbytes, values in zip(read, held, strict=True))


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(case(family, "shared", usual=family == "ergo") for family in (*moe_families.FAMILIES, *WITH_IMAGES)),
        *(
            case(family, "full", usual=False)
            for family in ("ergo", "olmoe", "deepseek_v3", "gemma4_text", *WITH_IMAGES)
        ),
    ],
)
def test_every_mixture_of_experts_is_sharded(moe, compare, family, method):
    """Rows differ in length, so the padded path divides the processes' micro-batches differently."""
    settings = *EXPERTS[method], "train.max_steps=2", "data.validation=0", "train.batch_size=5"
    spread, alone = compare(moe(family), settings, "processes=2", "train.recompute=full")
    assert max(spread.events()[0]["parameters_held"]) < 0.75 * alone.events()[0]["parameters_held"][0]


@pytest.mark.exhaustive
def test_a_teacher_s_experts_are_spread_too(moe, compare):
    compare(moe("qwen3_moe"), ("objective=distill", f"distill.teacher={moe('gpt_oss')}"), "processes=2 ep=2")
