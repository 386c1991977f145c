"""A tiny model that memorises its rows under default settings gives the answers back, however it is asked."""

import json
import re
import shlex

import openai
import pytest
import torch
import transformers
import yaml
from PIL import Image

import tunewright
from tunewright.cookbook.rows import chat_row, write_rows
from tunewright.errors import RunError, SpecError

from support import jobs, templates, tiny
from support.service import serving
from support.workspace import configure

FAMILIES = ["nemotron_3_super", "qwen3", "gptoss", "glm4moe", "gemma4_v7"]
COLOURS = {"colour 7?": "blue", "colour 2?": "red"}
ROWS = [{"prompt": question, "completion": answer} for question, answer in COLOURS.items()]
SUM = {"prompt": "6 by 7?", "reasoning": "Multiply.", "completion": "42"}
CALL = {"type": "function", "function": {"name": "price", "arguments": {"symbol": "BAC"}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny Llama with a real template. Like a base model, it stops only at a token that the template never uses."""
    root = tmp_path_factory.mktemp("bases")

    def get(name):
        if not (folder := root / name).exists():
            config = transformers.AutoConfig.from_pretrained(templates.write_folder(folder, name))
            torch.manual_seed(1)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return folder

    return get


def memorise(model, rows, folder, *settings):
    data = write_rows(folder / "rows.jsonl", rows)
    spec = tunewright.Spec().updated({"model.path": model, "data.path": data, "train.device": "cpu"})
    return tunewright.train(spec.updated("train.lr=0.01", "train.max_steps=70", *settings), folder / "run")


def stock_answer(folder, question):
    """What transformers generates with no option at all, its stop token included."""
    words = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = words.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
    made = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=60)
    return words.decode(made[0, prompt["input_ids"].shape[1] :])


def shown(model, folder, *messages, settings=(), **fields):
    """The row's examples as text, with what carries loss in brackets."""
    data = write_rows(folder / "row.jsonl", [{"messages": messages, **fields}])
    (row,) = tunewright.show_data(tiny.spec_for(model, data, *settings))
    assert not row.skipped
    return ["".join(f"⟦{text}⟧" if loss else text for text, loss in one.pieces) for one in (*row.earlier, row)]


@pytest.mark.parametrize(
    ("name", "generated"),
    [
        ("nemotron_3_super", "blue<|im_end|>"),
        ("qwen3", "blue<|im_end|>"),
        ("gptoss", "<|channel|>final<|message|>blue<|return|>"),
        ("glm4moe", "\nblue<|user|>"),
        ("gemma4_v7", "blue<turn|>"),
        ("qwen2_5_base", "blue<|im_end|>"),
    ],
)
def test_ask_eval_and_the_merged_model_give_the_answer(base, tmp_path, name, generated):
    run = memorise(base(name), ROWS, tmp_path)
    assert tunewright.ask(run, "colour 7?").text == "blue"
    assert tunewright.evaluate(run, tmp_path / "rows.jsonl", max_new_tokens=24)["all"]["model"]["em"]["mean"] == 1
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert stock_answer(tmp_path / "merged", "colour 7?") == generated
    if name not in ("gptoss", "qwen2_5_base"):
        assert run.spec.data.template_args == {"enable_thinking": False}
        assert any("enable_thinking=false" in note for note in run.events("start")[0]["notes"])


@pytest.mark.long
def test_the_service_gives_the_answer(base, tmp_path, monkeypatch):
    jobs.fork_commands(monkeypatch)
    options = [{"training_type": "sft", "finetuning_type": "lora", "num_gpus": 1}]
    common = {"num_parameters": 50_000, "max_seq_length": 512, "training_options": options}
    models = {f"test/{name}": common | {"model_uri": str(base(name))} for name in FAMILIES}
    (catalogue := tmp_path / "models.yaml").write_text(yaml.safe_dump(models))
    with (
        serving(tmp_path / "home", models=catalogue) as api,
        openai.OpenAI(base_url=f"{api.url}/v1", api_key="-") as client,
    ):
        data = jobs.upload(api, dict.fromkeys(["training/rows.jsonl", "validation/rows.jsonl"], jobs.lines(ROWS)))
        for config in models:
            job = jobs.submit(
                api, data, config, epochs=70, val_check_interval=70, lora={"adapter_dim": 32, "alpha": 32}
            )
            asked = {
                "model": jobs.completed(api, job)["output_model"],
                "messages": [user("colour 7?")],
                "temperature": 0,
            }
            (choice,) = client.chat.completions.create(**asked, max_tokens=24).choices
            assert (choice.message.content, choice.finish_reason) == ("blue", "stop"), config
            chunks = client.chat.completions.create(**asked, max_tokens=24, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "blue"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("nemotron_3_super", "Multiply.\n</think>\n42"),
        ("gptoss", "<think>Multiply.</think>42"),
        ("gemma4_v7", "<think>\nMultiply.\n</think>42"),
    ],
)
def test_rows_of_both_kinds_are_each_asked_as_written(base, tmp_path, name, said):
    run = memorise(base(name), [*ROWS, SUM], tmp_path, "train.max_steps=110")
    assert tunewright.ask(run, "colour 7?").text == "blue"  # as most rows are
    assert tunewright.generate(run, [SUM])[0].text == said
    tunewright.export(run, tmp_path / "merged", to="merged")
    write_rows(alone := tmp_path / "alone.jsonl", [SUM])
    results = tunewright.evaluate(tmp_path / "merged", alone, out=tmp_path / "alone", max_new_tokens=40)
    assert results["rows"][0]["model"]["answer"] == "42"
    for model in run, tmp_path / "merged":
        results = tunewright.evaluate(model, tmp_path / "rows.jsonl", out=tmp_path / "eval", max_new_tokens=40)
        assert [row["model"]["answer"] for row in results["rows"]] == ["blue", "red", "42"]


def test_a_chosen_value_survives_resuming_and_a_contrary_one_is_refused(base, tmp_path):
    spec = tiny.spec_for(base("nemotron_3_nano"), write_rows(tmp_path / "rows.jsonl", ROWS), "train.max_steps=2")
    run = tunewright.train(spec, tmp_path / "run")
    for given in spec, run.spec:
        assert tunewright.train(given, run.path, resume=True).spec.data.template_args == {"enable_thinking": False}
    serve = shlex.split(tunewright.export(run, tmp_path / "adapter", to="vllm").serve)
    assert json.loads(serve[serve.index("--default-chat-template-kwargs") + 1]) == {"enable_thinking": False}
    with pytest.raises(SpecError, match="enable_thinking=true asks for answers with reasoning, but none of the rows"):
        tunewright.train(spec.updated("data.template_args.enable_thinking=true"), tmp_path / "other")


@pytest.mark.parametrize("name", ["nemotron_3_super", "smolvlm"])
def test_the_system_prompt_reaches_every_way_of_asking(base, tmp_path, name):
    run = memorise(base(name), ROWS, tmp_path, {"data.system": 'Say {{ it }}, "it\'s" \\n é.'})
    tunewright.export(run, merged := tmp_path / "merged", to="merged")
    assert [tunewright.ask(model, "colour 2?").text for model in (run, merged)] == ["red"] * 2
    words, question = transformers.AutoTokenizer.from_pretrained(merged), user([{"type": "text", "text": "colour 7?"}])
    question = question if name == "smolvlm" else user("colour 7?")
    prompt = words.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
    assert prompt == next(tunewright.show_data(run.spec)).pieces[0][0] and run.spec.data.system in prompt
    unset = [{"role": "system", "content": ""}, question]
    assert words.apply_chat_template(unset, add_generation_prompt=True, tokenize=False) == prompt
    assert "Say" not in words.apply_chat_template([question | {"role": "system"}, question], tokenize=False)


def test_a_prompt_template_reaches_every_way_of_asking(base, tmp_path):
    run = memorise(base("qwen3"), ROWS, tmp_path, "data.prompt_template=Q: {prompt}\nA: {completion}")
    assert tunewright.ask(run, "colour 7?").text == " blue"
    tunewright.export(run, merged := tmp_path / "merged", to="merged")
    assert stock_answer(merged, "colour 2?") == " red</s>"
    chat = [user("colour 7?"), assistant("blue"), user("And 2?")]
    renderings = [
        transformers.AutoTokenizer.from_pretrained(x).apply_chat_template(chat) for x in (merged, base("qwen3"))
    ]
    assert renderings[0] == renderings[1]


@pytest.mark.parametrize("name", [name for name in templates.NAMES if "nemotron_3" in name])
def test_think_tags_in_the_content_follow_the_prompt(base, tmp_path, name):
    (text,) = shown(base(name), tmp_path, user("Q"), assistant("<think>R</think>A"))
    assert text.replace("\n</think>\n", "</think>").endswith("assistant\n<think>\n⟦R</think>A<|im_end|>⟧")


def test_each_answer_has_the_history_that_serving_sends_and_the_row_counts_once(base, tmp_path):
    model, opening = base("nemotron_3_super"), "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    messages = user("Q"), assistant("A", reasoning="R"), user("P"), assistant("B", reasoning="S")
    history = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages[:3], add_generation_prompt=True, tokenize=False
    )
    assert shown(model, tmp_path, *messages) == [
        f"{opening}<|im_start|>assistant\n<think>\n⟦R\n</think>\nA<|im_end|>⟧",
        f"{history}⟦S\n</think>\nB<|im_end|>⟧\n",
    ]
    report = tunewright.check_data(spec := tiny.spec_for(model, tmp_path / "row.jsonl", "train.batch_size=1"))
    (step,) = tunewright.train(spec, tmp_path / "run").events("step")
    assert (report.rows, step["rows"]) == (1, 1)
    assert (step["tokens"], step["supervised_tokens"]) == (report.tokens, report.supervised_tokens)


@pytest.mark.parametrize(
    ("name", "messages", "ending"),
    [
        (
            "gptoss",
            [user("Q"), assistant("Seven.", thinking="Add them.")],
            "assistant⟦<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>"
            "Seven.<|return|>⟧",
        ),
        (
            "gptoss",
            [user("Q"), assistant("", thinking="Ask.", tool_calls=[CALL])],
            "assistant⟦<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant to=functions.price<|channel|>"
            'commentary json<|message|>{"symbol": "BAC"}<|call|>⟧',
        ),
        (
            "glm4_7",
            [user("Q"), assistant("A"), user("P"), assistant("B")],
            "Q<|assistant|></think>⟦A<|user|>⟧P<|assistant|></think>⟦B<|user|>⟧",
        ),
        (
            "gemma4",
            [user("Q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "31"}, assistant("Low.")],
            'model\n⟦<|tool_call>call:price{symbol:<|"|>BAC<|"|>}<tool_call|><|tool_response>⟧'
            'response:price{value:<|"|>31<|"|>}<tool_response|>⟦Low.<turn|>⟧\n',
        ),
        (templates.NANO_V2, [user("Q"), assistant("A")], "<think>\n\n⟦\n</think>\n\nA\n<SPECIAL_12>⟧"),
        (
            "qwen3",
            [user("Q"), assistant("<think>R</think>A", reasoning="R")],
            "⟦<think>\nR\n</think>\n\nA<|im_end|>⟧\n",
        ),
        (
            templates.NANO_V2,
            [user("Q /no_think"), assistant("A")],
            "User\nQ\n<SPECIAL_11>Assistant\n<think></think>⟦A\n<SPECIAL_12>⟧\n\n",
        ),
        (
            templates.NANO_V2,
            [{"role": "system", "content": "Be brief. /no_think"}, user("Q"), assistant("A")],
            "User\nQ\n<SPECIAL_11>Assistant\n<think></think>⟦A\n<SPECIAL_12>⟧\n\n",
        ),
    ],
)
def test_what_carries_loss(base, tmp_path, name, messages, ending):
    (text,) = shown(base(name), tmp_path, *messages)
    assert text.endswith(ending) and text.count("⟦") == ending.count("⟦")


def test_reasoning_after_a_message_that_turns_it_off_is_skipped(base, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("Q /no_think"), assistant("A", reasoning="R")]}])
    (row,) = tunewright.check_data(tiny.spec_for(base(templates.NANO_V2), data)).skipped
    assert "an earlier message turns reasoning off" in row.reason


def test_declared_stop_tokens_are_kept_and_not_repeated(tmp_path):
    folder = templates.write_folder(tmp_path / "glm", "glm5", stops=["</s>", "<|user|>", "<|observation|>"])
    declared = (folder / "generation_config.json").read_text()
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )
    (folder / "generation_config.json").write_text(declared)
    run = memorise(folder, ROWS, tmp_path, "train.max_steps=2")
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert (tmp_path / "merged" / "generation_config.json").read_text() == declared
    assert "--generation-config" not in tunewright.export(run, tmp_path / "adapter", to="vllm").serve


def test_gemma_4_has_its_processors_own_image_tokens(tmp_path):
    special = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    special |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    words = templates.tokenizer_for("gemma4", **special)
    words.pad_token = words.eos_token
    parts = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor(max_soft_tokens=70), words
    processor = transformers.Gemma4Processor(
        *parts, transformers.Gemma4VideoProcessor(), chat_template=words.chat_template
    )
    processor.save_pretrained(folder := tmp_path / "model")
    transformers.Gemma4Config(vision_config={}).save_pretrained(folder)
    Image.new("RGB", (96, 48)).save(image := tmp_path / "page.png")
    row = chat_row("Q", "A", str(image))
    (found,) = tunewright.show_data(tiny.spec_for(folder, write_rows(tmp_path / "rows.jsonl", [row])))
    assert found.input_ids == list(processor.apply_chat_template(row["messages"], tokenize=True)[0])
    assert found.input_ids.count(words.image_token_id) > 8 and found.pieces[1] == ("A<turn|>", True)


def test_supers_text_template_takes_images_on_super_vl(checkpoint, image_file, tmp_path):
    settings = {"data.template": templates.template("nemotron_3_super")}, "train.max_steps=2"
    run = tunewright.train(tiny.spec_for(checkpoint("vision"), image_file, *settings), tmp_path / "run")
    assert run.events("start")[0]["data"][0]["images"] == 4
    tunewright.export(run, tmp_path / "merged", to="merged")
    picture, words = {"type": "image"}, transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    prompt = words.apply_chat_template([user([{"type": "text", "text": "Q"}, picture, picture])], tokenize=False)
    assert "user\nQ\n<image 1><image><image 2><image><|im_end|>" in prompt


def as_if_stored_by_the_first_release(run, data="0" * 64):
    """That release chose no template argument, recorded no styles, and may have made other tokens of the same rows."""
    (run.path / "spec.yaml").write_text(run.spec.updated({"data.template_args": {}}).to_yaml())
    inputs = json.loads((run.path / "inputs.json").read_text())
    kept = {key: inputs[key] for key in ("config", "processor", "weights", "validation", "date")}
    (run.path / "inputs.json").write_text(json.dumps(kept | {"data": data}))


def test_an_earlier_run_is_asked_as_it_was_trained_and_says_why_it_cannot_resume(base, tmp_path):
    as_if_stored_by_the_first_release(run := memorise(base("nemotron_3_super"), ROWS, tmp_path))
    moved = (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    assert tunewright.ask(run, "colour 7?").text == "blue"
    moved.rename(tmp_path / "rows.jsonl")
    tunewright.export(run, tmp_path / "merged", to="merged")
    assert stock_answer(tmp_path / "merged", "colour 7?") == "blue<|im_end|>"
    with pytest.raises(RunError, match=r"a corrected fault changes this run's tokens.*exported and evaluated"):
        tunewright.train(run.spec, run.path, resume=True)


def test_an_earlier_finished_workspace_is_still_merged_and_scored(base, tmp_path):
    keys = {"HF_MODEL": base("nemotron_3_super"), "MAX_NEW_TOKENS": 8, "EPOCHS": 70, "SETTINGS": "train.lr=0.01"}
    keys |= dict.fromkeys(["TRAIN_FILE", "TEST_FILE"], write_rows(tmp_path / "rows.jsonl", ROWS))
    config = configure(tmp_path, **keys)
    as_if_stored_by_the_first_release(tunewright.Run(tunewright.run_cookbook(config, "dataprep", "train")["run"]))
    assert tunewright.run_cookbook(config, "merge", "try")["evaluation"]["all"]["model"]["em"]["mean"] == 1
    run = tunewright.Run(tmp_path / "work/trained/finance-lora")  # which recorded a template that it did not apply
    (run.path / "spec.yaml").write_text(run.spec.updated("data.prompt_template=Q: {prompt} A: {completion}").to_yaml())
    assert tunewright.run_cookbook(config, "try")["evaluation"]["all"]["model"]["em"]["mean"] == 1
    write_rows(tmp_path / "rows.jsonl", [*ROWS, SUM])
    with pytest.raises(RunError, match="the training data"):
        tunewright.run_cookbook(config, "dataprep", "try")


def test_an_earlier_run_on_rows_of_both_kinds_is_asked_as_before(base, tmp_path):
    run = memorise(base("nemotron_3_super"), [*ROWS, SUM], tmp_path, "train.max_steps=110")
    as_if_stored_by_the_first_release(run)
    assert tunewright.ask(run, "6 by 7?").text.endswith("42")
    results = tunewright.evaluate(run, tmp_path / "rows.jsonl", max_new_tokens=40)
    assert [row["model"]["answer"] for row in results["rows"]] == ["blue", "red", "42"]


def test_an_earlier_run_keeps_its_prompt_template_and_may_be_given_a_mapping(base, tmp_path):
    run = memorise(base("qwen3"), ROWS, tmp_path, "data.prompt_template=Q: {prompt} A: {completion}")
    data = json.loads((run.path / "inputs.json").read_text())["data"]
    as_if_stored_by_the_first_release(run, data)
    assert tunewright.ask(run, "colour 7?").text == " blue"
    assert tunewright.train(run.spec.updated("data.columns.label="), run.path, resume=True).events("resume")


def test_a_merge_reads_a_table_as_its_run_does(base, tmp_path):
    rows = [{"Number": 7, "Colour": "blue"}, {"Number": 2, "Colour": "red"}]
    settings = "data.user_template=colour {Number}?", "data.completion_template={Colour}"
    tunewright.export(memorise(base("qwen3"), rows, tmp_path, *settings), tmp_path / "merged", to="merged")
    results = tunewright.evaluate(tmp_path / "merged", tmp_path / "rows.jsonl", out=tmp_path / "eval", max_new_tokens=9)
    assert [row["model"]["answer"] for row in results["rows"]] == ["blue", "red"]


@pytest.mark.parametrize("name", FAMILIES)
def test_both_sides_of_a_pair_follow_one_prompt(base, tmp_path, name):
    pair = {"prompt": [user("Q")], "chosen": [assistant("C", reasoning="R")], "rejected": [assistant("D")]}
    spec = tiny.spec_for(base(name), write_rows(tmp_path / "rows.jsonl", [pair]), "objective=dpo")
    (row,) = tunewright.show_data(spec)
    assert row.pieces[0] == row.rejected.pieces[0] and "D" in row.rejected.pieces[1][0]


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": [user("Q1"), assistant("A1")], "completion": [user("Q2"), assistant("A2")]}, "Q1 A1 Q2 A2"),
        (
            {"prompt": [user("S1") | {"role": "system"}, user("Q1")], "output": [user("Q1"), assistant("A1")]},
            "S1 Q1 A1",
        ),
        ({"system": [{"type": "text", "text": "S1"}], "prompt": "Q1", "output": "A1"}, "S1 Q1 A1"),
        ({"prompt": "Q1", "completion": [user("Q2"), assistant("A2")]}, None),
        ({"prompt": "Q1", "completion": "<think>R1</think>A1", "reasoning": "R2"}, None),
    ],
)
def test_nothing_that_a_row_says_is_lost_or_doubled(base, tmp_path, row, texts):
    (found,) = tunewright.show_data(tiny.spec_for(base("qwen2_5_base"), write_rows(tmp_path / "rows.jsonl", [row])))
    text = "".join(text for text, _ in found.pieces)
    assert re.findall(r"\b[SQAR]\d\b", text) == (texts or "").split() and '"type"' not in text
    assert texts or "data.columns." in found.skipped
