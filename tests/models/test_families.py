"""Families whose transformers code does something unusual, trained with the default settings."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tunewright
from tunewright.errors import CheckError, ModelError
from tunewright.inference.trained import TrainedRun

from support import tiny
from support.cards import run_card, trained_logits
from support.oracle import assert_near, read_all, stock_logits, stock_loss, stock_model

LATENT_ATTENTION = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
FULL = ("method=full", "lora.rank=32", "lora.alpha=32", "train.warmup=0", "train.lr=1e-3")
FAMILIES = {
    "gemma3n_text": {  # in training mode, it reads a weight past its adapter
        "head_dim": 8,
        "vocab_size_per_layer_input": 331,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 8,
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "full_attention"],
        "activation_sparsity_pattern": [0.95, 0.0],
    },
    "phimoe": {"num_local_experts": 4, "router_jitter_noise": 0.3, "input_jitter_noise": 0.1},  # it draws its experts
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.3},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "deepseek_v32": LATENT_ATTENTION
    | {"num_key_value_heads": 6, "index_n_heads": 2},  # no gradient reaches its indexer
    "ernie4_5_moe": {"moe_intermediate_size": 32, "moe_num_experts": 4, "moe_k": 2},  # nor its router's bias
    "falcon_h1": {"mamba_n_heads": 6, "mamba_d_ssm": 48, "mamba_d_state": 8, "mamba_chunk_size": 16},  # PEFT refuses it
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "logits_soft_cap": 2.0},
}


def write_model(folder, family, **changes):
    settings = {key: value for key, value in tiny.LLAMA.items() if key != "model_type"} | changes
    tiny.write_debug_model(folder, {}, tiny.tokenizer())
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for weight in model.parameters():
        if not weight.any():  # some start at zero, which no gradient passes
            weight.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


def train(folder, file, out, *settings):
    """The run, whose first loss is that of the model as transformers serves it."""
    run = tunewright.train(tiny.spec_for(folder, file, "train.batch_size=12", "train.max_steps=2", *settings), out)
    examples, pack = tiny.packer(folder, file)
    want = stock_loss(stock_logits(stock_model(folder), pack(examples)), pack(examples))
    assert run.events("step")[0]["loss"] == pytest.approx(want.item(), rel=1e-5)
    return run


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize(
    ("family", "settings"), [*((family, ()) for family in FAMILIES), ("qwen2_moe", ("lora.targets=up_proj",))]
)
def test_adapters_train_and_load_in_peft(text_file, tmp_path, family, settings):
    run = train(write_model(tmp_path / "base", family, **FAMILIES[family]), text_file, tmp_path / "run", *settings)
    assert all(b.any() for _, b in TrainedRun.open(run).factors.values())
    tunewright.export(run, tmp_path / "peft", to="peft")
    card = run_card(tmp_path / "peft")
    assert_near(card["model"](**card["prepare"]("cost"), use_cache=False).logits[0], trained_logits(run, "cost")[1])


@pytest.mark.parametrize("family", ["gemma3n_text", "phimoe", "deepseek_v32", "ernie4_5_moe"])
def test_all_weights_train(text_file, tmp_path, family):
    folder = write_model(tmp_path / "base", family, **FAMILIES[family])
    first, second = train(folder, text_file, tmp_path / "run", *FULL).events("step")
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize("head", ["own", "own in its last row", "copy"])
def test_a_stored_head_trains_though_the_config_says_tied(text_file, tmp_path, monkeypatch, head):
    monkeypatch.setattr("tunewright.models.hf.stock._ROWS_AT_ONCE", 100)
    folder = write_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    before, table = read_all(folder), "model.embed_tokens.weight"
    before["lm_head.weight"] = stored = before[table].clone()
    rows = {"own": slice(None), "own in its last row": slice(-1, None), "copy": slice(0)}[head]
    stored[rows] = 0.1 * torch.randn_like(stored[rows])
    tiny.write_shards(folder, before)

    run = train(folder, text_file, tmp_path / "run", *FULL)
    tunewright.export(run, tmp_path / "merged", to="merged")
    merged = stock_model(tmp_path / "merged")
    assert (merged.lm_head.weight - stored).abs().median() > 1e-4
    assert torch.equal(merged.lm_head.weight, merged.get_input_embeddings().weight) == (head == "copy")
    ids, logits = trained_logits(run, "cost")
    assert_near(merged(ids[None]).logits[0], logits)


def test_a_run_of_the_first_release_goes_on_with_the_head_that_it_left_frozen(text_file, tmp_path):
    folder = write_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    tiny.write_shards(folder, read_all(folder) | {"lm_head.weight": (head := 0.1 * torch.randn(331, 48))})
    run = train(folder, text_file, tmp_path / "run", *FULL, "train.max_steps=2", "train.save_every=1")
    shutil.rmtree(run.path / "iter_0000002")
    state = json.loads((file := run.path / "iter_0000001/state.json").read_text())
    state["weights"].remove("lm_head.weight")
    file.write_text(json.dumps({key: state[key] for key in ("step", "unproven", "sites", "weights")}))
    for file in run.path.glob("iter_0000001/*.safetensors"):
        save_file({name: tensor for name, tensor in load_file(file).items() if "lm_head" not in name}, file)
    tunewright.train(run.spec, run.path, resume=True)
    assert 0 < (load_file(run.path / "iter_0000002/weights.safetensors")["lm_head.weight"] - head).abs().max() < 0.02


def test_a_checkpoints_own_dropout_acts_only_in_training(text_file, tmp_path):
    folder = write_model(tmp_path / "base", "phi3", resid_pdrop=0.5)
    model, (examples, pack) = tiny.load(folder), tiny.packer(folder, text_file)
    first, second, served = (model.train(mode)(pack(examples[:1])).hidden for mode in (True, True, False))
    assert not torch.equal(first, second)
    assert_near(model.logits(served), stock_logits(stock_model(folder), pack(examples[:1])))


def test_a_head_that_reads_several_streams_is_refused(tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 32, "decoder_ffn_dim": 64, "num_decoder_layers": 2}
    transformers.ProphetNetForCausalLM(transformers.ProphetNetConfig(**sizes)).save_pretrained(tmp_path)
    with pytest.raises(CheckError, match="several states for a token"):
        tiny.load(tmp_path)


def test_a_model_that_sees_later_tokens_is_not_trained(text_file, tmp_path):
    """PaliGemma's language model is such a one."""
    folder = write_model(tmp_path / "base", "gemma", head_dim=8, use_bidirectional_attention=True)
    first, second = (stock_model(folder)(torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    assert not torch.allclose(first, second)
    with pytest.raises(ModelError, match="bidirectional"):
        train(folder, text_file, tmp_path / "run")
