"""Measure how fast records are graded again and compressed, at the size of a real benchmark's.

The completions are synthetic: each has `--tokens` random tokens, and ends with an answer. A third of the problems have
a symbolic answer, as in DeepScaleR. The last line of stdout is JSON.
"""

import argparse
import json
import random
import string
import tempfile
import time
from pathlib import Path

from reasoning_grpo.config import load_config
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.rows import GroupRow, append_rows, read_rows
from reasoning_grpo.output.token_records import write_tokens
from reasoning_grpo.records import Completion, Group, Problem, Sample, SampleId, Verdict, samples_of
from reasoning_grpo.tools.review.audit.regrading import Regrader, StoredCompletion, audit_verifier
from reasoning_grpo.tools.review.packages.archive import Contents, write_package
from reasoning_grpo.verifier import CONTRACT_VERSION

GROUPS, GROUP_SIZE, VOCABULARY = 128, 8, 20_000


def write_records(folder: RunFolder, steps: int, tokens: int) -> None:
    folder.path.mkdir(parents=True)
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, 5))) for _ in range(VOCABULARY)]
    stream = chance.choices(range(VOCABULARY), [1 / rank for rank in range(1, VOCABULARY + 1)], k=10**6)
    text, logprobs = [words[token] for token in stream], [-chance.expovariate(2) for _ in stream]
    for step in range(1, steps + 1):
        groups = []
        for number in range(GROUPS):
            form, value = "\\frac{{\\sqrt{{{}}}}}{{2}}" if number % 3 == 0 else "{}", chance.randint(2, 10**4)
            problem, samples = Problem(f"{step}/{number}", "?", form.format(value)), []
            for candidate in range(GROUP_SIZE):
                span = slice(start := chance.randrange(len(stream) - tokens), start + tokens)
                error = chance.choice([0, 0, 0, 1, 2, 3])
                sample = Sample(
                    [], Completion(stream[span], logprobs[span], True), id=SampleId(step, number, candidate)
                )
                sample.problem, sample.weight_versions = problem, [(step - 1, tokens)]
                sample.text = f"{' '.join(text[span])} \\boxed{{{form.format(value + error)}}}"
                sample.verdict, sample.reward = (Verdict.WRONG, 0.0) if error else (Verdict.CORRECT, 1.0)
                samples.append(sample)
            groups.append(Group(samples))
        append_rows(folder.rollouts(step), map(GroupRow.of, groups))
        write_tokens(folder.rollout_tokens(step), samples_of(groups), with_logprobs=True)


def grade_again(folder: RunFolder, steps: int) -> None:
    with audit_verifier() as verifier:
        regrader = Regrader(load_config("deepscaler"), CONTRACT_VERSION, verifier, None)
        for step in range(1, steps + 1):
            stored = [
                StoredCompletion(row.problem, *completion)
                for _, row in read_rows(folder.rollouts(step), GroupRow)
                for completion in zip(row.completions, row.verdicts, row.rewards, strict=True)
            ]
            assert not any(regrader.findings(stored))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="of 1,024 completions each")
    parser.add_argument("--tokens", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "submission")
        write_records(folder := RunFolder(root / "run"), options.steps, options.tokens)
        files = sorted(path for path in root.rglob("*") if path.is_file())
        megabytes, completions = sum(path.stat().st_size for path in files) / 1e6, options.steps * GROUPS * GROUP_SIZE
        start = time.perf_counter()
        grade_again(folder, options.steps)
        graded = time.perf_counter()
        write_package(root, Contents("org", files, set(), []), archive := Path(scratch, "package.tar.gz"))
        result = {
            "completions": completions,
            "megabytes": megabytes,
            "completions_per_second": completions / (graded - start),
            "packaged_megabytes_per_second": megabytes / (time.perf_counter() - graded),
            "archive_megabytes": archive.stat().st_size / 1e6,
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
