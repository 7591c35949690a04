"""`doctor`: whether a benchmark will run on this system."""

import json
import sys
from dataclasses import asdict

from reasoning_grpo.config import Config
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.tools.doctor.examination import examine


def doctor(config: Config, node: Node, seconds: float, as_json: bool) -> int:
    rows = []
    for row in examine(config, node, seconds):
        rows.append(row)
        if node.is_main:
            fix = f"\n{'':26}Fix: {row.fix}" if row.fix else ""
            status = row.status.upper() if row.status == "failed" else row.status
            print(f"{row.name:17}{status:9}{row.detail}{fix}", file=sys.stderr if as_json else sys.stdout, flush=True)
    ready = all(row.status in ("ok", "warning") for row in rows)
    if as_json and node.is_main:
        print(json.dumps({"ready": ready, "benchmark": config.benchmark, "checks": list(map(asdict, rows))}))
    elif node.is_main:
        print(f"\n{'Ready' if ready else 'Not ready'} for {config.benchmark}.")
    return 0 if ready else 1
