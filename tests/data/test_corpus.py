"""Data that streams: what is read, in which order, and from where a run goes on."""

import gzip
import json
import random
import shutil
import tarfile
from collections import Counter
from dataclasses import replace
from datetime import date
from itertools import chain, islice, pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
import webdataset
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tunewright
from tunewright.cookbook.rows import write_rows
from tunewright.data import blocks, loader
from tunewright.data import corpus as corpora
from tunewright.data.blocks import permuted
from tunewright.data.corpus import Blend, CorpusOpener, MegatronCorpus, MockCorpus
from tunewright.data.encoder import Example
from tunewright.data.images import open_image
from tunewright.data.rows import RowCounts, split_into_windows
from tunewright.distributed.runner import ModelRunner
from tunewright.errors import CheckError, DataError, RunError, SpecError
from tunewright.training import checks

from support import hub_server, megatron_files, ranks, tiny

MEGATRON = megatron_files.FOLDER
PRETRAIN = "objective=pretrain"
REVISION = "060fca96cf723b2ebab3181e9e59fafd273df3cb"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300)
    monkeypatch.setattr(blocks, "_CHUNK", 5)


@pytest.fixture(scope="module")
def base_model(checkpoint, tmp_path_factory):
    """With an end-of-text token, and no chat template."""
    folder = shutil.copytree(checkpoint("llama"), tmp_path_factory.mktemp("base") / "model")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_end|>").save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    return folder


def prose(seed, most=30):
    rng = random.Random(seed)
    return f"{seed} é€ " + " ".join(rng.choices(tiny.WORDS, k=rng.randint(1, most)))


def ids_of(samples):
    return [[row.ids.tolist() for row in sample] for sample in samples]


def corpus_of(model, path, *settings, share=0):
    opener = CorpusOpener(tiny.spec_for(model, path, *settings), model, date.today())
    return opener.open(str(path), RowCounts(), share=share), opener.encoder


def read(model, path, *settings):
    spec = loader.pin_data(tiny.spec_for(model, path, "train.max_steps=3", *settings))
    return spec, loader.read_data(spec, model, date.today())[0]


def write_texts(file, seeds):
    return write_rows(file, [{"text": prose(seed)} for seed in seeds])


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (40 + seed, 70, 3), np.uint8))


def write_shards(folder, samples, stem="shard", **meta):
    """With WebDataset's own writer."""
    (folder / ".nv-meta" if meta else folder).mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(f"{folder}/{stem}-%03d.tar", maxcount=3, verbose=0) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"part.a/{number:04d}"} | sample)
    for name, content in meta.items():
        (folder / ".nv-meta" / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return folder


def captions(count):
    return [{"png": picture(n), "txt": prose(n, 6), "json": {"url": "-", "width": 70}} for n in range(count)]


def learned(encoder, row):
    return encoder.decode(row.ids[row.loss_mask].tolist())


@given(st.integers(1, 150), st.integers(0, 2**40))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(permuted(index, size, seed) for index in range(size)) == list(range(size))


@given(
    st.lists(st.integers(2, 40), max_size=60),
    st.integers(2, 16),
    st.sampled_from(["one_per_sample", "pack_whole", "concatenate_and_split"]),
)
def test_joining_keeps_each_target_once_and_goes_on_from_any_place(lengths, limit, name):
    ids = np.split(np.arange(sum(lengths), dtype=np.int32), np.cumsum(lengths))[:-1]
    rows = [Example(part, np.arange(len(part)) > 0) for part in ids]
    documents = [corpora.Document((0, n), row, split_into_windows(row, limit)) for n, row in enumerate(rows)]
    join = getattr(corpora, name)
    made = list(join(iter(documents), limit, 0))
    pieces, sizes = [row for sample, _ in made for row in sample], [sum(map(len, sample)) for sample, _ in made]
    assert sorted(pair for row in pieces for pair in pairwise(row.ids)) == [p for part in ids for p in pairwise(part)]
    assert all(row.loss_mask.tolist() == [False] + [True] * (len(row) - 1) for row in pieces)
    assert all(0 < size <= limit for size in sizes)
    assert name != "concatenate_and_split" or all(size >= limit - 1 for size in sizes[:-1])
    for number, (_, (_, mark, done)) in list(enumerate(made, 1))[:: len(made) // 4 + 1]:
        rest = join(iter(documents[mark:]), limit, done)
        assert ids_of(sample for sample, _ in rest) == ids_of(sample for sample, _ in made[number:])


def test_rows_of_coderforges_lengths_fill_their_samples():
    lengths = np.random.default_rng(0).lognormal(np.log(43_500), 0.37, 1000).clip(2, 2**17).astype(int)
    rows = [Example(np.broadcast_to(np.int32(0), length), np.broadcast_to(True, length)) for length in lengths]
    samples = list(corpora.pack_whole((corpora.Document((0, n), row, [row]) for n, row in enumerate(rows)), 2**17, 0))
    assert sum(lengths) / len(samples) / 2**17 > 0.92


@given(st.text("ab \né€😀", min_size=1, max_size=400), st.integers(5, 60), st.integers(1, 30), st.integers(5, 20))
def test_passages_are_the_whole_text(tmp_path_factory, text, block, size, reach):
    (file := tmp_path_factory.getbasetemp() / "passages.txt").write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", block)
        patch.setattr(blocks, "_LONGEST_LINE", reach)
        parts = blocks.text_blocks(file, size)
        found = "".join(record.row()["text"] for number in range(parts.count) for record in parts.read(number))
    assert "".join(found.split()) == "".join(text.split())  # a passage of spaces alone is left out


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_a_blend_keeps_its_weights_from_the_start(weights):
    blend, counts = Blend([MockCorpus(9, 2 + n, 0) for n in range(len(weights))], weights), np.zeros(len(weights))
    for (row,), _ in islice(blend.samples(), 60):
        counts[len(row) - 2] += 1
        assert np.abs(counts - counts.sum() * np.array(weights) / sum(weights)).max() < 2


@pytest.mark.parametrize("length", [2, 7, 16, 500])
def test_megatron_cores_own_files_give_each_target_once_an_epoch(length):
    corpus = MegatronCorpus([MEGATRON / "narrow.idx", MEGATRON / "wide.idx"], 331, length, seed=1, share=0.2)
    written = [*megatron_files.documents("narrow"), *megatron_files.documents("wide")]
    training, held_out = list(corpus.one_epoch()), list(corpus.one_epoch(held_out=True))
    pairs = [pair for sample in training + held_out for row in sample for pair in pairwise(row.ids.tolist())]
    assert sorted(pairs) == [pair for document in written for pair in pairwise(document)]
    assert held_out and f"{sum(map(len, written))} tokens in {len(written)} documents" in corpus.summary
    twice = ids_of(sample for sample, _ in islice(corpus.samples(), 2 * len(training)))
    first, second = twice[: len(training)], twice[len(training) :]
    assert first == ids_of(training) and sorted(first) == sorted(second) and (first != second or length == 500)


def test_megatron_files_that_do_not_suit_are_refused(checkpoint, tmp_path):
    assert ids_of(MegatronCorpus([MEGATRON / "large.idx"], 2**17, 9, 0).one_epoch()) == [
        megatron_files.documents("large")
    ]
    for name, suffix, keep in (("cut", ".bin", -2), ("short", ".idx", -8), ("other", ".idx", 5)):
        for kind in (".bin", ".idx"):
            content = (MEGATRON / f"narrow{kind}").read_bytes()
            (tmp_path / f"{name}{kind}").write_bytes(content[:keep] if kind == suffix else content)
    for path, message in (
        (MEGATRON / "large", "id 70000 is not among the model's 331"),
        (MEGATRON / "modal.bin", "several modalities"),
        (tmp_path / "cut", "its index gives"),
        (tmp_path / "short.idx", "size that its header gives"),
        (tmp_path / "other", "not an index"),
    ):
        with pytest.raises(DataError, match=message):
            read(checkpoint("dense"), path)


def test_a_trillion_tokens_open_at_once(tmp_path):
    """The tokens are one hole in the file system, which takes no room."""
    count, size = 2**10, 2**30
    header = b"MMIDIDX\0\0" + np.array([1], "<u8").tobytes() + b"\x01" + np.array([count, count + 1], "<u8").tobytes()
    tables = np.full(count, size, "<i4"), np.arange(count, dtype="<i8") * size, np.arange(count + 1, dtype="<i8")
    (tmp_path / "vast.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    with (tmp_path / "vast.bin").open("wb") as stream:
        stream.truncate(count * size)
    sample, place = next(MegatronCorpus([tmp_path / "vast.idx"], 9, 8192, 0).samples([10**8]))
    (tmp_path / "vast.bin").unlink()
    assert sum(map(len, sample)) == 8192 and place == [10**8 + 1]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "tar"])
def test_each_epoch_has_every_document_but_those_held_out(base_model, small_blocks, tmp_path, kind):
    texts, path = [prose(seed) for seed in range(40)], tmp_path / f"rows.{kind}"
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\r\n" for text in texts).encode()
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=3)
    elif kind == "tar":
        path = write_shards(tmp_path / "shards", [{"txt": text} for text in texts])
    else:
        path.write_bytes(gzip.compress(lines) if kind.endswith("gz") else lines)
    corpus, encoder = corpus_of(base_model, path, share=0.25)
    held_out = [encoder.decode(row.ids[:-1].tolist()) for (row,) in corpus.one_epoch(held_out=True)]
    size = len(texts) - len(held_out)
    seen = [encoder.decode(row.ids[:-1].tolist()) for (row,), _ in islice(corpus.samples(), 2 * size)]
    assert 4 <= len(held_out) <= 16 and seen[:size] != seen[size:]
    assert sorted(seen[:size] + held_out) == sorted(seen[size:] + held_out) == sorted(texts)


def test_running_text_has_its_line_breaks_and_one_end(base_model, small_blocks, tmp_path):
    (file := tmp_path / "book.txt").write_text(text := "".join(f"{prose(seed, 9)}\n" for seed in range(40)), "utf-8")
    corpus, encoder = corpus_of(base_model, file, PRETRAIN)
    *passages, last = sorted(
        chain(*corpus.one_epoch()), key=lambda row: text.index(encoder.decode(row.ids[:-1].tolist()))
    )
    assert len(passages) > 3 and last.ids[-1] == encoder.tokenizer.eos_token_id
    assert "".join(encoder.decode(ids.tolist()) for ids in [*(row.ids for row in passages), last.ids[:-1]]) == text


def test_few_blocks_are_read_before_a_step_or_on_resuming(checkpoint, small_blocks, tmp_path, monkeypatch):
    opened, read_range = [], blocks._read_block
    monkeypatch.setattr(blocks, "_read_block", lambda *given: opened.append(given[1]) or read_range(*given))
    file = write_texts(tmp_path / "rows.jsonl", range(5000))
    spec, data = read(checkpoint("dense"), file, PRETRAIN, "data.max_length=32", "train.max_steps=1000001")
    assert next(data.loader.batches(spec.train, 10**6, [{"step": 10**6, "place": [70_000, 3, 0]}])).rows
    assert len(opened) < 100 < file.stat().st_size / blocks.BLOCK_BYTES / 10


@pytest.fixture(scope="module")
def blend(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("blend")
    texts, shards = write_texts(folder / "texts.jsonl", range(9)), write_shards(folder / "shards", captions(7))
    return {str(MEGATRON / "narrow"): 1, str(texts): 2, str(shards): 1.5, str(text_file): 1}


@pytest.mark.parametrize("settings", [(), (PRETRAIN,), ("data.fill=true",)])
def test_any_step_is_found_again_with_or_without_the_events(checkpoint, small_blocks, blend, settings):
    common = {"data.blend": blend, "data.max_length": 110, "data.image_tokens": 12, "train.max_steps": 7}
    spec, data = read(checkpoint("vision"), "", common, "train.batch_size=7", *settings)
    whole = list(data.loader.batches(spec.train, 0))
    events = json.loads(json.dumps([{"step": step, **batch.fields} for step, batch in enumerate(whole, 1)]))
    for done, known in ((1, events), (4, events), (6, events), (5, events[:2]), (3, [])):
        rest = list(data.loader.batches(spec.train, done, known))
        assert ids_of(batch.rows for batch in rest) == ids_of(batch.rows for batch in whole[done:])
        assert [batch.fields for batch in rest] == [batch.fields for batch in whole[done:]]
    wider = data.loader.batches(spec.updated("train.batch_size=49", "train.max_steps=1").train, 0)
    assert ids_of([next(wider).rows]) == ids_of([chain(*(batch.rows for batch in whole))])


def test_captions_are_read_as_webdatasets_own_reader_reads_them(checkpoint, tmp_path):
    folder, model = write_shards(tmp_path / "shards", captions(7)), checkpoint("vision")
    theirs = webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=False).decode("pil")
    pixels = {sample["txt"]: sample["png"].tobytes() for sample in theirs}
    corpus, encoder = corpus_of(model, folder)
    ours = {next(t for t in pixels if learned(encoder, row).startswith(t)): row for (row,) in corpus.one_epoch()}
    assert {text: open_image(*row.images).tobytes() for text, row in ours.items()} == pixels
    pictorial = encoder.tokenizer.convert_tokens_to_ids(["<img>", "<image>", "</img>"])
    for (row,) in corpus_of(model, folder, PRETRAIN)[0].one_epoch():
        assert row.loss_mask.tolist() == [False, *~np.isin(row.ids[1:], pictorial)]


def test_energons_splits_fields_and_exclusions(checkpoint, tmp_path):
    """As NVIDIA's DataComp tutorial lays them out."""

    def chat(number):
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "the cost"}]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": f"rose {number}"}]}
        return {"image.jpg": picture(number), "conversation.json": {"conversation": [question, answer], "source": {}}}

    parts = {"train": ["a-{000..002}.tar"], "val": ["a-003.tar"], "test": []}
    split = {"split_parts": parts, "exclude": ["a-001.tar", "a-000.tar/part.a/0001"]}
    dataset = {"field_map": {"imgs": "image.png,image.jpg", "conversation": "conversation.json"}}
    for name, meta in (("mapped", {"dataset": dataset}), ("guessed", {})):
        folder = write_shards(tmp_path / name, map(chat, range(11)), "a", split=split, **meta)
        _, data = read(checkpoint("vision"), folder, {"data.validation": folder})
        for rows, numbers in ((data.training, [0, 2, 6, 7, 8]), (data.validation, [9, 10])):
            answers = [learned(data.encoder, row).partition("<|im_end|>")[0] for row in rows]
            assert Counter(answers) == Counter(f"rose {n}" for n in numbers) and all(row.images for row in rows)
    with pytest.raises(DataError, match=r"no test split.*It has train, val"):
        read(checkpoint("vision"), f"{folder}:test")

    fields = {"image": "png", "context": "json[asked][0]", "answers": "json[said]"}
    sample = {"png": picture(0), "json": {"asked": ["the cash"], "said": ["fell", "rose"]}}
    _, data = read(checkpoint("vision"), write_shards(tmp_path / "vqa", [sample], dataset={"field_map": fields}))
    assert "the cash" in data.training[0].text and learned(data.encoder, data.training[0]).startswith("fell<")


def test_shards_that_cannot_be_trained_on_are_named(checkpoint, tmp_path):
    model, (sample,) = checkpoint("vision"), captions(1)
    for member, message in (("mp4s", r"pickled frames \(part.a/0001.mp4s\)"), ("jpgs", "pickled"), ("flac", "audio")):
        with pytest.raises(DataError, match=message):
            read(model, write_shards(tmp_path / member, [sample, {member: b"0", "txt": "a"}]))
    shard = write_shards(tmp_path / "bad", [sample, {"png": b"no", "txt": "a"}, {"json": b"{"}]) / "shard-000.tar"
    report = tunewright.check_data(tiny.spec_for(model, shard))
    reasons = [row.reason for row in sorted(report.skipped, key=lambda row: row.line)]
    assert (report.rows, report.images) == (1, 1) and "0001: an inline image" in reasons[0] and "json" in reasons[1]
    with tarfile.open(shard) as archive:
        last = archive.getmembers()[-1]
    for size in (last.offset, last.offset_data, 0):
        shard.write_bytes(shard.read_bytes()[:size])
        with pytest.raises(DataError, match="cannot be read as an uncompressed tar"):
            read(model, shard)


def test_a_caption_is_never_trained_on_without_its_image(checkpoint, tmp_path):
    model, fields = checkpoint("vision"), {"field_map": {"image": "jpg", "caption": "txt"}}
    unknown = write_shards(tmp_path / "unknown", [{"heic": b"0", "txt": "a"}, {"cls": 3, "txt": "a b"}])
    unmapped = write_shards(tmp_path / "unmapped", [*captions(1), {"jpg": picture(1), "txt": "a"}], dataset=fields)
    for folder, cause in ((unknown, "heic, since that is no known"), (unmapped, "png, since the field_map")):
        report = tunewright.check_data(tiny.spec_for(model, folder))
        assert report.rows == len(report.skipped) == 1 and cause in report.skipped[0].reason
    with tarfile.open(tmp_path / "apart.tar", "w") as archive:
        for name in ("0.txt", "1.txt", "0.png", "1.png"):
            archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(DataError, match="sample 0 lie apart"):
        read(model, tmp_path / "apart.tar")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_caption_saved_on_windows_is_the_same_caption(checkpoint, tmp_path, encoding):
    texts = {"clean": "A café.\nTwo.".encode(), "saved": "A café.\r\nTwo.".encode(encoding)}
    folders = [write_shards(tmp_path / name, [{"png": picture(0), "txt": text}]) for name, text in texts.items()]
    clean, saved = (
        [row.input_ids for row in tunewright.show_data(tiny.spec_for(checkpoint("vision"), folder))]
        for folder in folders
    )
    assert clean == saved != []


def test_validation_data_keeps_its_own_format(checkpoint, text_file, tmp_path):
    (prose_file := tmp_path / "prose.raw").write_text(prose(0, 400))
    spec = tiny.spec_for(checkpoint("dense"), prose_file, "data.format=text", f"data.validation={text_file}")
    got, want = (
        tunewright.check_data(spec).validation,
        tunewright.check_data(tiny.spec_for(checkpoint("dense"), text_file)),
    )
    assert (got.rows, got.supervised_tokens) == (want.rows, want.supervised_tokens)


def trajectory(number):
    """CoderForge's columns. `image` names a container, and the messages and tools are JSON text."""
    function = {"name": "execute_bash", "arguments": json.dumps({"command": f"ls {number}"})}
    call = {"id": "call_1", "type": "function", "function": function}
    blank = {"content": None, "tool_calls": None, "tool_call_id": None, "name": None}
    messages = [
        {"role": "system", "content": "You are OpenHands agent."},
        {"role": "user", "content": prose(number, 200)},
        {"role": "assistant", "content": "Let me look.", "tool_calls": [call]},
        {"role": "tool", "content": "setup.py", "tool_call_id": "call_1", "name": "execute_bash"},
        {"role": "assistant", "tool_calls": [call | {"function": {"name": "finish", "arguments": "{}"}}]},
    ]
    tool = {"name": "execute_bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}
    return {
        "trajectory_id": f"owner__repo-{number}_run1",
        "finish_reason": "tool_calls",
        "image": f"swerebench/sweb.eval.x86_64.owner_1776_repo-{number}",
        "messages": json.dumps([blank | message for message in messages]),
        "reward": 1.0,
        "tools": json.dumps([{"type": "function", "function": tool}]),
        "license": "MIT",
    }


def test_coderforge_from_the_hub_in_filled_samples(checkpoint, tmp_path, monkeypatch):
    repository, model, configs = tmp_path / "repository", checkpoint("vision"), []
    for subset in ("trajectories", "trajectories-tokenized_qwencoder"):
        (repository / subset).mkdir(parents=True)
        splits = [{"split": name, "path": f"{subset}/{name}-*"} for name in ("SWE_Rebench", "filtered_reward1")]
        configs.append({"config_name": subset, "data_files": splits})
        for n, name in enumerate(("SWE_Rebench-00000-of-00002", "SWE_Rebench-00001-of-00002", "filtered_reward1-0")):
            table = pyarrow.Table.from_pylist([trajectory(8 * n + row) for row in range(8)])
            pyarrow.parquet.write_table(table, repository / subset / f"{name}.parquet", row_group_size=3)
    (repository / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    name = "togethercomputer/CoderForge-Preview"
    path, settings = f"{name}@{REVISION}:trajectories/SWE_Rebench", ("data.fill=true", "data.max_length=4000")
    with hub_server.serving(monkeypatch, tmp_path / "cache", {name: repository}) as hub:
        with pytest.raises(DataError, match=r"no row to learn from(?s:.*)image"):
            read(model, path, *settings)
        spec, data = read(model, path, *settings, "data.columns.images=", "train.batch_size=1")
    assert spec.data.path == f"hf://datasets/{path}"
    assert not any("tokenized" in asked or "filtered" in asked for _, asked in hub.requests)

    def by_transformers(row):
        messages = [{k: v for k, v in m.items() if v is not None} for m in json.loads(row["messages"])]
        for call in chain(*(message.get("tool_calls", []) for message in messages)):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        messages = [{"content": ""} | message for message in messages]
        return data.encoder.tokenizer.apply_chat_template(messages, json.loads(row["tools"]))["input_ids"]

    assert sorted(ids_of([data.training])[0]) == sorted(by_transformers(trajectory(number)) for number in range(16))
    answers = learned(data.encoder, data.training[0])
    assert "execute_bash" in answers and "finish" in answers and "setup.py" not in answers
    batch = max(data.loader.batches(spec.train, 0), key=lambda batch: len(batch.rows))
    (pack,) = ModelRunner(None).pack(batch.rows, 4000, data.media)
    assert pack.lengths == tuple(map(len, batch.rows)) and len(pack.lengths) > 1 and batch.fields["samples"] == 1


def test_pretraining_has_transformers_loss_and_needs_no_template(base_model, tmp_path):
    spec, data = read(base_model, write_texts(tmp_path / "rows.jsonl", range(20)), PRETRAIN, "data.max_length=24")
    run = tunewright.train(spec, tmp_path / "run")
    reference = transformers.AutoModelForCausalLM.from_pretrained(base_model)
    rows = [torch.tensor(row.ids)[None].long() for row in next(data.loader.batches(spec.train, 0)).rows]
    total = sum(reference(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    step = run.events("step")[0]
    assert step["supervised_tokens"] == step["tokens"] - len(rows) and 92 <= step["tokens"] <= 96
    assert step["loss"] == pytest.approx(total / step["supervised_tokens"], rel=1e-5)
    assert not any("template" in note for note in run.events("start")[0]["notes"])
    assert next(tunewright.show_data(spec)).input_ids == rows[0][0].tolist()


@pytest.mark.parametrize(("name", "data"), [("vision", "data.format=mock"), ("llama", f"data.path={MEGATRON}/wide")])
def test_tokens_need_only_the_config(tmp_path, name, data):
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIGS[name]))
    spec = tiny.spec_for(tmp_path, "", data, PRETRAIN, "model.init=random", "data.max_length=19", "train.max_steps=2")
    steps, report = tunewright.train(spec, tmp_path / "run").events("step"), tunewright.check_data(spec)
    assert [step["samples"] for step in steps] == [4, 4] and report.longest == 19
    assert name == "llama" or ([step["tokens"] for step in steps], report.duplicates) == ([76, 76], 0)
    assert "has no tokenizer" in " ".join(tunewright.export(tmp_path / "run", tmp_path / "peft", to="peft").notes)
    assert name != "llama" or "110 tokens in 6 documents, or 7 samples" in report.notes[0]


def test_a_blend_resumes_under_another_layout(checkpoint, blend, tmp_path):
    settings = {"data.blend": blend, "data.max_length": 110, "data.image_tokens": 12, "data.validation": 0.2}
    spec = tiny.spec_for(checkpoint("vision"), "", PRETRAIN, settings, "train.max_steps=4", "train.lr=1e-3")
    whole, out = tunewright.train(spec, tmp_path / "whole"), tmp_path / "parts"
    stopped = ranks.train(spec.updated("parallel.processes=2"), out, before=ranks.stopping_at(2))
    assert stopped.last_step == 2 and len(whole.events("validation")) == 2
    with pytest.raises(RunError, match="training data"):
        tunewright.train(spec.updated({"data.blend": dict.fromkeys(blend, 1)}), out, resume=True)
    ranks.assert_same(tunewright.train(spec, out, resume=True), whole)


def test_processes_that_read_different_rows_stop():
    rows = [Example(np.arange(3, dtype=np.int32), np.ones(3, bool))]
    checks.check_same_rows(ModelRunner(None), 1, rows)
    with pytest.raises(CheckError, match="different rows"):
        checks.check_same_rows(SimpleNamespace(all_reduce_max=lambda own: max(own, 0)), 1, rows)


@pytest.mark.parametrize(
    "setting", ["data.fill=true", PRETRAIN, "data.format=webdataset", "data.format=megatron", "data.blend={a.bin: 1}"]
)
def test_a_plan_needs_no_corpus(checkpoint, setting):
    plain = tiny.spec_for(checkpoint("moe"), "", "train.max_steps=50")
    absent = plain.updated(setting, {} if "blend" in setting else {"data.path": "/no/such/corpus"})
    assert replace(tunewright.plan_training(absent, "H100"), notes=()) == replace(
        tunewright.plan_training(plain, "H100"), notes=()
    )


def test_mistakes_in_the_settings_are_named(checkpoint, text_file):
    for settings, message in (
        (("data.fill=true", "train.max_steps=null"), "set train.max_steps"),
        ((PRETRAIN, "train.epochs=2"), "not train.epochs"),
        (("data.format=mock",), "takes no data.path"),
        (({"data.blend": {str(text_file): 1}},), "both name"),
        (("data.blend={a: 0}",), "greater than 0"),
        ((PRETRAIN, "data.split_by=id"), "split_by"),
        (("data.format=megatron",), "no Megatron .idx"),
        (("data.format=webdataset",), "tar file"),
        ((PRETRAIN, "data.validation=0.9999"), "leaves nothing"),
        ((PRETRAIN, "data.validation=0.0001"), "holds out nothing"),
        (("data.fill=true", "data.max_length=5"), "over the limit of 5"),
    ):
        with pytest.raises((SpecError, DataError), match=message):
            read(checkpoint("dense"), text_file, *settings)


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("notes.md", "# Costs\n\nThe cost of 7 is\n\n49\n", "data.format=text"),
        ("notes.md", "[![Build](badge.svg)](builds)\n\nThe cost of 7 is 49.\n", "data.format=text"),
        ("code.jsonl", '{"content": "The cost of 7 is 49.", "id": 1}\n', "data.columns.text=content"),
    ],
)
def test_text_that_is_not_found_names_the_setting_that_finds_it(base_model, tmp_path, name, content, remedy):
    (file := tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=remedy.removesuffix("content")):
        read(base_model, file, PRETRAIN)
    _, data = read(base_model, file, PRETRAIN, remedy)
    assert "cost of 7 is" in data.encoder.tokenizer.decode(data.training[0].ids)


def test_a_blend_is_pinned_for_another_directory(checkpoint, monkeypatch):
    monkeypatch.chdir(MEGATRON)
    spec = tiny.spec_for(checkpoint("dense"), "", "data.blend={narrow: 3, wide.bin: 1}", "data.validation=wide")
    pinned = loader.pin_data(spec)
    assert pinned.data.blend == {f"{MEGATRON}/narrow": 3, f"{MEGATRON}/wide.bin": 1}
    assert pinned.data.validation == f"{MEGATRON}/wide" and loader.pin_data(pinned) == pinned
