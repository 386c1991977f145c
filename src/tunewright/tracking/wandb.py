"""Weights & Biases, through its own client, which queues what it is given and confirms only at the end."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path

import wandb

from tunewright.runs import atomic
from tunewright.runs.folder import TRACKING
from tunewright.tracking import SERIES, Outcome, Point, Tracker, without_secrets

_PROJECT = "tunewright"
_FINISH_SECONDS = 300


class WeightsAndBiases(Tracker):
    confirms = False

    def locate(self) -> str:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        usual = {"entity": "", "project": _PROJECT, "run_id": self.state.id}
        self._names = {
            name: os.environ.get(f"WANDB_{name.upper()}") or self.state.place.get(name, default)
            for name, default in usual.items()
        }
        self._offline = os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        self._folder = Path(os.environ.get("WANDB_DIR") or self.run.path / TRACKING).expanduser().absolute()
        server = "offline" if self._offline else without_secrets(os.environ.get("WANDB_BASE_URL", "wandb.ai"))
        return f"{server} {'/'.join(self._names.values())}"

    def open(self) -> None:
        self._discard_unfinished()
        settings = wandb.Settings(
            silent=True,
            console="off",
            finish_timeout=_FINISH_SECONDS,
            finish_timeout_raises=True,
            # These would describe the uploader, which may not even be on the machine that trained.
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        self._client = client = wandb.init(
            entity=self._names["entity"] or None,
            project=self._names["project"],
            id=self._names["run_id"],
            name=os.environ.get("WANDB_NAME") or self.name,
            dir=self._folder,
            resume="allow",  # offline too, or syncing a later folder would write over the steps of an earlier one
            settings=settings,
        )
        for series in SERIES:
            client.define_metric(f"{series}/step", hidden=True)
            client.define_metric(f"{series}/*", step_metric=f"{series}/step")
        folder = Path(client.dir).parent
        self.state.place = self._names | ({"unfinished": folder.name} if self._offline else {})
        self.state.link = str(folder.parent) if self._offline else client.url
        if client.resumed:  # the server may have more than a killed uploader knew of
            for series in SERIES:
                if isinstance(step := client.summary.get(f"{series}/step"), int):
                    self.state.sent[series] = max(step, self.state.sent.get(series, step))

    def send_parameters(self) -> None:
        self._client.config.update(self.history.parameters(), allow_val_change=True)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            row: dict[str, object] = {**point.metrics, f"{point.series}/step": point.step}
            if point.answers:
                page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{escape(point.answers)}</pre>'
                row[f"{point.series}/answers"] = wandb.Html(io.StringIO(page), inject=False)
            self._client.log(row)

    def send_report(self, page: bytes) -> None:
        self._client.log({"report": wandb.Html(io.StringIO(page.decode()), inject=False)})

    def close(self, outcome: Outcome) -> None:
        self._client.summary["outcome"] = outcome
        self._client.finish(exit_code=int(outcome == "failed"))
        self.state.place = self._names

    def abandon(self) -> None:
        with suppress(Exception):
            wandb.teardown(exit_code=1)  # its process may be what failed, and the next attempt then needs a new one

    def _discard_unfinished(self) -> None:
        """Remove what a killed uploader wrote offline, which may end anywhere and is about to be written again."""
        for folder in (self._folder / "wandb").glob(f"offline-run-*-{self._names['run_id']}*"):
            if folder.name == self.state.place.get("unfinished"):
                atomic.remove(folder)
