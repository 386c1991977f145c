"""The commands that use a trained model: `eval`, `compare`, `ask`, `score`, `export` and `chat`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import tunewright
from tunewright.cli import output
from tunewright.cli.options import Json, RunFolder
from tunewright.cli.output import plain, print_json, print_result, say
from tunewright.config.spec import keys_in
from tunewright.errors import ERROR_STATUS, DataError, SpecError

ModelArgument = Annotated[str, Argument(metavar="RUN|MODEL", help="A run's folder, or a model's hub id or folder.")]
StepOption = Annotated[
    str | None, Option(help="The checkpoint to use: a step, best or last. The default is best if it exists, else last.")
]
BaseOrRelease = Annotated[
    str | None,
    Option("--model", help="The hub id or folder of the run's base if it has moved, or of a quantized release."),
]
Base = Annotated[str | None, Option("--model", help="The hub id or folder of the run's base model, if it has moved.")]
Metric = Annotated[
    str,
    Option(
        help="exact, number, json, label, boxed, tatqa, your own FILE.py:FUNCTION, or auto to go by the references."
    ),
]
MaxNewTokens = Annotated[int, Option(help="The most tokens to generate, reasoning included.")]
Tolerance = Annotated[float | None, Option(help="Accept a number within this relative error, such as 0.01.")]
_QUOTES = '"""'
_HELP = f"""\
/image FILE     Add an image to your next turn.
/video FILE     Add a video to your next turn.
/base, /tuned   Choose which model answers.
/retry          Answer your last turn again, as after /base.
/clear          Start a new conversation.
/exit           Leave, as Ctrl-D does. Ctrl-C stops an answer.
Put {_QUOTES} around a turn that has several lines or begins with a slash."""
_EXAMPLES = {"/image": "an image, as in /image page.png", "/video": "a video, as in /video clip.mp4"}
_Files = list[tuple[str, Path]]  # each with the command that adds it


def evaluate(
    model: ModelArgument,
    data: Annotated[str, Option(help="The held-out rows: a file, or a folder or hub dataset with a test split.")],
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE...]", help="data.max_skipped, or data.columns.FIELD to change one of the run's columns."
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD=NAME", help="Read a field from this column, replacing the run's data.columns. Repeatable."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The folder for results. The default is RUN/eval, or ./eval.")] = None,
    step: StepOption = None,
    base: BaseOrRelease = None,
    metric: Metric = "auto",
    tolerance: Tolerance = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="The most tokens to generate. The default is 512, or more if a reference or the run needs it."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="The number of rows to answer at once. The default is all that fit on a GPU, else 16.")
    ] = None,
    url: Annotated[str | None, Option(help="Query this OpenAI-compatible server instead of loading a model.")] = None,
    served_model: Annotated[str | None, Option(help="The tuned model's name on the server.")] = None,
    served_base: Annotated[str | None, Option(help="The base model's name on the server, to compare with.")] = None,
    as_json: Json = False,
) -> None:
    """Score a run or a model on held-out rows, and write a report. A run is compared with its base model."""
    mapped = tunewright.Spec().updated(*(f"data.columns.{change}" for change in column or []))
    given, keys = tunewright.Spec().updated(*settings or []).data, keys_in(*settings or [])
    if others := {key for key in keys if not key.startswith(("data.max_skipped", "data.columns"))}:
        raise SpecError(f"eval takes only the settings data.max_skipped and data.columns, and not {min(others)}.")
    with output.counting_progress() as show:
        result = tunewright.evaluate(
            model,
            data,
            out=out,
            step=step,
            base=base,
            columns=mapped.data.columns if column else None,
            column_overrides=given.columns,
            metric=metric,
            tolerance=tolerance,
            max_skipped=given.max_skipped if "data.max_skipped" in keys else None,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            url=url,
            served_model=served_model,
            served_base=served_base,
            on_progress=partial(show, "answered"),
        )
    output.print_skipped(result)
    if as_json:
        print_json(output.without_rows(result))
    else:
        output.print_scores(result)


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="The runs' folders.")], as_json: Json = False
) -> None:
    """Show runs side by side: their losses or rewards, their scores and the settings that differ."""
    result = tunewright.compare(*runs)
    if as_json:
        print_json(result)
    else:
        output.print_comparison(result)


def ask(
    model: ModelArgument,
    question: Annotated[str, Argument(help="The text of the user's message.")],
    image: Annotated[list[Path] | None, Option(help="An image to ask about. Repeatable.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video to ask about. Repeatable.")] = None,
    step: StepOption = None,
    base: BaseOrRelease = None,
    max_new_tokens: MaxNewTokens = 512,
    as_json: Json = False,
) -> None:
    """Generate one answer with a run or a model, without starting a server."""
    answer = tunewright.ask(
        model, question, images=image or (), videos=video or (), step=step, base=base, max_new_tokens=max_new_tokens
    )
    print_result(answer.summary(), as_json, answer.text.strip())
    warn_if_cut_off(answer.finished or as_json, max_new_tokens)


def warn_if_cut_off(finished: bool, max_new_tokens: int) -> None:
    if not finished:
        say(f"The answer was cut off at {max_new_tokens} tokens. Raise --max-new-tokens.", "yellow", aside=True)


def score(
    file: Annotated[Path, Argument(help="A file, such as JSONL, whose rows have the fields gold and pred.")],
    metric: Metric = "auto",
    tolerance: Tolerance = None,
    as_json: Json = False,
) -> None:
    """Score a file of predictions that were made elsewhere."""
    scores = tunewright.score(file, metric, tolerance=tolerance)
    text = f"Scored {len(scores.rows):,} rows: exact match {scores.em:.2%}, F1 {scores.f1:.2%}."
    if "reward" in scores.details:
        text += f" The mean of {metric} is {scores.details['reward']['mean']:.4g}."
    if boxes := scores.details.get("boxed"):
        text += f" {boxes['has_box']:.2%} have a box, and {boxes['em_any_form']:.2%} are right, boxed or not."
    print_result(asdict(scores), as_json, text)
    if not as_json:
        output.print_details({"": scores.details})


def export(
    run: RunFolder,
    to: Annotated[
        Literal["merged", "peft", "vllm", "gguf"],
        Option(help="Write a merged model, an adapter for PEFT or vLLM, or a GGUF file for llama.cpp and Ollama."),
    ],
    out: Annotated[Path, Option(help="The folder to write, which must be new or empty.")],
    step: StepOption = None,
    base: Base = None,
    float32: Annotated[
        bool, Option("--float32", help="Merge in float32, without rounding, at twice the size.")
    ] = False,
    no_compare: Annotated[
        bool, Option("--no-compare", help="Write an adapter without loading its base to check its predictions.")
    ] = False,
    quantize: Annotated[Literal["q8_0", "q4_k_m"] | None, Option(help="Quantize the GGUF file.")] = None,
    llama_cpp: Annotated[
        Path | None, Option(help="The checkout of llama.cpp whose converter to use. The default is $LLAMA_CPP.")
    ] = None,
    push: Annotated[
        str | None, Option(metavar="REPO", help="Also upload the export to this private repository on the hub.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Push to a public repository instead.")] = False,
    as_json: Json = False,
) -> None:
    """Export a run's checkpoint as a merged model, an adapter or a GGUF file, and optionally upload it."""
    if no_compare and to in ("merged", "gguf"):
        raise SpecError("--no-compare is for --to peft and vllm. A merge is always checked.")
    report = tunewright.export(
        run,
        out,
        to=to,
        step=step,
        base=base,
        float32=float32,
        compare=not no_compare,
        quantize=quantize,
        llama_cpp=llama_cpp,
        push=push,
        public=public,
    )
    if as_json:
        print_json(asdict(report))
        return
    say(f"Wrote step {report.step} to {report.path}.")
    if report.update_kept is not None:
        say(f"Every merged tensor was read back and verified. Rounding kept {report.update_kept:.1%} of the update.")
    if report.distance_to_trained is not None:
        distances = f"{report.distance_to_trained:.2g} from the trained model's and {report.distance_to_base:.2g}"
        say(f"On a training example, the logits differ by {distances} from the base's (root mean square).")
    if report.fidelity:
        say(report.fidelity.text)
    for note in report.notes:
        say(note, "yellow")
    if report.serve:
        say(f"To serve it, run:\n  {report.serve}")
    if to == "gguf":
        say(f"To add it to Ollama, run:\n  ollama create tuned --file {shlex.quote(f'{report.path}/Modelfile')}")
    if report.url:
        say(f"Uploaded it to the {'public' if public else 'private'} repository {report.url}.")


def chat(
    model: ModelArgument,
    image: Annotated[list[Path] | None, Option(help="An image for the first turn. Repeatable.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video for the first turn. Repeatable.")] = None,
    system: Annotated[str | None, Option(help="The system prompt, in place of the run's own.")] = None,
    from_base: Annotated[bool, Option("--base", help="Begin with the run's base, and not the tuned model.")] = False,
    step: StepOption = None,
    base: BaseOrRelease = None,
    max_new_tokens: MaxNewTokens = 512,
    temperature: Annotated[float, Option(help="The sampling temperature. 0 is greedy.")] = 0,
    top_p: Annotated[float, Option(help="Sample from the likeliest tokens that have this much probability.")] = 1,
    seed: Annotated[int | None, Option(help="Make the samples repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Talk with a run or a model, over several turns. Each line of standard input is a turn."""
    conversation = tunewright.Chat(
        model, step=step, base=base, system=system, max_new_tokens=max_new_tokens,
        temperature=temperature, top_p=top_p, seed=seed,
    )  # fmt: skip
    conversation.tuned = not from_base
    conversation.load()
    files = [*(("/image", file) for file in image or ()), *(("/video", file) for file in video or ())]
    session = _Session(conversation, files, max_new_tokens, as_json)
    if sys.stdin.isatty():
        say(_HELP, "dim", aside=True)
    for line in _turns(conversation):
        try:
            session.take(line)
        except (DataError, SpecError) as error:
            say(f"Error: {error}", "red", aside=True)
            if not sys.stdin.isatty():  # a script's later turns would build on this one
                raise Exit(ERROR_STATUS) from None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("\nThe answer was stopped, and is left out of the conversation.", "yellow", aside=True)


class _Session:
    def __init__(self, conversation: "tunewright.Chat", files: _Files, max_new_tokens: int, as_json: bool) -> None:
        self._chat, self._files, self._max_new_tokens, self._as_json = conversation, files, max_new_tokens, as_json
        self._last: tuple[str, _Files, int] | None = None  # a turn's text and files, and the messages before it

    def take(self, line: str) -> None:
        """Carry out a command, or answer a turn."""
        command, _, rest = line.strip().partition(" ")
        if not command.startswith("/"):
            text = line.strip().removeprefix(_QUOTES).removesuffix(_QUOTES) if command.startswith(_QUOTES) else line
            self._last, self._files = (text.strip(), self._files, len(self._chat.messages)), []
            self._answer()
        elif command in _EXAMPLES:
            if not (file := Path(rest.strip().strip("'\"")).expanduser()).is_file():
                raise DataError(f"There is no file {file}. Name {_EXAMPLES[command]}.")
            self._files.append((command, file))
        elif command in ("/base", "/tuned"):
            self._chat.tuned = command == "/tuned"
        elif command == "/retry":
            self._answer()
        elif command == "/clear":
            self._chat.messages, self._files, self._last = [], [], None
        elif command == "/help":
            say(_HELP, aside=True)
        else:
            raise SpecError(f"There is no command {command}. These are the commands:\n{_HELP}")

    def _answer(self) -> None:
        if not self._last:
            raise SpecError("There is no turn to answer again.")
        text, files, before = self._last
        images, videos = ([file for command, file in files if command == kind] for kind in ("/image", "/video"))
        del self._chat.messages[before:]
        answer = self._chat.send(text, images=images, videos=videos, on_text=None if self._as_json else _show)
        if self._as_json:
            print_json(answer.summary())
        else:
            print(flush=True)
            warn_if_cut_off(answer.finished, self._max_new_tokens)


def _show(piece: str) -> None:
    print(plain(piece).plain, end="", flush=True)


def _turns(conversation: "tunewright.Chat") -> Iterator[str]:
    """Yield each turn or command, until the user leaves."""
    if prompts := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` a history and line editing)
    with suppress(EOFError):
        while True:
            try:
                text = _read_turn(">>> " if conversation.tuned else "base >>> ", prompts)
            except KeyboardInterrupt:  # it may be meant for an answer that has just ended, and loading again is slow
                if not sys.stdin.isatty():
                    raise
                say("\nTo leave, type /exit or press Ctrl-D.", aside=True)
                continue
            if text.strip() in ("/exit", "/quit", "/bye"):
                return
            if text.strip():
                yield text
    if prompts:
        print()


def _read_turn(prompt: str, prompts: bool) -> str:
    """Read one line, or all the lines between triple quotes."""
    text = input(prompt if prompts else "").removeprefix("\ufeff")
    while text.lstrip().startswith(_QUOTES) and not text.strip()[len(_QUOTES) :].endswith(_QUOTES):
        try:
            text = text.removesuffix("\r") + "\n" + input("... " if prompts else "")
        except EOFError:
            raise DataError(f"The input ended inside a turn. Close it with {_QUOTES}.") from None
    return text
