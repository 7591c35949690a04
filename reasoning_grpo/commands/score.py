"""`score`: each set's time to target, and a ranked table of several."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from reasoning_grpo.files import write_whole
from reasoning_grpo.tools.display import table_text
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.run_sets import find_run_sets, minutes_to_target
from reasoning_grpo.tools.review.scoring.ranking import CSV_START, Standing, as_csv, ranked
from reasoning_grpo.tools.review.scoring.references import References
from reasoning_grpo.tools.review.scoring.set_score import Score
from reasoning_grpo.tools.review.verdicts import audited_scores
from reasoning_grpo.tools.user_files import require_replaceable


def score(paths: Sequence[Path], rcp_file: Path | None, as_json: bool, csv_file: Path | None = None) -> int:
    if csv_file:
        require_replaceable(csv_file, lambda content: content.startswith(CSV_START.encode()), "--csv")
    references = References.read(rcp_file) if rcp_file else None
    scores = audited_scores(paths, find_run_sets(paths), references)
    table, passed = [standing for _, standing in ranked(scores)], all(result.verdict.passed for result in scores)
    if csv_file:
        write_whole(csv_file, as_csv(table))
    if as_json:
        print(json.dumps({"passed": passed, "scores": list(map(_fields, scores)), "ranking": list(map(asdict, table))}))
    else:
        print(*map(describe_score, scores), sep="\n\n")
        if len(scores) > 1:
            print(f"\n{_describe_table(table)}")
    return 0 if passed and all(result.minutes for result in scores) else 1


def describe_score(score: Score) -> str:
    lines, scored = [score.runs.name], [log.path for log in score.runs.scored]
    for log in score.runs.logs:
        minutes = minutes_to_target(log)
        time = f"{minutes:.2f} min" if minutes < math.inf else "no time; counts as slowest"
        if log.has_fixed_budget and log.ended_as_planned and log.seconds and (curve := log.curve()):
            time = f"accuracy {curve[-1].accuracy:.3f} after {log.seconds / 60:.2f} min"
        lines.append(f"  {log.path}: {time}{'' if log.path in scored else ' (not scored)'}")
    lines.append(f"RCP test: {score.rcp_test}")
    if score.minutes and score.interval:
        scaled = ""
        if score.scale != 1:
            scaled = f" ({score.mean_minutes:.2f} × {score.scale:.3f}, for converging faster than the reference)"
        lines += [
            f"Score: {score.minutes:.2f} minutes{scaled}",
            "95% interval: {:.2f} to {:.2f}".format(*score.interval),
        ]
    elif score.verdict.passed and score.runs.logs[0].has_fixed_budget:
        lines.append("Score: none, because the runs had no target. To compare variants, give their folders to `report`")
    elif score.verdict.passed:
        lines.append("Score: none, because the target was not reached")
    else:
        lines.append("Score: none, because the set fails")
        if score.mean_minutes:
            lines.append(f"The runs' olympic mean, which is no score: {score.mean_minutes:.2f} min")
    if score.luck_free_minutes:
        how = f"time per sample × the reference's {score.reference_mean:.0f} samples"
        lines.append(f"Without seed luck: {score.luck_free_minutes:.2f} minutes ({how})")
    if score.joules:
        lines.append(f"Energy to target: {score.joules:,.1f} J, averaged and scaled like the time")
    if score.first_evaluation:
        lines.append(f"First evaluation (not the score): {score.first_evaluation}")
    if not score.is_audited:
        lines.append("Records: not audited, since these are bare logs")
    return "\n".join([*map(printable, lines), score.verdict.describe("Rules")])


def _describe_table(table: Sequence[Standing]) -> str:
    return table_text([list(standing.cells().values()) for standing in table], header=list(table[0].cells()))


def _fields(score: Score) -> dict[str, Any]:
    times = {str(log.path): minutes_to_target(log) for log in score.runs.logs}
    return score.verdict.as_json() | {
        "name": score.runs.name,
        "minutes": score.minutes,
        "interval_95": score.interval,
        "luck_free_minutes": score.luck_free_minutes,
        "olympic_mean_minutes": score.mean_minutes,
        "joules": score.joules,
        "first_evaluation": score.first_evaluation and asdict(score.first_evaluation),
        "audited": score.is_audited,
        "rcp_scale": score.scale,
        "rcp_test": score.rcp_test,
        "run_minutes": {path: minutes if minutes < math.inf else None for path, minutes in times.items()},
        "scored_runs": [str(log.path) for log in score.runs.scored],
    }
