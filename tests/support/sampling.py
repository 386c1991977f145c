"""What the tests of showing rewards share: a model that has something to learn, and a run with chosen events."""

import tunewright
from tunewright.runs.folder import RunWriter

from support import tiny

ROWS = [{"prompt": "cost", "answer": "rose"}, {"prompt": "cash", "answer": "fell"}]
MARKUP = '</pre><img src="x">\x1b[2J[red]\r# **big**\n```\n[a](b) $x$'
ANSWERS = [
    {"row": "line 2", "prompt": "<b>cost</b>", "answer": MARKUP, "reward": 1.0, "cut_off": False},
    {"row": "line 2", "prompt": "<b>cost</b>", "answer": "fell", "reward": None, "cut_off": True},
]


def write_torn_model(base, folder):
    """It knows the answers to `ROWS`, but more often than not leaves out the box."""
    forms = "{}", "{}", "\\boxed{{{}}}"
    rows = [{"prompt": row["prompt"], "completion": form.format(row["answer"])} for row in ROWS for form in forms]
    spec = tiny.spec_for(base, "", "method=full", "train.batch_size=6", "train.max_steps=60")
    tunewright.export(tunewright.train(spec, folder / "start", data=rows), folder / "torn", to="merged")
    return folder / "torn"


def made_up(folder, rewards=(0.25, 0.75), answers=ANSWERS):
    """Two validations with these `rewards`. Between them, the second of three steps has no reward and no tokens."""
    folder.mkdir()
    writer = RunWriter(tunewright.Run(folder))
    writer.begin(tunewright.Spec().updated("objective=grpo"), {})
    writer.log("start", steps=3, adapted_layers={}, parameters_trained=1)
    lengths = {"answer_length": 6.5, "cut_off": 0.125}
    usual = lengths | {"loss": 0.0, "entropy": 1.5, "sampled_tokens": 50, "seconds": 0.5, "answers": answers, "kl": 0.0}
    scored = {"reward_std": 0.4, "rewards": {"mine.py:<lambda>": 0.3, "boxed": 0.2}, "equal_groups": 0.5, "tokens": 70}
    writer.log("validation", step=0, loss=-rewards[0], reward=rewards[0], reward_std=0.1, **lengths)
    writer.log("step", step=1, reward=0.5, **usual, **scored)
    writer.log("step", step=2, tokens=0, equal_groups=1.0, **usual)
    writer.log("step", step=3, reward=0.625, **usual, **scored)
    writer.log("validation", step=3, loss=-rewards[1], reward=rewards[1], reward_std=0.1, **lengths)
    writer.log("end", step=3, early=False)
    return writer.run
