"""An event's figures and sampled answers, as progress, reports and trackers show them."""

from tunewright.runs.folder import Event

EACH_REWARD = "rewards."  # begins the name of one of several rewards
SAMPLING_FIGURES = {  # the label and the format of each field that describes sampled answers
    "reward": ("reward", ".4f"),
    "reward_std": ("reward spread", ".4f"),
    "answer_length": ("answer length", ",.1f"),
    "cut_off": ("cut off", ".0%"),
    "entropy": ("entropy", ".3f"),
}


def has_rewards(event: Event) -> bool:
    """Return whether the event scored answers. A step has no `reward` if every reward returned None."""
    return "reward" in event or "equal_groups" in event


def numbers_of(event: Event) -> dict[str, float]:
    """Return the numbers that are worth a curve. A validation's loss is left out if it is only minus the reward."""
    numbers = {name: x for name, x in event.items() if type(x) in (int, float) and name not in ("step", "time")}
    if event["event"] == "validation" and has_rewards(event):
        numbers.pop("loss", None)
    return numbers | {EACH_REWARD + name: x for name, x in event.get("rewards", {}).items()}


def figures_of(event: Event) -> dict[str, str]:
    """Format the main figures of a step or a validation, by label. They begin with the reward, or else the loss."""
    shown = ({} if has_rewards(event) else {"loss": ("loss", ".4f")}) | SAMPLING_FIGURES
    return {label: format(event[key], form) for key, (label, form) in shown.items() if key in event}


def describe_figures(event: Event, separator: str = ", ") -> str:
    return separator.join(f"{label} {value}" for label, value in figures_of(event).items())


def timed_tokens(step: Event) -> int:
    """A step that samples may train on no tokens, so it is timed by those that it sampled."""
    return step["sampled_tokens" if "sampled_tokens" in step else "tokens"]


def describe_speed(step: Event) -> str:
    unit = "sampled tokens/s" if "sampled_tokens" in step else "tokens/s"
    return f"{timed_tokens(step) / step['seconds']:,.0f} {unit}"


def label_of_answer(answer: Event) -> str:
    reward = "" if answer["reward"] is None else f", reward {answer['reward']:.4g}"
    return f"Answer{reward}{', cut off' * answer['cut_off']}"


def answers_as_text(step: Event) -> str:
    """Return a step's prompt and sampled answers, or nothing if it kept none. The caller must escape the text."""
    if not (answers := step.get("answers")):
        return ""
    parts = [f"Step {step['step']:,}, {answers[0]['row']}:\n{answers[0]['prompt']}"]
    parts += [f"{label_of_answer(one)}:\n{one['answer']}" for one in answers]
    return "\n\n".join(parts).encode(errors="replace").decode()
