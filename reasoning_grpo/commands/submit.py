"""`run --runs N` and `package`: make a submission, and write the archive to hand in."""

from collections.abc import Sequence
from pathlib import Path

from reasoning_grpo.commands.review import describe_review
from reasoning_grpo.commands.score import describe_score
from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import MAX_SUBMITTED_RUNS
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import file_sha256
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.review.confirmation import Options
from reasoning_grpo.tools.review.packages.archive import files_to_package, write_package
from reasoning_grpo.tools.review.review import review_results


def submit(
    config: Config, config_filename: str, node: Node, runs: int, scored: int | None = None, repeated: str | None = None
) -> int:
    from reasoning_grpo.tools.submit.submission import make_submission

    if not (submission := make_submission(config, config_filename, node, runs, scored, repeated)):
        return 0
    from reasoning_grpo.commands import report  # slow to import

    print(f"\n{describe_score(submission.score)}")
    page = submission.results / "report.html"
    report.report_runs([submission.results], page, rcp_file=None, as_json=False, scores=[submission.score])
    print(f"Submission: {submission.root}")
    print(f"Fill in {submission.description}, and then run `reasoning-grpo package` on the submission.")
    return 0 if submission.succeeded() else 1


def repeat(config: Config, config_filename: str, node: Node, log: Path) -> int:
    if not (draw := read_log(log).seed_draw) or not 1 <= draw.scored <= draw.runs <= MAX_SUBMITTED_RUNS:
        raise BadInput(f"--repeat: {log} is no log of a submission.", "Give its result_0.txt.")
    return submit(config, config_filename, node, draw.runs, draw.scored, draw.draw)


def package(root: Path, output: Path | None, with_weights: bool = False, no_secrets: Sequence[str] = ()) -> int:
    output = output or Path(f"{root.resolve().name}.tar.gz")
    if output.exists() or not output.name.endswith((".tar.gz", ".tgz")) or not output.parent.is_dir():
        raise BadInput(f"--output: {output} exists already, or is no .tar.gz file in a folder. Choose a new file.")
    contents = files_to_package(root, with_weights, no_secrets)  # first, so that no finding can print a secret
    results = list(review_results(root, Options(runs_the_model=with_weights, for_package=True)))
    print(describe_review([result.as_row() for result in results]))
    if not all(result.passed for result in results):
        print("No package was written.")
        return 1
    write_package(root, contents, output)
    for path in contents.left_out:
        print(f"Left out: {printable(path.relative_to(root))}{'/' if path.is_dir() else ''}")
    print(
        f"Wrote {output}, with {len(contents.files)} files under {contents.top}/. Its SHA-256 is {file_sha256(output)}."
    )
    return 0
