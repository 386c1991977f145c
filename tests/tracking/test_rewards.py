"""Every tracker gets a run's rewards and its sampled answers."""

import html

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

import tunewright

from support import otlp, trackers
from support.sampling import MARKUP, made_up


def test_each_tracker_has_the_rewards_and_the_answers_as_text(mlflow, tmp_path, monkeypatch):
    run, experiment = made_up(tmp_path / "run"), tmp_path.name
    with otlp.receiving() as receiver:
        variables = trackers.wandb_offline(tmp_path) | {
            "MLFLOW_TRACKING_URI": mlflow.url,
            "MLFLOW_EXPERIMENT_NAME": experiment,
            "TENSORBOARD_LOGGING_DIR": tmp_path / "boards",
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc,
        }
        trackers.use(monkeypatch, variables)
        tunewright.track(run)

    rows = [trackers.wandb_values(row.item) for row in trackers.wandb_records(run.path)["history"]]
    board = trackers.tensorboard_events(tmp_path / "boards")
    for key, points in {
        "train/reward": {1: 0.5, 3: 0.625},
        "train/rewards.mine.py__lambda_": {1: 0.3, 3: 0.3},
        "train/entropy": {1: 1.5, 2: 1.5, 3: 1.5},
        "validation/reward": {0: 0.25, 3: 0.75},
        "validation/cut_off": {0: 0.125, 3: 0.125},
        "validation/loss": {},
    }.items():
        assert dict(mlflow.series(experiment, key)) == points
        assert {row[f"{key.partition('/')[0]}/step"]: row[key] for row in rows if key in row} == points
        scalars = board.Scalars(key) if key in board.Tags()["scalars"] else []
        assert {point.step: point.value for point in scalars} == pytest.approx(points)

    assert f"Answer, reward 1:\n{MARKUP}" in mlflow.report(experiment, "answers/step_0000003.txt").decode()
    pages = [page.read_bytes().decode() for page in run.path.glob("tracking/wandb/offline-*/files/media/**/*.html")]
    texts = [markdown_to_safe_html(one.tensor_proto.string_val[0]) for one in board.Tensors("train/answers")]
    assert len(pages) == len(texts) == 3
    for page in pages + texts:
        assert all(tag not in page for tag in ("<img", "<b>", "<h1", "<a ", "<strong"))
        assert '</pre><img src="x">' in html.unescape(page)

    last = {"reward": 0.625, "reward_std": 0.4, "answer_length": 6.5, "cut_off": 0.125, "entropy": 1.5}
    assert {name: receiver.points(f"tunewright.train.{name}")[0].as_double for name in last} == last
    validations = [otlp.attributes(one) for one in receiver.traces[0].events if one.name == "validation"]
    assert [(one["reward"], "loss" in one) for one in validations] == [(0.25, False), (0.75, False)]
