"""`run`: train to the target, once or for a whole submission."""

from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import MAX_SUBMITTED_RUNS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch import starting
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.output.log import read_log
from reasoning_grpo.tools.submit.conclusion import conclude


def run(config: Config, config_filename: str, node: Node) -> int:
    log = starting.run(config, config_filename, node, conclude)
    return 1 if log and not log.ended_as_planned else 0


def submit(
    config: Config, config_filename: str, node: Node, runs: int, scored: int | None = None, repeated: str | None = None
) -> int:
    from reasoning_grpo.tools.submit.submission import make_submission

    if not (submission := make_submission(config, config_filename, node, runs, scored, repeated)):
        return 0
    from reasoning_grpo.commands import report, score  # slow to import

    print(f"\n{score.describe_score(submission.score)}")
    page = submission.results / "report.html"
    report.report_runs([submission.results], page, rcp_file=None, as_json=False, scores=[submission.score])
    print(f"Submission: {submission.root}")
    print(f"Fill in {submission.description}, and then run `reasoning-grpo package` on the submission.")
    return 0 if submission.succeeded() else 1


def repeat(config: Config, config_filename: str, node: Node, log: Path) -> int:
    if not (plan := read_log(log).seed_plan) or not 1 <= plan.scored <= plan.runs <= MAX_SUBMITTED_RUNS:
        raise BadInput(f"--repeat: {log} is no log of a submission.", "Give its result_0.txt.")
    return submit(config, config_filename, node, plan.runs, plan.scored, plan.nonce)
