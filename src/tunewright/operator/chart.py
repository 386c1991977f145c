"""The chart's generated files. `python -m tunewright.operator.chart deploy/chart` writes them."""

import json
import sys
from pathlib import Path

import yaml

from tunewright.launch.kubernetes.settings import SERVER_RULES
from tunewright.operator.crd import KINDS, crd
from tunewright.operator.rules import OPERATOR_RULES

_HEADER = "# Written by `python -m tunewright.operator.chart deploy/chart`. Do not edit.\n"


def generated() -> dict[str, str]:
    files = {f"crds/{kind.lower()}s.yaml": crd(kind) for kind in KINDS}
    files["rules.yaml"] = {"operator": OPERATOR_RULES, "server": SERVER_RULES}
    unshared = json.loads(json.dumps(files))  # or YAML would have anchors
    return {
        name: _HEADER + yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=120)
        for name, content in unshared.items()
    }


if __name__ == "__main__":
    for name, text in generated().items():
        Path(sys.argv[1], name).write_text(text)
