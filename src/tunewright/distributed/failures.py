"""Why a job of several processes stopped, in words for its user."""

import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch.distributed as dist

from tunewright.distributed.roll import Member, whereabouts
from tunewright.errors import RankKilled, RunError, TunewrightError, class_name, from_class_name

_MEMORY_HINT = "Its host may have run out of memory: look in dmesg, or give the job more."
KILLED = f"died without a word, as by SIGKILL. {_MEMORY_HINT}"
_FRAMES, _GROUPS = 14, 6
_WAITING = re.compile(r"torch/(distributed|cuda)/|parallel/store\.py")


@dataclass(frozen=True)
class Failure:
    message: str
    own_words: str | None = None  # if a rank raised: the same without its name
    kind: str = RunError.__name__
    early: bool = False  # a refusal before the work began, which the others may be about to make too
    by_leader: bool = False
    lost: int = 0  # ranks that will say no more
    speaker: int = 0  # the rank that tells the user


def raised(member: Member, error: BaseException, working: bool) -> Failure:
    if isinstance(error, TunewrightError):
        return Failure(f"{member}: {error}", str(error), class_name(error), not working, member.rank == 0)
    if isinstance(error, KeyboardInterrupt):
        return Failure(f"{member} was interrupted.", lost=1, speaker=int(member.rank == 0))
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(f"{member} failed:\n{trace}", f"Every rank failed:\n{trace}", class_name(error))


def died(member: Member, finder: int) -> Failure:
    return replace(_lost(member, finder, KILLED), kind=RankKilled.__name__)


def silent(member: Member, finder: int, seconds: float, stack: Sequence[str]) -> Failure:
    what = f"has been silent for {seconds:g} s: it is frozen or was killed, or its node is down. {_MEMORY_HINT}"
    return _lost(member, finder, what + _last_seen(stack))


def cut_off(leader: Member, finder: int, stack: Sequence[str]) -> Failure:
    what = f"does not answer: it or its launcher is frozen or was killed, or its node is down. {_MEMORY_HINT}"
    return _lost(leader, finder, what + _last_seen(stack))


def stalled(members: Sequence[Member], stacks: Sequence[Sequence[str]], seconds: float) -> Failure:
    """The odd rank comes first: it is in the smallest group, and is not waiting for the others."""
    alike = defaultdict(list)
    for member, stack in zip(members, stacks, strict=True):
        waiting = next((depth for depth, frame in enumerate(stack) if _WAITING.search(frame)), None)
        alike[waiting is not None, *stack[:waiting]].append(member)
    groups = [alike[key] for key in sorted(alike, key=lambda key: (len(alike[key]), key[0]))]
    lines = [f"No rank has made progress for {seconds:g} s (parallel.timeout). Where they are, the odd ones first:"]
    for group in groups[:_GROUPS]:
        lines += [f"{whereabouts(group)}:", *stacks[group[0].rank][-_FRAMES:]]
    if rest := sorted((member for group in groups[_GROUPS:] for member in group), key=lambda member: member.rank):
        lines.append(f"Elsewhere: {whereabouts(rest)}.")
    return Failure("\n".join(lines))


def conclude(first: Failure, reports: Sequence[Failure], rank: int) -> TunewrightError:
    """The error for `rank` to raise. Nobody is named if all had the same one, or if the leader refused the job."""
    cause = reports[0] if first.early and reports and reports[0].early else first
    alike = {report.own_words for report in reports} == {cause.own_words}
    plain = cause.own_words if alike or (cause.early and cause.by_leader) else None
    error = from_class_name(cause.kind, plain or cause.message)
    error.echo = rank != first.speaker
    return error


def stack_of(thread: int) -> list[str]:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    return [f"  {file}:{line} in {name}" for file, line, name in reversed(places) if not name.endswith("_call_impl")]


def is_symptom(error: BaseException | None) -> bool:
    """Whether it is what a rank sees when another has gone."""
    if error is None or isinstance(error, TunewrightError):
        return False
    from_gloo = isinstance(error, RuntimeError) and re.search(r"gloo[/\\]|by peer", str(error)) is not None
    return isinstance(error, dist.DistError) or from_gloo or is_symptom(error.__cause__)


def _lost(member: Member, finder: int, what: str) -> Failure:
    return Failure(f"{member} {what}", lost=1, speaker=0 if member.rank else finder)


def _last_seen(stack: Sequence[str]) -> str:
    return "\n".join([" It was last at:", *stack[-_FRAMES:]]) if stack else ""
