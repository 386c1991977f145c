"""The commands that train, or prepare to.

They are `train`, `plan`, `recipes`, `import`, `track`, `bench`, `run`, `demo`, `data check` and `data show`.
"""

import signal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.text import Text
from typer import Argument, Exit, Option, Typer

import tunewright
from tunewright.cli import options, output
from tunewright.cli.options import DATA_HELP, MODEL_HELP, Json, Settings, changes_from, new_spec, training_spec
from tunewright.cli.output import plain, print_json, print_result, say, stdout
from tunewright.data.report import DataReport, group_by_reason, require_rows
from tunewright.errors import DataError
from tunewright.launch.dist_env import is_secondary_rank, read_dist_env
from tunewright.plan.layout import Layout
from tunewright.runs.folder import BEST_BY, NO_GAIN, SAMPLING_FIGURES, Verdict, describe_figures, measure_of
from tunewright.tracking import TRACKER_NAMES
from tunewright.training.objectives import SamplingPlan, objective_of

if TYPE_CHECKING:
    from tunewright.data.loader import ShownRow

_SHOWN_ROWS, _SHOWN_CHARACTERS = 8, 300
_MAX_LISTED = 10  # if more rows are skipped for one reason, the reason is printed once, with their count
_WORKLOAD_HELP = (
    "A recipe's name, or finance (all of Super VL, on rows like the finance cookbook's), eighth (11 layers of Super), "
    "lightning (Lightning 30B, on rows of 4k tokens), llama (Llama-3.1-8B), moe (4 rows of 4,096 tokens, on "
    "Qwen3-30B-A3B or the model that model.path names), moe-ragged (the same, on rows of many lengths), decode "
    "(generation with Super VL, for train.batch_size sequences) or stars (GRPO on all of Super VL, counting stars)."
)

Tiny = Annotated[bool, Option("--tiny", help="Shrink the model, data and processes, to run on any machine.")]
File = Annotated[str, Argument(help=DATA_HELP)]
RequiredModel = Annotated[str, Option(help=MODEL_HELP)]
data_app = Typer(help="Inspect training data as a model will see it.", no_args_is_help=True)


def train(
    out: options.Out,
    settings: Settings = None,
    model: options.Model = None,
    data: options.Data = None,
    config: options.Config = None,
    recipe: options.Recipe = None,
    tiny: Tiny = False,
    resume: options.Resume = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a model, with LoRA or in full."""
    try:
        spec = training_spec(out, settings, model, data, config, resume, recipe)
        if tiny and not (resume and tunewright.Run(out).exists()):
            spec = tunewright.shrink(spec, f"{out.absolute()}.tiny")
            spec = spec.updated(*changes_from(settings, model, data, config))
    except tunewright.TunewrightError:
        if not read_dist_env():
            raise
        from tunewright.distributed.world import validating_together  # a typo need not otherwise wait for torch

        with validating_together():
            raise
    with output.training_progress() as show:
        run = tunewright.train(spec, out, resume=resume, on_event=show)
    if is_secondary_rank():
        return

    last, step = run.events()[-1], run.events("step")[-1]
    finished, verdict = last["event"] == "end", Verdict.of(run)
    if as_json:
        result = {"run": str(out), "step": last["step"], "loss": step["loss"], "finished": finished}
        result |= {key: step[key] for key in SAMPLING_FIGURES if key in step}
        print_json(result | ({"verdict": asdict(verdict)} if verdict else {}))
    elif finished:
        if verdict:
            say(verdict.text, "" if verdict.helped else "yellow")
        if last["early"]:
            say(f"Early stopping ended the run, because {NO_GAIN[measure_of(run)]}.")
        if run.best_step not in (None, run.last_step):
            say(f"export, eval and ask will use step {run.best_step}, which has {BEST_BY[measure_of(run)]}.")
        figures = describe_figures(step) if "sampled_tokens" in step else f"a loss of {step['loss']:.4f}"
        say(f"Finished {last['step']} steps with {figures}. The run is in {out}.")
        if resume and run.events()[-2]["event"] == "resume":
            say("It had already finished. To train it for longer, add a higher train.epochs or train.max_steps.")
    elif run.last_step != last["step"]:
        say(f"Stopped after step {last['step']}, without saving a checkpoint (train.save=false).")
    else:
        say(f"Saved a checkpoint and stopped after step {last['step']}. Add --resume to continue.")
    if not finished:
        raise Exit(128 + signal.Signals[last["signal"]])


def plan(
    gpus: Annotated[str, Option(help="The number and type of GPUs, such as 8xH100.")],
    settings: Settings = None,
    model: Annotated[str | None, Option(help="The base model's hub id, folder or config.json.")] = None,
    data: options.Data = None,
    config: options.Config = None,
    recipe: options.Recipe = None,
    host_gib: Annotated[float, Option(help="The free host memory, in GiB, to which one GPU can offload layers.")] = 128,
    host_gbs: Annotated[float | None, Option(help="The GB/s of copies from that memory, as `bench` prints it.")] = None,
    as_json: Json = False,
) -> None:
    """Estimate a job's memory, disk space and time, and choose its parallel layout. No weights are read."""
    spec = new_spec(recipe, changes_from(settings, model, data, config))
    answer = tunewright.plan_training(spec, gpus, host_gib=host_gib, host_gbs=host_gbs)
    if as_json:
        print_json(asdict(answer))
        return

    def parts(sizes: dict[str, float]) -> str:
        return ", ".join(f"{part} {size:,}" for part, size in sizes.items() if size)

    def trust(key: str) -> str:
        return "calibrated" if answer.calibrated[key] else "not calibrated"

    say(answer.reason or f"This job fits on {answer.gpus}.", "green" if answer.fits else "red")
    lines = {
        "Layout": answer.parallel["processes"] > 1 and str(Layout(**answer.parallel)),
        "Settings": f"model.weights={answer.storage} train.recompute={answer.recompute} "
        f"train.pack_tokens={answer.pack_tokens}{' train.cuda_graphs=true' * answer.cuda_graphs}",
        "Offload": answer.streamed_layers
        and f"{answer.streamed_layers} layers; the host holds {answer.host_gib:g} GiB",
        "Training": f"{answer.parameters_trained:,} parameters; the model has {answer.parameters:,}",
        "Peak": f"{answer.peak_gib:,} GiB of {answer.usable_gib:g} ({trust('peak_gib')}): {parts(answer.memory_gib)}",
        "Cache": answer.cache_gib and f"{answer.cache_gib:,} GiB while it samples, in place of the activations",
        "Skew": answer.skew_margin_gib and f"{answer.skew_margin_gib:g} GiB more, for uneven routing (not calibrated)",
        "Disk": f"{answer.disk_gb:,} GB: {parts(answer.disk_parts_gb)}",
        "Adapter": answer.adapter_gb and f"{answer.adapter_gb:,} GB, when exported for PEFT",
        "Time": answer.fits
        and f"{answer.hours:,} hours ({trust('hours')}): {answer.steps:,} steps at {answer.tokens_per_s:,} tokens/s",
    }
    say("\n".join(f"{name:<10}{text}" for name, text in lines.items() if text))
    for note in answer.notes:
        say(note, "yellow", aside=True)


def recipes(
    name: Annotated[str | None, Argument(help="The recipe to show, by its own name or by NVIDIA's.")] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """List NVIDIA's recipes, or print all the settings of one."""
    if name is None:
        known = tunewright.recipes()
        print_result(known, as_json, *(f"{name:<27}{', '.join(aliases)}" for name, aliases in known.items()))
    else:
        spec = tunewright.recipe(name, *settings or [])
        print_result(spec.model_dump(mode="json"), as_json, spec.to_yaml().rstrip())


def track(run: options.RunFolder, as_json: Json = False) -> None:
    """Upload a run's metrics to MLflow, W&B, TensorBoard or OpenTelemetry. Environment variables select them."""
    links = tunewright.track(run)
    lines = (f"{TRACKER_NAMES[name]} is up to date" + (f": {link}" if link else ".") for name, link in links.items())
    print_result(links, as_json, *lines)


def bench(
    workload: Annotated[str, Argument(help=_WORKLOAD_HELP)],
    settings: Settings = None,
    tiny: Tiny = False,
    as_json: Json = False,
) -> None:
    """Measure speed and memory with random weights. No weights are downloaded."""
    with output.training_progress() as show:
        result = tunewright.bench(workload, *settings or [], tiny=tiny, on_event=show)
    if not is_secondary_rank():
        print_result(result, as_json, *(f"{key:<28}{value}" for key, value in result.items() if value is not None))


def run(config: options.ConfigEnv, steps: options.Steps = None, as_json: Json = False) -> None:
    """Run the finance cookbook, on its own data or on yours, and score the result."""
    with output.training_progress() as on_event, output.counting_progress() as on_progress:
        result = tunewright.run_cookbook(config, *steps or [], on_event=on_event, on_progress=on_progress)
    if is_secondary_rank():
        return
    if result.get("verdict") and not as_json and "evaluation" not in result:  # the scores would repeat it
        say(result["verdict"]["text"], "green" if result["verdict"]["helped"] else "yellow")
    evaluations = {key: result[key] for key in ("base_evaluation", "evaluation") if key in result}
    for evaluation in evaluations.values():
        output.print_skipped(evaluation)
        if not as_json:
            _print_answers(evaluation["rows"][:_SHOWN_ROWS])
            output.print_scores(evaluation)
    if "comparison" in result and not as_json:
        output.print_stages(result["comparison"], result["grpo_evaluation"])
    if as_json:
        print_json(result | {key: output.without_rows(result[key]) for key in result if key.endswith("evaluation")})
    if "signal" in result:
        say("Training saved a checkpoint and stopped. Run the same command to continue.", aside=True)
        raise Exit(128 + signal.Signals[result["signal"]])


def _print_answers(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        say(f"{row['task'] or 'row'}, line {row['line']}\n  reference: {row['reference'][:_SHOWN_CHARACTERS]}")
        for role in (role for role in ("model", "base") if role in row):
            answer = " ".join(row[role]["answer"].split())[:_SHOWN_CHARACTERS] + " (cut off)" * row[role]["cut_off"]
            say(f"  {role + ':':<11}{answer}", "green" if row[role]["em"] else "red")
    say("")


def demo(
    workspace: Annotated[Path, Option(help="The folder for the data, run and model.")] = Path("tunewright-demo"),
    as_json: Json = False,
) -> None:
    """Fine-tune a small vision model on generated finance pages, and compare it with its base."""
    with output.training_progress() as show:
        result = tunewright.demo(workspace, on_event=show)
    if as_json:
        print_json(asdict(result))
        return
    for row in result.rows:
        say(f"\n{row.question}\n  reference: {row.reference}")
        say(f"  model:     {row.tuned}", "green" if row.tuned == row.reference else "red")
        say(f"  base:      {row.base}", "dim")
    say("")
    for name, (base, tuned) in (("Exact match", result.exact), ("Right figure, in any form", result.figure_found)):
        say(f"{name}: base {base}/{len(result.rows)}, tuned {tuned}/{len(result.rows)}", "bold")
    say("The pages are generated and their figures made up, so these scores say nothing about real reports.")
    say(f"The merged model is in {result.merged}.")


def import_config(
    file: Annotated[Path, Argument(metavar="FILE.yaml", help="A config of Axolotl or LLaMA-Factory.")],
    gpus: Annotated[int, Option(help="The number of GPUs that it ran on, which multiplies its batch size.")] = 1,
    as_json: Json = False,
) -> None:
    """Print the settings for an Axolotl or LLaMA-Factory config, and list what became of each of its keys."""
    imported = tunewright.import_config(file, gpus=gpus)
    if as_json:
        print_json(asdict(imported))
        return
    say(imported.to_yaml().rstrip())
    say(f"\n{imported.report()}\n\nSave the settings as a file, and give it to `train` as --config.", aside=True)


@data_app.command("check")
def check_data(file: File, model: RequiredModel, settings: Settings = None, as_json: Json = False) -> None:
    """Count the rows, tokens and duplicates, and list the rows that training would skip."""
    spec = new_spec(None, changes_from(settings, model, file, None))
    report = tunewright.check_data(spec)
    error = _training_error(report, spec.data.max_skipped)
    if as_json:
        print_json(_report_json(report))
    else:
        _print_report(report, str(error or ""), objective_of(spec).sampling(spec))
    if error:
        raise error


@data_app.command("show")
def show_data(file: File, model: RequiredModel, settings: Settings = None, as_json: Json = False) -> None:
    """Print each row as the model sees it. Tokens in the loss mask are green or, without colour, in ⟦brackets⟧."""
    spec = new_spec(None, changes_from(settings, model, file, None))
    row = None
    for row in tunewright.show_data(spec):
        if as_json:
            print_json(_row_json(row))
        elif row.rejected:
            _print_row(row, ", chosen")
            _print_row(row.rejected, ", rejected")
        else:
            for number, example in enumerate((*row.earlier, row), start=1):
                _print_row(example, f", example {number} of {len(row.earlier) + 1}" if row.earlier else "")
    if row is None:
        raise DataError(f"{file} has no rows.")


def _training_error(report: DataReport, max_skipped: float) -> DataError | None:
    """Return the error with which training would refuse this data, if any."""
    try:
        for part in filter(None, [report, report.validation]):
            require_rows(part, max_skipped)
    except DataError as error:
        return error
    return None


def _report_json(report: DataReport) -> dict[str, object]:
    validation = report.validation and _report_json(report.validation)
    return asdict(report) | {"skipped": [row.as_json() for row in report.skipped], "validation": validation}


def _print_report(report: DataReport, error: str, sampling: SamplingPlan | None) -> None:
    """Print the report, leaving out any summary of skipped rows that the `error` will repeat."""
    from tunewright.data.dataset import describe_template_args  # it imports torch, which --help must not

    for reason, rows in zip(report.skipped_reasons, group_by_reason(report.skipped), strict=True):
        if len(rows) <= _MAX_LISTED:
            for row in rows:
                say(f"{report.path}, line {row.line}: {row.reason}", "yellow")
        elif (line := f"{report.path}, {reason}") not in error:
            say(line, "yellow")
    media = f"{report.images:,} images" + (f" and {report.videos:,} videos" if report.videos else "")
    say(f"Found {report.rows:,} usable rows with {media}, and skipped {len(report.skipped):,} rows.")
    for columns, count in report.columns.items():
        say(f"  {count:,} read as {columns}")
    if report.preference_pairs:
        say(f"{report.preference_pairs:,} rows are preference pairs. The token counts include both answers.")
    if sampling:
        answers = f"{sampling.generations:,} answer{'s' * (sampling.generations > 1)}"
        say(f"The rows are prompts, with {report.tokens:,} tokens in all.")
        say(f"Training samples {answers} to each, of up to {sampling.max_new_tokens:,} tokens, and learns from those.")
    else:
        say(f"There are {report.tokens:,} tokens, of which {report.supervised_tokens:,} count in the loss.")
    say(f"Tokens per row: {', '.join(f'{name} {count:,}' for name, count in report.lengths.items())}.")
    say(f"{report.duplicates:,} rows are duplicates.")
    if report.overlap is not None:
        say(f"{report.overlap:,} validation rows have a prompt that is also in the training data.")
    for sentence in describe_template_args(report):
        say(sentence)
    for note in report.notes:
        say(note, "yellow")
    if report.validation:
        say(f"\nValidation data, {report.validation.path}:", "bold")
        _print_report(report.validation, error, sampling)


def _row_json(row: "ShownRow") -> dict[str, object]:
    def tokens(example: "ShownRow") -> dict[str, object]:
        return {"input_ids": example.input_ids, "supervised": example.supervised}

    optional = {
        "file": row.file,
        "reference": row.reference,
        "rejected": row.rejected and tokens(row.rejected),
        "earlier": [*map(tokens, row.earlier)],
    }
    return {"line": row.line, **tokens(row), "skipped": row.skipped} | {key: x for key, x in optional.items() if x}


def _print_row(row: "ShownRow", label: str) -> None:
    counts = f"{len(row.input_ids):,} tokens"
    counts = f"{counts}, {sum(row.supervised):,} in the loss" if row.reference is None else f"a prompt of {counts}"
    file = f" of {row.file}" if row.file and not row.skipped else ""  # a skipped row's reason names its file
    say(f"--- line {row.line}{file}{label}: {f'skipped: {row.skipped}' if row.skipped else counts}", "bold")
    marks = "{}" if stdout.color_system and not stdout.no_color else "⟦{}⟧"
    pieces = (plain(marks.format(text), "green") if in_loss else plain(text, "dim") for text, in_loss in row.pieces)
    stdout.print(Text.assemble(*pieces))
    if row.reference:
        say(f"Reference, which the model does not see: {row.reference}", "green")
