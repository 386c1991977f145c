"""GGUF exports of tiny models, in real llama.cpp and Ollama. `test_tutorial.py` does the same with a real model."""

import json
import shutil

import pytest
import transformers

import tunewright
from tunewright.config.spec import DataSpec
from tunewright.data.encoder import Encoder
from tunewright.errors import ModelError, SpecError
from tunewright.exporting.gguf import leading_bos, plan_modelfile
from tunewright.inference.trained import TrainedRun

from support import llama, templates, tiny
from support.llama import chat, post
from support.outside import SMOL_LM, hub_model

# llama.cpp's converter takes only tokenizers that it knows, and Mamba heads of 64.
SIZES = {"vocab_size": 49160, "hidden_size": 64, "head_dim": 32, "num_attention_heads": 4}
MAMBA_SIZES = {"mamba_head_dim": 64, "mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 16}
AWKWARD = 'Say "it\'s" """\n\t{{ so }} \u00a0é\u200d\\n {'
QUESTION = "revenue rose by"
# It begins with a token that the tokenizer does not add, and ends a turn with one that is not its EOS token.
TEMPLATE = (
    "{{ '<repo_name>' }}{% for m in messages %}{{ m.role ~ ': ' ~ m.content ~ '<issue_closed>' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)


def write_base(folder, name, sizes, **tokens):
    words = transformers.AutoTokenizer.from_pretrained(hub_model(SMOL_LM), **tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.CONFIGS, name, tiny.CONFIGS[name] | sizes)
        patch.setattr(tiny, "tokenizer", lambda: words)
        return tiny.write_checkpoint(folder, name)


def export(run, out, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", llama.variables(out)["PATH"])
        return tunewright.export(run, out, to="gguf", llama_cpp=llama.CHECKOUT, **options)


@pytest.mark.parametrize("name", ["latent", "dense"])
def test_llama_cpp_gives_nemotrons_tokens_and_none_of_the_checkpoints_code_runs(name, text_file, tmp_path):
    base = write_base(tmp_path / "base", name, SIZES | MAMBA_SIZES)
    code = {
        "auto_map": {"AutoConfig": "modeling_remote.C", "AutoTokenizer": ["modeling_remote.T", "modeling_remote.T"]}
    }
    for file in (base / "config.json", base / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | code))
    settings = {"train.max_steps": 2, "data.system": AWKWARD, "data.template_args": {"enable_thinking": False}}
    run = tunewright.train(tiny.spec_for(base, text_file, settings), tmp_path / "run")
    report, ours = export(run, tmp_path / "out"), tunewright.ask(run, QUESTION, max_new_tokens=8)

    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.gguf", "Modelfile", "README.md"}
    assert "Use llama-server" in report.notes[-1]
    with llama.llama_server(report.serve, tmp_path / "home") as server:
        prompt = post(server, "/apply-template", messages=chat(QUESTION))["prompt"]
        theirs = post(server, "/completion", prompt=prompt, n_predict=8, n_probs=1)["completion_probabilities"]
    assert prompt == TrainedRun.open(run).encoder.template.serving_prompt(chat(QUESTION), None, {})
    assert [token["id"] for token in theirs] == list(ours.tokens)
    assert [token["logprob"] for token in theirs] == pytest.approx(ours.logprobs, abs=5e-3)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A Llama that has learnt one answer, its run, and the report of its export."""
    folder = tmp_path_factory.mktemp("quantized")
    base = write_base(
        folder / "base", "llama", SIZES | {"hidden_size": 256, "intermediate_size": 256}, bos_token="<repo_name>"
    )
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": QUESTION, "completion": "seven percent"}))
    (folder / "chat.jinja").write_text(TEMPLATE)
    settings = {"train.max_steps": 12, "train.batch_size": 1, "data.template": folder / "chat.jinja"}
    run = tunewright.train(
        tiny.spec_for(base, folder / "rows.jsonl", settings, "lora.rank=16", "lora.alpha=32"), folder / "run"
    )
    return folder / "out", run, export(run, folder / "out", quantize="q4_k_m")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with llama.ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_a_quantized_file_begins_and_ends_as_in_training(quantized, ollama, tmp_path):
    out, run, report = quantized
    encoder = TrainedRun.open(run).encoder
    length = len(encoder.tokenizer(encoder.template.serving_prompt(chat(QUESTION), None, {})).input_ids)
    assert report.fidelity is None and "may change answers" in report.notes[-1]
    assert {file.name for file in out.iterdir()} == {"model.gguf", "Modelfile", "README.md"}

    with llama.llama_server(report.serve, tmp_path) as server:
        reply = post(server, "/v1/chat/completions", messages=chat(QUESTION), max_tokens=8)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (
        "seven percent",
        "stop",
    )
    assert reply["usage"]["prompt_tokens"] == length

    llama.create(ollama, "quantized", out / "Modelfile")
    reply = llama.ollama_chat(ollama, "quantized", chat(QUESTION))
    assert (reply["message"]["content"].strip(), reply["done_reason"]) == ("seven percent", "stop")
    assert reply["prompt_eval_count"] == length
    assert post(ollama, "/api/show", model="quantized")["details"]["quantization_level"] == "Q4_K_M"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"system": 'Answer "so".\nThen stop."'}),
        ("llama3_1", {"system": " Be brief.\n"}),
        ("phi3", {"prompt_template": "Q: {question} A: {answer}", "template_args": {"use_prompt_template": True}}),
        ("qwen2_5", {}),
        ("qwen3", {"system": AWKWARD, "template_args": {"enable_thinking": False}}),
    ],
)
def test_ollama_writes_the_prompts_of_real_templates(name, settings, quantized, ollama, tmp_path):
    encoder = Encoder(templates.write_folder(tmp_path, name), DataSpec(**settings))
    modelfile, notes = plan_modelfile(encoder, "llama")
    (tmp_path / "Modelfile").write_text(modelfile)
    shutil.copy(quantized[0] / "model.gguf", tmp_path)
    llama.create(ollama, name, tmp_path / "Modelfile")

    assert notes == []
    for messages in (chat("a"), chat("a", system="s"), chat(*"abcde"), chat(*"abc", system="s")):
        ours = encoder.template.serving_prompt(messages, None, {})
        assert leading_bos(encoder) + llama.ollama_prompt(ollama, name, messages) == ours


def test_a_template_that_ollamas_cannot_follow_gets_a_note(checkpoint):
    numbered = TEMPLATE.replace("m.role", "loop.index ~ m.role").replace("<issue_closed>", "<|im_end|>")
    encoder = Encoder(checkpoint("llama"), DataSpec(template=numbered))
    assert "only for a first question" in plan_modelfile(encoder, "llama")[1][0]


def test_what_is_missing_or_fails_is_named_and_leaves_nothing(checkpoint, text_file, image_file, tmp_path, monkeypatch):
    run = tunewright.train(tiny.spec_for(checkpoint("moe"), text_file, "train.max_steps=2"), tmp_path / "run")
    out = tmp_path / "out"
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    with pytest.raises(SpecError, match=r"git clone.*--llama-cpp"):
        tunewright.export(run, out, to="gguf")
    with pytest.raises(SpecError, match="are for --to gguf"):
        tunewright.export(run, out, to="merged", quantize="q8_0")
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    with pytest.raises(SpecError, match=r"has no convert_hf_to_gguf\.py"):
        tunewright.export(run, out, to="gguf")

    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model Toy is not supported')")
    with pytest.raises(ModelError, match="Model Toy is not supported\nA newer llama"):
        tunewright.export(run, out, to="gguf")
    seeing = tunewright.train(tiny.spec_for(checkpoint("vision"), image_file, "train.max_steps=1"), tmp_path / "seeing")
    with pytest.raises(SpecError, match="trained on images"):
        tunewright.export(seeing, out, to="gguf")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SpecError, match=r"needs llama-quantize.*cmake"):
        tunewright.export(run, out, to="gguf", quantize="q8_0")
    assert {file.name for file in tmp_path.iterdir()} == {"run", "seeing", "convert_hf_to_gguf.py"}
