"""Stands in for a job's commands, to test the queue alone.

Each start adds a line to `starts` in the job's folder. If the data has a file `hold`, training goes on until `release`
appears in the job's folder, then prints that file's text and fails if there is any. Its exit status, which is the
failure's code, is then the number in `exit-status`, or 2.
"""

import json
import os
import sys
import time
from pathlib import Path

command, *arguments = sys.argv[1:]
target = Path(arguments[arguments.index("--out") + 1] if "--out" in arguments else arguments[-1])
job = target.parent
with (job / "starts").open("a") as starts:
    start = {"command": command.removesuffix("-job"), "pid": os.getpid(), "variables": dict(os.environ)}
    print(json.dumps(start), file=starts)
if command == "vet":
    target.write_text("[]")
elif command == "export-job":
    target.mkdir()
    (target / "adapter_config.json").write_text("{}")
    (target / "adapter_model.safetensors").write_text(job.name)
    (target / "README.md").write_text("Trained by a mime.")
elif (job / "data" / "hold").exists():
    while not (job / "release").exists():
        time.sleep(0.02)
    if text := (job / "release").read_text():
        (job / "release").unlink()
        print(text)
        status = job / "exit-status"
        sys.exit(int(status.read_text()) if status.exists() else 2)
