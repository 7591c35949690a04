"""`doctor`: whether a benchmark will run on this system."""

import json
import sys
from dataclasses import asdict

from reasoning_grpo.config import Config
from reasoning_grpo.doctor.examination import examine
from reasoning_grpo.launch.inputs import require_shared_folder
from reasoning_grpo.launch.nodes import Node


def doctor(config: Config, node: Node, seconds: float, as_json: bool) -> int:
    require_shared_folder(config)
    rows = []
    for row in examine(config, node, seconds):
        rows.append(row)
        if not node.number:
            fix = f"\n{'':26}Fix: {row.fix}" if row.fix else ""
            status = row.status.upper() if row.status == "failed" else row.status
            print(f"{row.name:17}{status:9}{row.detail}{fix}", file=sys.stderr if as_json else sys.stdout, flush=True)
    ready = all(row.status in ("ok", "warning") for row in rows)
    if as_json and not node.number:
        print(json.dumps({"ready": ready, "benchmark": config.benchmark, "checks": list(map(asdict, rows))}))
    elif not node.number:
        print(f"\n{'Ready' if ready else 'Not ready'} for {config.benchmark}.")
    return 0 if ready else 1
