"""Editing a run's files, as a dishonest submitter might."""

import json

from reasoning_grpo.runs.reading.log import MARK


def rewrite(path, change):
    """`change` gets the file's rows or events, to alter in place."""
    mark = MARK if path.suffix == ".txt" else ""
    rows = [json.loads(line.removeprefix(mark)) for line in path.read_text().splitlines()]
    change(rows)
    path.write_text("".join(f"{mark}{json.dumps(row)}\n" for row in rows))


def set_event(path, key, index=0, value=..., **metadata):
    def change(events):
        event = [event for event in events if event["key"] == key][index]
        event["value"] = event["value"] if value is ... else value
        event["metadata"] |= metadata

    rewrite(path, change)


def failed_rules(output):
    reply = json.loads(output)
    results = reply.get("results") or reply.get("scores") or [reply]
    return {one["rule"] for result in results for one in result["findings"] if one["severity"] == "error"}
