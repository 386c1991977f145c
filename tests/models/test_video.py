"""Videos through the model, judged by transformers' processor and model, and on to a trained run's answers."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
import transformers
from typer.testing import CliRunner

import tunewright
from tunewright.cli import app
from tunewright.cookbook.rows import write_rows
from tunewright.data.conversation import images_in
from tunewright.data.dataset import read_examples
from tunewright.data.encoder import Encoder
from tunewright.data.loader import read_data
from tunewright.data.packing import make_micro_batch
from tunewright.data.prefixes import find_prefixes
from tunewright.errors import Conflict, ModelError
from tunewright.training.planning import describe_batches

from support import ranks, served, tiny, videos
from support.cards import flags, run_card
from support.oracle import add_to_weights, assert_near, read_all, stock_model
from support.videos import stock_inputs, video_row, write_video
from support.workspace import configure, read_rows

SMALL = "data.image_tokens=16"
EMBEDDERS = [f"vision_model.radio_model.model.patch_generator.{kind}embedder.weight" for kind in ("", "video_")]


@pytest.fixture(scope="module")
def video_file(tmp_path_factory):
    return videos.write_data(tmp_path_factory.mktemp("videos"))


def encoded(model, file, *settings):
    encoder = Encoder(model, tiny.spec_for(model, file, *settings).data)
    return read_examples(str(file), encoder)[0], encoder


@pytest.mark.parametrize(
    ("count", "frames", "size", "settings"),
    [
        (1, 8, (80, 48), ()),  # the defaults, which give 1,024 patches
        (1, 5, (48, 112), (SMALL, "data.video_frames=5")),
        (2, 1, (64, 64), (SMALL, "data.video_frames=1")),
    ],
)
def test_tokens_loss_and_gradients_are_transformers(checkpoint, tmp_path, count, frames, size, settings):
    folder, files = checkpoint("vision"), [write_video(tmp_path / f"{n}.mp4", 43 + n, size, g=9) for n in range(count)]
    row = video_row("what rose", "net cash", *files)
    row["messages"][0]["content"].insert(0, {"type": "text", "text": "the cost "})
    (example,), encoder = encoded(folder, write_rows(tmp_path / "rows.jsonl", [row]), *settings)
    text = encoder.tokenizer.apply_chat_template(row["messages"], tokenize=False)
    inputs = stock_inputs(folder, text, files, frames, 64 if settings else 1024)
    assert example.ids.tolist() == inputs["input_ids"][0].tolist()

    ours, stock, batch = tiny.load(folder), stock_model(folder), make_micro_batch([example], encoder.media)
    adapters = tiny.adapt(ours, "lora.tower=true", "lora.projector=true")
    adapters = {site: adapter for site, adapter in adapters.items() if site.part != "mtp"}
    add_to_weights(stock, adapters)
    seen = []
    ours.projector.register_forward_hook(lambda _, __, features: seen.append(features))
    loss, gradients = tiny.run_batch(ours, [batch]).loss, tiny.gradients(adapters)
    assert_near(seen[0], torch.cat(stock.get_video_features(inputs["pixel_values_videos"]).pooler_output))
    want = stock(**inputs, labels=torch.where(batch.loss_mask, batch.ids, -100)[None], use_cache=False).loss
    want.backward()
    assert loss == pytest.approx(want.item(), rel=1e-5)
    assert_near(gradients, tiny.gradients(adapters), 1e-3)


@torch.no_grad()
def test_a_pack_of_text_images_and_videos_gives_each_row_transformers_logits(checkpoint, video_file):
    """transformers cannot take both kinds in a prompt, so its features for each are put in place here."""
    folder = checkpoint("vision")
    (examples, encoder), ours, stock = encoded(folder, video_file, SMALL), tiny.load(folder), stock_model(folder)
    batch, want = make_micro_batch(examples, encoder.media), []
    for ids, media, example in zip(batch.ids.split(list(batch.lengths)), batch.media, examples, strict=True):
        embedded, features = stock.get_input_embeddings()(ids), []
        for place in example.images:
            if place.endswith(".png"):
                features += stock.get_image_features(media["pixel_values"], media["image_grid_hw"]).pooler_output
            else:
                inputs = stock_inputs(folder, "<video>", [place.removeprefix("video:")], 3 if "wide" in place else 8)
                features += stock.get_video_features(inputs["pixel_values_videos"]).pooler_output
        embedded[ids == encoder.vision.token_id] = torch.cat([embedded[:0], *features])
        want.append(stock(inputs_embeds=embedded[None], use_cache=False).logits[0])
    assert_near(ours.logits(ours(batch).hidden), torch.cat(want))

    spec = tiny.spec_for(folder, video_file, SMALL)
    patches = sum(len(media.get(name, ())) for media in batch.media for name in ("pixel_values", "video_patches"))
    assert describe_batches(spec, read_data(spec, folder, None)[0]).image_share == patches / 4 / batch.tokens


@torch.no_grad()
def test_questions_about_one_video_share_it_and_those_about_another_do_not(checkpoint, tmp_path):
    folder, files = checkpoint("vision"), [write_video(tmp_path / f"{one}.mp4", colour=one) for one in videos.COLOURS]
    rows = [video_row(question, "rose", file) for file in files for question in ("net cash", "the cost fell")]
    examples, encoder = encoded(folder, write_rows(tmp_path / "rows.jsonl", rows), SMALL)
    model, alone = tiny.load(folder), make_micro_batch(examples, encoder.media)
    shared = make_micro_batch(examples, encoder.media, prefixes=find_prefixes(examples, encoder.vision.token_id, 0))
    assert shared.media[0] is shared.media[1] is not shared.media[2] and shared.computed_tokens < 0.6 * alone.tokens
    assert_near(model(shared).hidden[shared.tree.places], model(alone).hidden)


def test_a_checkpoint_without_the_video_embedder_takes_only_images(checkpoint, video_file, tmp_path):
    folder = shutil.copytree(checkpoint("vision"), tmp_path / "model")
    tiny.write_shards(folder, {name: x for name, x in read_all(folder).items() if name != EMBEDDERS[1]})
    assert tunewright.ask(folder, "net", images=[video_file.with_name("page.png")], max_new_tokens=1)
    with pytest.raises(ModelError, match="takes no video"):
        tunewright.train(tiny.spec_for(folder, video_file, SMALL), tmp_path / "run")
    assert not tunewright.Run(tmp_path / "run").exists()  # it was refused before any step


@pytest.mark.parametrize(("files", "trained"), [(["page.png"], [True, False]), (["wide.mp4"], [False, True])])
def test_an_embedder_learns_only_if_the_data_has_its_kind(checkpoint, video_file, tmp_path, files, trained):
    folder, row = checkpoint("vision"), video_row("net", "rose", *map(video_file.with_name, files))
    settings = SMALL, "method=full", "full.tower=true", "train.max_steps=2", "train.weight_decay=0.1"
    run = tunewright.train(tiny.spec_for(folder, "", *settings), tmp_path / "run", data=[row])
    tunewright.export(run, tmp_path / "merged", to="merged")
    before, after = read_all(folder), read_all(tmp_path / "merged")
    assert [not before[name].equal(after[name]) for name in EMBEDDERS] == trained


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        ("processes=2 cp=2", "full"),
        *(
            pytest.param(layout, method, marks=pytest.mark.exhaustive)
            for layout in ("processes=2 shard=2", "processes=4 cp=2 pp=2", "processes=4 tp=2 ep=2")
            for method in ("full", "lora")
        ),
    ],
)
def test_a_layout_gives_one_process_s_result(checkpoint, video_file, tmp_path, layout, method):
    settings = SMALL, f"method={method}", f"{method}.tower=true", "train.max_steps=3", "train.lr=1e-3"
    spec = tiny.spec_for(checkpoint("even_vision"), video_file, *settings, "data.video_frames=3")
    spread = ranks.train(spec.updated(*(f"parallel.{one}" for one in layout.split())), tmp_path / "run")
    ranks.assert_same(spread, tunewright.train(spec, tmp_path / "alone"))


@pytest.fixture(scope="module")
def colours(checkpoint, tmp_path_factory):
    """A run that has learned to name a video's colour, on a base that prunes video tokens as Super VL does."""
    folder = tmp_path_factory.mktemp("colours")
    base = shutil.copytree(checkpoint("vision"), folder / "base")
    served.change_json(base / "config.json", video_pruning_rate=0.7)
    for name, lengths in (("train", (4, 6)), ("test", (5,))):
        files = [(one, write_video(folder / f"{one}{n}.mp4", n, colour=one)) for n in lengths for one in videos.COLOURS]
        write_rows(folder / f"{name}.jsonl", [video_row("what", colour, file) for colour, file in files])
    settings = SMALL, "data.video_frames=2", "lora.projector=true", "train.max_steps=60", "train.mtp_weight=0"
    return tunewright.train(tiny.spec_for(base, folder / "train.jsonl", *settings), folder / "run")


def test_a_run_answers_about_new_videos(colours):
    folder = colours.path.parent
    red, blue, run = str(folder / "red5.mp4"), str(folder / "blue5.mp4"), str(colours.path)
    assert CliRunner().invoke(app, ["ask", run, "what", "--video", blue]).stdout == "blue\n"
    typed = f"what\n/clear\n/video {blue}\nwhat\n"
    assert CliRunner().invoke(app, ["chat", run, "--video", red], input=typed).stdout == "red\nblue\n"
    results = tunewright.evaluate(colours, folder / "test.jsonl", max_new_tokens=8)
    assert [(row["model"]["em"], row["base"]["em"]) for row in results["rows"]] == [(1, 0), (1, 0)]


def test_a_teacher_must_see_the_video_as_the_model_does(checkpoint, video_file, tmp_path):
    teacher = shutil.copytree(checkpoint("vision"), tmp_path / "teacher")
    (teacher / "video_preprocessor_config.json").write_text('{"video_maintain_aspect_ratio": false}')
    spec = tiny.spec_for(checkpoint("vision"), video_file, SMALL, "objective=distill", f"distill.teacher={teacher}")
    with pytest.raises(ModelError, match=r"has a video.*makes other tokens or pixels"):
        tunewright.train(spec, tmp_path / "run")


def test_the_cookbook_copies_a_users_videos(video_file, tmp_path):
    tunewright.run_cookbook(configure(tmp_path, TRAIN_FILE=video_file), "dataprep")
    parts = [part for rows in read_rows(tmp_path) for row in rows for part in images_in(row["messages"][0])]
    copies = {(tmp_path / "work/dataprep" / part["video"]).read_bytes() for part in parts if part["type"] == "video"}
    assert copies == {file.read_bytes() for file in video_file.parent.glob("*.mp4")}


@pytest.mark.parametrize("to", ["merged", "peft"])
def test_transformers_gives_the_same_answers_from_an_export(colours, tmp_path, to):
    report = tunewright.export(colours, tmp_path / to, to=to)
    card, folder = run_card(tmp_path / to), colours.path.parent
    for colour in videos.COLOURS:
        assert card["ask"]("what", video=str(folder / f"{colour}5.mp4"), max_new_tokens=8) == colour
    examples, _ = encoded(folder / "base", folder / "test.jsonl", SMALL, "data.video_frames=2")
    prompt = card["prepare"]("what", video=str(folder / "red5.mp4"))["input_ids"][0].tolist()
    assert prompt == examples[0].ids[: examples[0].loss_mask.argmax()].tolist()
    odd = {"rotation": 90, "mirrored": True, "aspect": Fraction(4, 3), "times": [0, 40, 3000, 3040]}
    file = write_rows(tmp_path / "odd.jsonl", [video_row("what", "red", write_video(tmp_path / "odd.mp4", 4, **odd))])
    (example,), encoder = encoded(folder / "base", file, SMALL, "data.video_frames=2")
    inputs = card["prepare"]("what", video=str(tmp_path / "odd.mp4"))
    assert inputs["input_ids"][0].tolist() == example.ids[: example.loss_mask.argmax()].tolist()
    text, pixels = card["read_video"](str(tmp_path / "odd.mp4"))
    patches = pixels[0, 0].unfold(1, 16, 16).unfold(2, 16, 16).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)
    assert "at 3.00 seconds" in text and patches.equal(encoder.media(example)["video_patches"])
    if to == "merged":
        assert stock_model(tmp_path / to).video_pruning_rate == 0
        processor = transformers.AutoVideoProcessor.from_pretrained(tmp_path / to, trust_remote_code=False)
        assert (processor.video_target_num_patches, len(processor.norm_mean)) == (64, 3)
        assert json.loads(flags(report.serve)["--media-io-kwargs"]) == {"video": {"num_frames": 2}}


@pytest.mark.parametrize("saw_videos", [True, False])
def test_a_merge_is_shown_a_video_as_its_run_is(checkpoint, colours, image_file, tmp_path, saw_videos):
    spec = tiny.spec_for(checkpoint("vision"), image_file, SMALL, "train.max_steps=1")
    run = colours if saw_videos else tunewright.train(spec, tmp_path / "run")
    tunewright.export(run, tmp_path / "merged", to="merged", float32=True)
    rows = [video_row("what", "red", str(colours.path.with_name("red5.mp4")))]
    (wanted,), (found,) = (tunewright.generate(one, rows, max_new_tokens=3) for one in (run, tmp_path / "merged"))
    assert found.tokens == wanted.tokens and found.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_starting_from_a_run_that_saw_other_frames_is_pointed_out(colours, tmp_path, caplog):
    spec = colours.spec.updated({"lora.init": colours.path, "data.video_frames": None, "train.max_steps": 1})
    tunewright.train(spec, tmp_path / "run")
    assert "trained with another data.video_frames than" in caplog.text


@pytest.mark.parametrize("option", [{"start": 0.2}, {"fps": 1}])
def test_an_option_beside_a_videos_path_is_not_dropped(checkpoint, video_file, tmp_path, option):
    file = str(next(video_file.parent.glob("*.mp4")))
    asked = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": file} | option}]}
    rows = [
        {"messages": [asked, {"role": "assistant", "content": "red"}]},
        {"prompt": "what", "completion": "red", "video": {"path": file} | option},
        {"prompt": "what", "completion": "red", "video": {"path": file, "bytes": None} | dict.fromkeys(option)},
    ]
    report = tunewright.check_data(tiny.spec_for(checkpoint("vision"), write_rows(tmp_path / "a.jsonl", rows), SMALL))
    assert report.rows == 1 and [f'"{min(option)}" is not' in row.reason for row in report.skipped] == [True, True]


def test_a_run_keeps_its_frames_and_notices_a_changed_video(checkpoint, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [video_row("what", "red", write_video(tmp_path / "a.mp4", 2))])
    spec = tiny.spec_for(checkpoint("vision"), file, SMALL, "train.max_steps=1")
    run = tunewright.train(spec, tmp_path / "run")
    assert run.spec.data.video_frames == 8
    assert tunewright.train(spec.updated("train.max_steps=2"), run.path, resume=True).last_step == 2
    write_video(tmp_path / "a.mp4", 2, colour="blue")
    with pytest.raises(Conflict, match="the training data"):
        tunewright.train(spec.updated("train.max_steps=3"), run.path, resume=True)


def test_grpo_samples_answers_about_videos(checkpoint, video_file, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "def size(completions, **_):\n    return [len(str(c)) for c in completions]\n"
    )
    rows = [{"prompt": "what", "video": str(video_file.with_name(name))} for name in ("wide.mp4", "tall.mp4")]
    settings = "objective=grpo", "grpo.generations=3", "grpo.max_new_tokens=5", f"grpo.reward={reward}:size"
    spec = tiny.spec_for(checkpoint("vision"), "", SMALL, *settings, "lora.tower=true", "train.batch_size=2")
    (step,) = tunewright.train(spec.updated("train.max_steps=1"), tmp_path / "run", data=rows).events("step")
    assert step["images"] == 2 and step["grad_norm"] > 0
