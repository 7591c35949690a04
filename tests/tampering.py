"""Editing a run's files, as a dishonest submitter might."""

import json
import shutil

import yaml

from reasoning_grpo.config.schema import KEYS
from reasoning_grpo.output.log import MARK, Log, read_log
from reasoning_grpo.tools.review.rules.system_description import TO_FILL
from reasoning_grpo.tools.review.run_sets import other_copy, records_of


def rewrite(path, change, alone=False):
    """`change` gets the file's rows or events, to alter in place. A log's other copy follows, unless `alone`."""
    mark = MARK if path.suffix == ".txt" else ""
    rows = [json.loads(line.removeprefix(mark)) for line in path.read_text().splitlines()]
    change(rows)
    path.write_text("".join(f"{mark}{json.dumps(row)}\n" for row in rows))
    if mark and not alone and (copy := other_copy(Log(path, [], []))):
        shutil.copy(path, copy)


def rewrite_steps(run, change):
    """`change` gets each step's number and figures, both in the log and in metrics.jsonl."""
    rewrite(run / "metrics.jsonl", lambda rows: [change(row["step"], row) for row in rows])
    rewrite(
        run / "result.txt",
        lambda events: [change(e["metadata"]["step"], e["value"]) for e in events if e["key"] == "tracked_stats"],
    )


def declare(run, key, value):
    """Change an event, and all else that repeats it."""
    set_event(run / "result.txt", key, value=value)
    if name := next((name for name, one in KEYS.items() if one.log_name == key), None):
        path = records_of(read_log(run)).config
        config, (*section, last) = yaml.safe_load(path.read_text()), name.split(".")
        (config[section[0]] if section else config)[last] = value
        path.write_text(yaml.safe_dump(config))
    if key == "opt_base_learning_rate":
        rewrite_steps(run, lambda step, figures: figures.update(learning_rate=value))


def set_event(path, key, index=0, value=..., **metadata):
    def change(events):
        event = [event for event in events if event["key"] == key][index]
        event["value"] = event["value"] if value is ... else value
        event["metadata"] |= metadata

    rewrite(path, change)


def fill_in(root):
    """Complete a submission's system descriptions, as its submitter must before `package`."""
    for path in root.glob("systems/*.json"):
        path.write_text(path.read_text().replace(TO_FILL, "N/A"))
    return root


def failed_rules(output):
    reply = json.loads(output)
    results = reply.get("results") or reply.get("scores") or [reply]
    return {one["rule"] for result in results for one in result["findings"] if one["severity"] == "error"}
