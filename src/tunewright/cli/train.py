import signal
from dataclasses import asdict

import typer

import tunewright
from tunewright.cli.options import (
    Config,
    Data,
    Json,
    Model,
    Out,
    Recipe,
    Resume,
    Settings,
    Tiny,
    changes_from,
    training_spec,
)
from tunewright.cli.output import print_json, say, training_progress
from tunewright.launch.seat import find_seat, follows
from tunewright.runs.verdict import Verdict


def train(
    out: Out,
    settings: Settings = None,
    model: Model = None,
    data: Data = None,
    config: Config = None,
    recipe: Recipe = None,
    tiny: Tiny = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Tune a model, with LoRA adapters or in full."""
    try:
        spec = training_spec(out, settings, model, data, config, resume, recipe)
        if tiny and not (resume and tunewright.Run(out).exists()):
            spec = tunewright.shrink(spec, f"{out.absolute()}.tiny").updated(
                *changes_from(settings, model, data, config)
            )
    except tunewright.TunewrightError:
        if not find_seat():
            raise
        from tunewright.distributed.world import refusing_together  # a typo need not otherwise wait for torch

        with refusing_together():
            raise
    with training_progress() as show:
        run = tunewright.train(spec, out, resume=resume, on_event=show)
    if follows():
        return

    last, loss = run.events()[-1], run.events("step")[-1]["loss"]
    finished, verdict = last["event"] == "end", Verdict.of(run)
    if as_json:
        result = {"run": str(out), "step": last["step"], "loss": loss, "finished": finished}
        print_json(result | ({"verdict": asdict(verdict)} if verdict else {}))
    elif finished:
        if verdict:
            say(verdict.text, "" if verdict.helped else "yellow")
        if last["early"]:
            say("Stopped early, since the validation loss no longer fell.")
        if run.best_step not in (None, run.last_step):
            say(f"export, eval and ask will use step {run.best_step}, which has the lowest validation loss.")
        say(f"Finished {last['step']} steps with a loss of {loss:.4f}. The run is in {out}.")
    elif run.last_step != last["step"]:
        say(f"Stopped after step {last['step']}, without saving (train.save=false).")
    else:
        say(f"Saved and stopped after step {last['step']}. Add --resume to continue.")
    if not finished:
        raise typer.Exit(128 + signal.Signals[last["signal"]])
