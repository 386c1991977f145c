"""Time and memory of `tunewright data check` as the rows grow, with an empty cache and then with a full one.

    python benchmarks/data_scale.py BIZBENCH_FOLDER

The rows are BizBench's, in the cookbook's form, repeated with a number that makes each one different.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from tunewright.cookbook import finance
from tunewright.cookbook.finance import FinanceQuestion


def check(file: Path, model: str, cache: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "tunewright", "data", "check", str(file), "--model", model, "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TUNEWRIGHT_CACHE": str(cache)}) as child:
        report, (_, _, usage) = json.load(child.stdout), os.wait4(child.pid, 0)
    seconds, peak = round(time.perf_counter() - started, 1), round(usage.ru_maxrss * 1024 / 1e9, 2)
    return {"rows": report["rows"], "tokens": report["tokens"], "seconds": seconds, "peak_gb": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bizbench", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[25_000, 250_000])
    options = parser.parse_args()
    items = [item for item in finance.read_bizbench(options.bizbench) if isinstance(item, FinanceQuestion)]
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            with (file := Path(name, "rows.jsonl")).open("w") as stream:
                for number, item in enumerate(islice(cycle(items), count)):
                    print(json.dumps(replace(item, question=f"{number}. {item.question}").training_row()), file=stream)
            for cache in ("empty", "full"):
                result = check(file, options.model, Path(name, "cache"))
                print(json.dumps({"cache": cache, "file_gb": round(file.stat().st_size / 1e9, 2)} | result), flush=True)


if __name__ == "__main__":
    main()
