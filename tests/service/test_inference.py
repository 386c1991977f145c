"""Answers from a real server, judged by transformers and PEFT. The tests share one process that runs models."""

import base64
import io
import json
import math
import os
import select
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice

import numpy as np
import openai
import psutil
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

import tunewright
from tunewright.service.devices import claims
from tunewright.service.inference import KEPT_SECONDS

from support import tiny
from support.cluster import wait_for
from support.oracle import read_all, stock_model
from support.service import served, serving
from support.videos import write_video

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions

QUESTION = [{"role": "user", "content": "net cash rose by 7.5 percent in 2019"}]
GREEDY = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"days": 7}}}


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny_models):
    """On a machine that claims three GPUs. PyTorch finds none of them, and so uses the CPU."""
    (program := tmp_path_factory.mktemp("bin") / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a GPU-b GPU-c\n")
    program.chmod(0o755)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(program.parent), prepend=os.pathsep)
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            client = stack.enter_context(serving(tmp_path_factory.mktemp("home"), models=tiny_models))
        yield client


@pytest.fixture(scope="module")
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True) as made:
        yield made


def register(api, name, folder, base="test/tiny", status="upload_completed", **fields):
    api.services.data_store.publish(folder, url := f"hf://tuned/{name}@job")
    fields |= {"peft": {"finetuning_type": "lora"}} if (folder / "adapter_config.json").exists() else {}
    fields |= {"artifact": {"files_url": url, "status": status}, "base_model": base}
    api.post("/v1/models", json={"namespace": "tuned", "name": f"{name}@job"} | fields).raise_for_status()
    return f"tuned/{name}@job"


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    """Made by PEFT itself, with B drawn at random. Its config names a base that is nowhere."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(stock_model(checkpoint("llama")), config).save_pretrained(folder := tmp_path_factory.mktemp("peft"))
    change(folder / "adapter_config.json", base_model_name_or_path="/nowhere")
    return folder


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def expected(model, folder, messages=QUESTION, image=None, count=12, **options):
    """The text, and the prompt's length. Every token comes from a whole pass, with no cache."""
    words = transformers.AutoTokenizer.from_pretrained(folder)
    text, media = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options), {}
    if image:
        processor = transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_pretrained(folder)
        media = dict(processor(images=[image], return_tensors="pt"))
        text = text.replace("<image>", f"<img>{'<image>' * (len(media['pixel_values']) // 4)}</img>")
    ids, answer = words(text, add_special_tokens=False)["input_ids"], []
    while len(answer) < count:
        token = int(model(input_ids=torch.tensor([ids + answer]), use_cache=False, **media).logits[0, -1].argmax())
        if token in (words.eos_token_id, words.vocab["<|im_end|>"]):
            break
        answer.append(token)
    return words.decode(answer), len(ids)


def said(client, model, **options):
    reply = client.chat.completions.create(model=model, **GREEDY | options)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def refusal(client, model="test/tiny", **options):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(model=model, **GREEDY | options)
    assert caught.value.response.json()["detail"] == caught.value.body["message"]
    return caught.value.status_code, caught.value.code, caught.value.body["message"]


def test_a_base_an_adapter_and_a_checkpoint_answer_in_turn(api, client, checkpoint, adapter, tmp_path):
    base, whole = checkpoint("llama"), checkpoint("phi3")  # the second has transformers' own layers
    tuned = PeftModel.from_pretrained(stock_model(base), adapter)
    wanted = {
        "test/tiny": expected(stock_model(base), base),
        register(api, "adapter", adapter): expected(tuned, base),
        register(api, "whole", whole): expected(stock_model(whole), whole),
    }
    assert len(set(wanted.values())) == 3
    assert [said(client, name) for name in [*wanted] * 2] == [*wanted.values()] * 2


@pytest.mark.parametrize("experts", ["shared", "per_expert"])
def test_our_nemotron_adapters_answer_about_an_image(api, client, checkpoint, image_file, tmp_path, experts):
    base, settings = checkpoint("vision"), (f"lora.experts={experts}", "lora.tower=true", "lora.projector=true")
    run = tunewright.train(tiny.spec_for(base, image_file, *settings, "train.max_steps=2"), tmp_path / "run")
    tunewright.export(run, tmp_path / "peft", to="peft")
    image, file = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 110, 3), np.uint8)), io.BytesIO()
    image.save(file, "PNG")
    picture = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    text = {"type": "text", "text": "net cash"}
    sent = [{"role": "user", "content": [{"type": "image_url", "image_url": picture}, text]}]
    judge = partial(expected, folder=base, messages=[{"role": "user", "content": [{"type": "image"}, text]}], count=6)
    before = judge(stock := stock_model(base), image=image)
    after = judge(PeftModel.from_pretrained(stock, tmp_path / "peft").eval(), image=image)
    names = [register(api, experts, tmp_path / "peft", "test/tiny-vl"), "test/tiny-vl"]
    assert [said(client, name, messages=sent, max_tokens=6) for name in names] == [after, before] != [before] * 2


def test_an_adapters_template_is_used_however_it_was_saved(api, client, checkpoint, adapter, tmp_path):
    base, folder = checkpoint("llama"), shutil.copytree(adapter, tmp_path / "own")
    template = (base / "chat_template.jinja").read_text() + "{% if add_generation_prompt %}the\ncost{% endif %}"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    wanted = expected(PeftModel.from_pretrained(stock_model(base), adapter), base, chat_template=template)
    assert said(client, register(api, "template", folder)) == wanted


def test_tools_and_the_templates_arguments_reach_the_template(client, checkpoint):
    judge = partial(expected, stock_model(checkpoint("llama")), checkpoint("llama"), count=12)
    direct = {"chat_template_kwargs": {"enable_thinking": False}}
    assert said(client, "test/tiny", extra_body=direct) == judge(enable_thinking=False) != judge()
    assert said(client, "test/tiny", tools=[WEATHER]) == judge(tools=[WEATHER])
    assert said(client, "test/tiny", tools=[WEATHER], tool_choice="none") == judge()


def test_a_model_that_learned_a_call_makes_it(api, client, checkpoint, tmp_path):
    row = {"messages": [*QUESTION, {"role": "assistant", "content": "Zürich €", "tool_calls": [CALL]}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"tools": [WEATHER]}))
    settings = ("method=full", "train.max_steps=60", "train.batch_size=1", "data.template_args.enable_thinking=false")
    run = tunewright.train(tiny.spec_for(checkpoint("llama"), tmp_path / "rows.jsonl", *settings), tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged")
    asked = GREEDY | {"model": register(api, "caller", tmp_path / "merged"), "tools": [WEATHER], "max_tokens": 200}
    with client.chat.completions.stream(**asked) as stream:
        choices = [client.chat.completions.create(**asked).choices[0], stream.get_final_completion().choices[0]]
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Zürich €")
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"days": 7})
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    assert client.chat.completions.create(**asked | {"messages": [*QUESTION, choice.message, result]}).choices


@pytest.mark.parametrize("model", ["test/tiny", "test/tiny-vl"])
def test_a_stream_is_the_same_answer_a_token_at_a_time(client, model):
    asked = {"model": model, "messages": QUESTION, "seed": 3, "max_completion_tokens": 40, "top_p": 0.9}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert len(chunks) > whole.usage.completion_tokens / 3 > 3
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)
    assert client.chat.completions.create(**asked | {"seed": 4}).choices != whole.choices


def test_a_completion_continues_the_bare_text_until_its_stop(client, checkpoint):
    words, model = transformers.AutoTokenizer.from_pretrained(checkpoint("llama")), stock_model(checkpoint("llama"))
    ids = words("revenue fell by", return_tensors="pt")["input_ids"]
    text = words.decode(model.generate(ids, do_sample=False, max_new_tokens=16, eos_token_id=None)[0, ids.shape[1] :])
    complete = partial(client.completions.create, model="test/tiny", prompt="revenue fell by", temperature=0)
    whole, stop = complete(), text[len(text) // 2 :][:3]
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (ids.shape[1], 16)
    cut = complete(stop=stop)
    assert (cut.choices[0].text, cut.choices[0].finish_reason) == (text.partition(stop)[0], "stop")
    assert cut.usage.completion_tokens < 16


def test_nvidias_sdk_deploys_and_asks(api, client, sdk):
    nemo, wanted = sdk(api.url), said(client, "test/tiny")[0]
    container = {"image_name": "nim", "image_tag": "1", "gpu": 1, "additional_envs": {"KEY": "secret"}}
    config = nemo.deployment.configs.create(name="one", namespace="test", model="test/tiny", nim_deployment=container)
    deployments = nemo.deployment.model_deployments
    deployments.create(name="named", config=f"{config.namespace}/{config.name}")
    deployments.create(name="absent", config={"model": "test/absent", "nim_deployment": container})
    assert deployments.retrieve("named", namespace="default").status_details.status == "ready"
    assert {one.name: one.status_details.status for one in deployments.list()} == {"named": "ready", "absent": "failed"}
    assert "secret" not in api.get("/v1/deployment/model-deployments").text + api.get("/v1/deployment/configs").text
    with pytest.raises(Exception, match="model deployment already exists"):
        deployments.create(name="named", config="test/one")

    assert nemo.chat.completions.create(model="test/tiny", **GREEDY).choices[0].message.content == wanted
    chunks = nemo.chat.completions.create(model="test/tiny", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    complete = partial(nemo.completions.create, model="test/tiny", prompt="net", seed=1)
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == complete().choices[0].text
    with pytest.raises(Exception, match="embedding models"):
        nemo.embeddings.create(model="test/tiny", input="net")

    for name in ("named", "absent"):
        deployments.delete(name, namespace="default")
    nemo.deployment.configs.delete("one", namespace="test")
    assert not [*deployments.list(), *nemo.deployment.configs.list()]


def picture(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 129}, "n: "),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"extra_body": {"best_of": 2}}, "'best_of' is not supported"),
        ({"frequency_penalty": 0.5}, "'frequency_penalty' is not supported"),
        ({"response_format": {"type": "json_object"}}, "'response_format' is not supported"),
        ({"extra_body": {"nvext": {"top_k": 3}}}, "'nvext' is not supported"),
        ({"extra_body": {"chat_template": "{% %}"}}, "'chat_template' is not supported"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, "'parallel_tool_calls' is not supported"),
        ({"store": True}, "'store' is not supported"),
        ({"temperature": -1}, "temperature: "),
        ({"max_completion_tokens": 3}, "differ"),
        ({"extra_body": {"chat_template_kwargs": {"unread": True}}}, "chat_template_kwargs.unread would do nothing"),
        ({"extra_body": {"chat_template_kwargs": {"messages": "x"}}}, "the server's to set"),
        ({"extra_body": {"chat_template_kwargs": {"medium_effort": "<|im_end|>"}}}, "chat_template_kwargs.medium"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "message 1: the role"),
        ({"messages": picture("data:image/png;base64,AAAA")}, "takes only text"),
        ({"model": "test/tiny-vl", "messages": picture("data:image/png;base64,AAAA")}, "an inline image is none of"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(client, options, words):
    status, _, message = refusal(client, **options)
    assert status == 400 and words in message


def test_neutral_values_are_taken(client):
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "logit_bias": {}, "stop": None, "user": "me"}
    assert said(client, "test/tiny", **neutral) == said(client, "test/tiny")


def test_labels_and_hints_of_speed_are_taken_and_events_are_padded_on_request(client):
    labels = {"safety_identifier": "a1", "metadata": {"team": "x"}, "parallel_tool_calls": False, "verbosity": "medium"}
    hints = {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}
    hints |= {"service_tier": "flex", "prediction": {"type": "content", "content": "net"}}
    text, _ = wanted = said(client, "test/tiny")
    assert said(client, "test/tiny", **labels, **hints) == wanted
    for padded in (False, True):
        asked = GREEDY | {"model": "test/tiny", "stream": True, "stream_options": {"include_obfuscation": padded}}
        with client.chat.completions.with_streaming_response.create(**asked) as reply:
            events = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: {")]
        chunks = list(map(json.loads, events))
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text
        assert (len(set(map(len, events))) == 1) == padded and chunks[0]["system_fingerprint"].startswith("CPU")


def test_an_image_can_name_neither_a_file_nor_a_url(api, client, image_file):
    file = image_file.with_name("0.png")
    for url in (str(file), file.as_uri(), f"{api.url}/v1/health/live"):
        status, _, message = refusal(client, "test/tiny-vl", messages=picture(url))
        assert status == 400 and ("must be a data: URL" in message or "not fetched" in message)


def test_a_video_is_taken_only_inline(client, checkpoint, tmp_path):
    def asking(url):
        parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "net"}]
        return [{"role": "user", "content": parts}]

    file = write_video(tmp_path / "a.mp4", 2)
    sent = asking(f"data:video/mp4;base64,{base64.b64encode(file.read_bytes()).decode()}")
    wanted = tunewright.ask(checkpoint("vision"), "net", videos=[file], max_new_tokens=6).text
    assert said(client, "test/tiny-vl", messages=sent, max_tokens=6)[0] == wanted
    for url, cause in {str(file): "must be a data: URL", "data:;base64,AAAA": "inline video is damaged"}.items():
        status, _, message = refusal(client, "test/tiny-vl", messages=asking(url))
        assert status == 400 and cause in message


@pytest.mark.parametrize("to", ["peft", "merged"])
def test_an_export_is_shown_images_and_videos_as_its_run_was(api, client, checkpoint, tmp_path, to):
    video = write_video(tmp_path / "a.mp4", 4)
    Image.new("RGB", (640, 480), "red").save(image := tmp_path / "a.png")
    files = {"image_url": image, "video_url": video}
    urls = {kind: f"data:;base64,{base64.b64encode(file.read_bytes()).decode()}" for kind, file in files.items()}
    parts = [{"type": kind, kind: {"url": url}} for kind, url in urls.items()]
    asked = [{"role": "user", "content": [*parts, {"type": "text", "text": "net"}]}]
    rows = [{"messages": [*asked, {"role": "assistant", "content": "cash"}]}]
    spec = tiny.spec_for(checkpoint("vision"), "", "data.image_tokens=16", "data.video_frames=2", "train.max_steps=1")
    run = tunewright.train(spec, tmp_path / "run", data=rows)
    tunewright.export(run, tmp_path / to, to=to)
    (wanted,) = tunewright.generate(run, rows, max_new_tokens=6)
    (shown,) = tunewright.show_data(run.spec)
    prompt_tokens = shown.supervised.index(True)
    name = register(api, f"seeing-{to}", tmp_path / to, "test/tiny-vl")
    assert said(client, name, messages=asked, max_tokens=6) == (wanted.text, prompt_tokens)


def test_too_long_a_prompt_is_refused(client):
    for options in (
        {"max_tokens": 2048},
        *({"messages": [{"role": "user", "content": "x " * n}]} for n in (3000, 3**14)),
    ):
        assert refusal(client, **options)[:2] == (400, "context_length_exceeded")
    assert refusal(client, "test/tiny-vl", max_tokens=2**30)[:2] == (400, "context_length_exceeded")


def test_a_model_that_is_not_there_says_why(api, client, adapter):
    assert refusal(client, "test/absent")[:2] == refusal(client, "../..")[:2] == (404, "model_not_found")
    assert refusal(client, register(api, "early", adapter, status="created"))[:2] == (409, "model_not_ready")
    assert "did not complete" in refusal(client, register(api, "failed", adapter, status="upload_failed"))[2]
    assert "not a target" in refusal(client, register(api, "orphan", adapter, base="test/absent"))[2]
    assert "no place in its base" in refusal(client, register(api, "stray", adapter, base="test/tiny-vl"))[2]
    assert "`prompt`" in refusal(client, register(api, "prompted", adapter, prompt={"system_prompt": "x"}))[2]


class Trap:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_strangers_files_are_only_data(api, client, checkpoint, adapter, tmp_path):
    def upload(name, source, alter):
        alter(folder := shutil.copytree(source, tmp_path / name))
        status, code, message = refusal(client, register(api, name, folder))
        assert (status, code) == (400, "unusable_model") and str(api.services.settings.home) not in message
        return message

    def pickled(stem, new_name, folder):
        (folder / f"{stem}.safetensors").unlink()
        torch.save(Trap(tmp_path / "sprung"), folder / new_name)

    def coded(folder):
        (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'sprung')!r})")
        change(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})

    def spoiled(folder):
        file = folder / "adapter_model.safetensors"
        save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)

    base = checkpoint("llama")
    assert "never loaded" in upload("a", adapter, partial(pickled, "adapter_model", "adapter_model.bin"))
    assert "never loaded" in upload("b", base, partial(pickled, "model", "pytorch_model.bin"))
    assert "not a safetensors" in upload("c", base, partial(pickled, "model", "model.safetensors"))
    assert "cannot build" in upload("d", base, coded)
    assert "vocab in" in upload("e", base, lambda to: change(to / "tokenizer_config.json", vocab=str(base / "x.json")))
    assert "use_dora" in upload("f", adapter, lambda to: change(to / "adapter_config.json", use_dora=True))
    assert "not finite" in upload("g", adapter, spoiled)
    assert not (tmp_path / "sprung").exists()
    assert said(client, "test/tiny") == expected(stock_model(base), base)


def test_unused_files_are_cleared_and_fetched_again(api, client, adapter):
    answer, cache = said(client, name := register(api, "cleared", adapter)), api.services.settings.home / "inference"
    api.services.model_resolver.sweep()
    assert list(cache.iterdir())
    for folder in cache.iterdir():
        os.utime(folder, (time.time() - KEPT_SECONDS - 1,) * 2)
    api.services.model_resolver.sweep()
    assert not list(cache.iterdir())
    assert said(client, name) == answer


@pytest.fixture(scope="module")
def endless(api, checkpoint, tmp_path_factory):
    """A request that would take many minutes. Every token scores the same, so greed never ends the answer."""
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("endless") / "model")
    tensors = read_all(folder)
    tiny.write_shards(folder, tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]})
    return {"model": register(api, "endless", folder), "prompt": "net", "temperature": 0, "max_tokens": 100_000}


@contextmanager
def unread(api, body):
    """A request whose client only waits, and then hangs up."""
    content, head = json.dumps(body), "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    with socket.create_connection(("127.0.0.1", api.base_url.port)) as line:
        line.sendall(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        yield line


def test_few_wait_and_those_who_hang_up_are_not_answered(api, client, endless, monkeypatch):
    monkeypatch.setattr("tunewright.service.inference.MAX_REQUESTS", 6)
    with ExitStack() as stack:
        stack.enter_context(client.completions.create(**endless, stream=True))
        lines = [stack.enter_context(unread(api, endless)) for _ in range(6)]
        (refused,) = select.select(lines, [], [], 60)[0]
        assert b" 429 " in refused.recv(100) and api.get("/v1/health/ready").status_code == 200
    wait_for(lambda: api.post("/v1/completions", json=endless | {"max_tokens": 1}).status_code == 200, pause=0.05)


def test_hanging_up_stops_an_answer_that_is_not_streamed(api, client, endless):
    with pytest.raises(openai.APITimeoutError):
        client.completions.create(**endless, timeout=0.5)
    assert said(client, "test/tiny", timeout=60)[0]  # another model waits until that answer has ended


def test_a_request_joins_an_answer_that_is_under_way(client, endless):
    without_end = {key: endless[key] for key in ("model", "max_tokens")}
    with client.chat.completions.create(**GREEDY | without_end, stream=True) as stream:
        next(stream)
        with pytest.raises(openai.APITimeoutError):  # another model waits, but not once its client has hung up
            said(client, "test/tiny", timeout=0.5)
        assert client.completions.create(**endless | {"max_tokens": 2}, timeout=60).usage.completion_tokens == 2
        assert next(stream).choices[0].finish_reason is None


def test_adapters_come_and_go_while_their_base_answers(api, client, checkpoint, adapter, tmp_path):
    def scaled(name, factor):
        tensors = load_file(file := shutil.copytree(adapter, tmp_path / name) / "adapter_model.safetensors")
        save_file({key: factor * x if "lora_B" in key else x for key, x in tensors.items()}, file)
        return file.parent

    base, folders = checkpoint("llama"), {"first": adapter, "second": scaled("second", -1)}
    wanted = {
        register(api, name, folder): expected(PeftModel.from_pretrained(stock_model(base), folder), base)
        for name, folder in folders.items()
    }
    broken = register(api, "overflowing", scaled("overflowing", 1e38))
    asked = GREEDY | {"model": "test/tiny", "max_tokens": None, "logprobs": True}
    with client.chat.completions.create(**asked, stream=True) as stream:
        running = api.services.inference._open[-1]
        assert {name: said(client, name) for name in wanted} == wanted
        assert refusal(client, broken)[:2] == (400, "unusable_model")
        assert not running.ended
        found = [one.choices[0].logprobs.content[0].logprob for one in islice(stream, 1, 101)]
    alone = client.chat.completions.create(**asked | {"max_tokens": 100}).choices[0].logprobs.content
    assert found == pytest.approx([one.logprob for one in alone], abs=1e-4)


@pytest.mark.parametrize("model", ["test/tiny", "test/tiny-vl"])
def test_64_clients_get_their_own_answers_while_some_hang_up(api, client, model, record_property):
    def ask(number, hangs_up=False):
        asked = {"model": model, "prompt": "net cash " * (1 + number % 7), "seed": number, "max_tokens": 3 + number % 9}
        if not hangs_up:
            return client.completions.create(**asked).choices[0].text
        with client.completions.create(**asked | {"max_tokens": 200}, stream=True):
            return None

    alone, sizes = [None if number % 4 == 3 else ask(number) for number in range(64)], []
    assert len(set(alone)) > 40
    for _ in range(5):
        with ThreadPoolExecutor(64) as pool:
            assert list(pool.map(ask, range(64), (text is None for text in alone))) == alone
        wait_for(lambda: all(one.ended for one in api.services.inference._open), pause=0.01)
        sizes.append(models_process().memory_info().rss / 2**20)
    record_property("MiB", [round(size) for size in sizes])
    assert sizes[-1] < 1.1 * max(sizes[:2])


def test_n_answers_have_transformers_log_probabilities_whole_and_streamed(client, checkpoint):
    words, model = transformers.AutoTokenizer.from_pretrained(checkpoint("llama")), stock_model(checkpoint("llama"))
    asked = {"model": "test/tiny", "messages": QUESTION, "max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    asked |= {"seed": 1, "n": 4, "extra_body": {"top_k": 3}}
    whole = client.chat.completions.create(**asked)
    ids = words.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    values, tokens = model(ids).logits[0, -1].log_softmax(0).topk(3)
    assert len({choice.message.content for choice in whole.choices}) > 1
    assert whole.usage.completion_tokens == 24 and whole.usage.prompt_tokens == ids.shape[1]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    for index, choice in enumerate(whole.choices):
        first, own = choice.logprobs.content[0], [chunk for chunk in chunks if chunk.index == index]
        assert [one.token for one in first.top_logprobs] == [words.decode(token) for token in tokens]
        assert [one.logprob for one in first.top_logprobs] == pytest.approx(values.tolist(), abs=1e-4)
        assert all(one.logprob in [top.logprob for top in one.top_logprobs] for one in choice.logprobs.content)
        assert "".join(chunk.delta.content or "" for chunk in own) == choice.message.content
        assert [one for chunk in own if chunk.logprobs for one in chunk.logprobs.content] == choice.logprobs.content
        assert (choice.index, own[-1].finish_reason) == (index, choice.finish_reason)

    ids = words("revenue fell by", return_tensors="pt")["input_ids"]
    made = model.generate(ids, do_sample=False, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    asked = {"model": "test/tiny", "prompt": "revenue fell by", "temperature": 0, "max_tokens": 4, "logprobs": 2}
    found = client.completions.create(**asked).choices[0].logprobs
    assert found.token_logprobs == pytest.approx(torch.cat(made.logits).log_softmax(1).amax(1).tolist(), abs=1e-4)
    assert found.tokens == [words.decode(token) for token in made.sequences[0, -4:]]
    assert found.text_offset[:2] == [15, 15 + len(found.tokens[0])]
    assert [top[token] for top, token in zip(found.top_logprobs, found.tokens, strict=True)] == found.token_logprobs


def test_a_fault_after_a_request_is_accepted_ends_it(api, client, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    tensors = read_all(folder)
    tiny.write_shards(folder, tensors | {"lm_head.weight": math.nan * tensors["lm_head.weight"]})
    status, code, message = refusal(client, register(api, "diverged", folder), timeout=60)
    assert (status, code) == (400, "unusable_model") and "not finite" in message


def test_the_openapi_document_lists_the_routes_under_inference(api):
    assert api.get("/openapi.json").json()["paths"]["/v1/chat/completions"]["post"]["tags"] == ["Inference"]


def models_process(server=None):
    found = []
    for child in psutil.Process(server).children():
        with suppress(psutil.Error):
            found += [child] if "tunewright.inference.chat_worker" in child.cmdline() else []
    return found[0] if found else None


def with_vocabulary(source, folder, size):
    """Copy a Llama, with a vocabulary of this size. Its weights are zeros in a sparse file, which takes no disk."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    change(folder / "config.json", vocab_size=size)
    header, end = {}, 0
    for name, tensor in read_all(source).items():
        shape = [size, tensor.shape[1]] if "embed_tokens" in name or "lm_head" in name else list(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


def test_it_gives_way_to_training(api, client, checkpoint, endless, tmp_path, monkeypatch):
    database, devices, inference = api.services.database, api.services.devices, api.services.inference
    answer, without_end = said(client, "test/tiny"), {key: endless[key] for key in ("model", "max_tokens")}

    def claim(job):
        with database.write() as connection:
            return devices.claim(connection, job, 1)

    def interrupted(act):
        """The device of the process that a request starts, and the error once `act` has been done to that."""
        with ThreadPoolExecutor() as pool:
            refused = pool.submit(refusal, client)
            wait_for(models_process, pause=0.01)
            device = models_process().environ()["CUDA_VISIBLE_DEVICES"]
            act(models_process())
            return device, *refused.result()

    with client.chat.completions.create(**GREEDY | without_end, stream=True) as stream:
        assert (process := models_process()).environ()["CUDA_VISIBLE_DEVICES"] == "GPU-c"
        inference.release_devices(claim("first"))
        assert process.is_running()
        with database.write() as connection:
            taken = devices.claim(connection, "wide", 2)
            inference.release_devices(taken)
            assert not process.is_running()
            connection.execute(claims.delete().where(claims.c.device == "GPU-b"))
        with pytest.raises(openai.APIError, match="A training job has taken"):
            list(stream)

    device, status, _, message = interrupted(psutil.Process.kill)
    assert (device, status) == ("GPU-b", 503) and "killed by signal 9" in message
    device, status, _, message = interrupted(lambda _: claim("another server's"))
    assert (device, status) == ("GPU-b", 503) and "A training job has taken" in message

    assert said(client, "test/tiny") == answer
    assert models_process().environ()["CUDA_VISIBLE_DEVICES"] == ""
    large = with_vocabulary(
        checkpoint("llama"), tmp_path / "large", psutil.virtual_memory().total // (2 * 4 * tiny.LLAMA["hidden_size"])
    )
    status, code, message = refusal(client, register(api, "large", large))
    assert (status, code) == (503, "no_room") and "Training holds every device" in message

    monkeypatch.setattr("tunewright.service.inference.IDLE_SECONDS", 0)
    wait_for(lambda: not models_process(), pause=0.05)
    with database.write() as connection:
        connection.execute(claims.delete())


def test_the_models_process_dies_with_the_server(tmp_path, tiny_models):
    with served(tmp_path / "home", "--models", tiny_models) as api:
        assert api.get("/v1/health/ready").status_code == 200
        with unread(api, {"model": "test/tiny", "prompt": "net"}):
            wait_for(lambda: models_process(api.process.pid), pause=0.01)
            process = models_process(api.process.pid)
            api.process.kill()
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE, pause=0.05)
