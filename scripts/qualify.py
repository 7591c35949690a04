"""Measure everything that is worth knowing about a new host, into one folder. Start it with scripts/qualify.sh."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.secrets import redact, secret_texts
from reasoning_grpo.distributed.devices import device_name, device_type
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home
from reasoning_grpo.runtime.launch.host import require_devices
from reasoning_grpo.runtime.launch.jobs import require_new_folder
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.runtime.output.folder import RunFolder
from reasoning_grpo.runtime.output.log import read_log
from reasoning_grpo.runtime.output.versions import write_versions
from reasoning_grpo.tools.tables import table_text

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("tests", "doctor", "run", "replay", "bench", "trainer", "trainer_compiled")
SECONDS_TO_STOP = 15


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of Python
    describe: Callable[[str], str]  # makes the summary's line from the output
    why_skipped: Callable[[], str] = str
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    stage: str
    status: str  # passed, failed or skipped
    seconds: float
    detail: str


def plan_stages(folder: Path, keys: list[str], device: str, timed: str, trained: str = "puzzle") -> list[Stage]:
    """`timed` is the benchmark of `doctor` and `bench`. `trained` is run to its target."""
    command, run = ["-m", "reasoning_grpo"], RunFolder(folder / "run")
    # Only the files that have such tests, since others may import packages that this host lacks.
    test_files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.gpu" in path.read_bytes()]
    trainer = [str(ROOT / "perf/bench_trainer.py"), "--repeats=2", *(["--longest=1024"] if device == "cpu" else [])]
    same_device = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return [
        Stage(
            "tests",
            ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "-m", "gpu", "--require=gpu", *test_files],
            last_line,
            why_skipped=lambda: why_no_tests(device),
        ),
        Stage("doctor", [*command, "doctor", timed, *keys, "--json"], describe_doctor),
        Stage("run", [*command, "run", trained, *keys, f"output_dir={run.path}"], lambda _: describe_run(run)),
        Stage(
            "replay",
            [*command, "replay", str(run.path), *keys, "--json"],
            describe_replay,
            why_skipped=lambda: "" if run.rollouts(1).exists() else "The run made no step.",
        ),
        Stage(
            "bench",
            [*command, "bench", timed, *keys, "--random-weights", "--steps=2", "--json", f"output_dir={folder}/bench"],
            describe_bench,
        ),
        Stage("trainer", [*trainer, "system.compile=false"], describe_trainer, variables=same_device),
        Stage("trainer_compiled", [*trainer, "system.compile=true"], describe_trainer, variables=same_device),
    ]


def why_no_tests(device: str) -> str:
    if device != "cuda":
        return "These tests need CUDA."
    if missing := [name for name in ("pytest", "hypothesis") if not find_spec(name)]:
        return f"{missing[0]} is not installed. Run scripts/install.sh --dev."
    return ""


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def last_json(output: str) -> Any:
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])


def describe_doctor(output: str) -> str:
    checks = last_json(output)["checks"]
    others = [f"{check['name']} {check['status']}" for check in checks if check["status"] != "ok"]
    return ", ".join([f"{len(checks) - len(others)} of {len(checks)} checks ok", *others])


def describe_run(run: RunFolder) -> str:
    log = read_log(run.path)
    steps, curve = [event.value for event in log.all("tracked_stats")], log.curve()
    outcome = f"target reached in {log.seconds:.1f} s" if log.succeeded else "target missed"
    return (
        f"{log.benchmark} on {log.value('generation_backend')}: {outcome}, accuracy {curve[-1].accuracy:.3f} after "
        f"{len(steps)} steps, mismatch up to {max(step['logprob_gap'] for step in steps):.1e}"
    )


def describe_replay(output: str) -> str:
    replay = last_json(output)
    errors = {name: max(step.get(name, 0) for step in replay["steps"]) for name in ("logprob_gap", "grad_norm_error")}
    return (
        f"{replay['confirmed_steps']} of {replay['run_steps']} steps confirmed, mismatch up to "
        f"{errors['logprob_gap']:.1e}, gradient norm within {errors['grad_norm_error']:.1e}"
    )


def describe_bench(output: str) -> str:
    bench = last_json(output)
    return (
        f"{bench['benchmark']} on {bench['engine']}: step time {bench['step_seconds']:.3g} s, "
        f"{bench['tokens_per_second_per_device']:,.0f} tokens/s per device, training MFU {bench['training_mfu']:.0%}"
    )


def describe_trainer(output: str) -> str:
    result = last_json(output)
    return f"{result['ours']['tokens_per_second']:,.0f} tokens/s, {result['speedup']:.2f} times the padded example's"


def run_stage(stage: Stage, folder: Path, seconds: float) -> Result:
    if reason := stage.why_skipped():
        return Result(stage.name, "skipped", 0, reason)
    start, path = time.monotonic(), folder / f"{stage.name}.txt"
    status = run_within(stage, path, seconds)
    output = path.read_text(encoding="utf-8", errors="replace")
    if status is None:
        detail = f"It did not finish in {seconds:g} s (--minutes)."
    else:
        detail = last_line(output)[:300] or f"It ended with status {status}."
        # Status 1 is a missed target or a failed check, whose figures still count. It is also Python's for a crash.
        with suppress(BadInput, LookupError, TypeError, ValueError):
            detail = stage.describe(output) if status in (0, 1) else detail
    return Result(stage.name, "passed" if status == 0 else "failed", round(time.monotonic() - start, 1), detail)


def run_within(stage: Stage, output: Path, seconds: float) -> int | None:
    """Return the exit status, or None if the time ran out. No process of the stage is left to hold the device."""
    with output.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *stage.arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | stage.variables,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)


def qualify(stages: Sequence[Stage], folder: Path, heading: str, seconds: float, secrets: list[str]) -> int:
    """Run every stage, whatever became of the one before. An interruption still leaves a folder that can be sent."""
    results: list[Result] = []
    try:
        write_versions(folder / "versions.json")
        for stage in stages:
            print(f"{stage.name} ...", end=" ", flush=True)
            results.append(run_stage(stage, folder, seconds))
            print(results[-1].status, flush=True)
    except KeyboardInterrupt:
        results += [Result(stage.name, "failed", 0, "Interrupted.") for stage in stages[len(results) :]]
    finally:
        write_summary(results, folder, heading)
        make_private(folder, secrets)
    print(f"\n{(folder / 'summary.txt').read_text(encoding='utf-8')}\nFolder: {folder}")
    return int(any(result.status == "failed" for result in results))


def write_summary(results: Sequence[Result], folder: Path, heading: str) -> None:
    rows = [[result.stage, result.status, f"{result.seconds:.0f}", result.detail] for result in results]
    table = table_text(rows, ["Stage", "Status", "Time (s)", "Result"], right_aligned=[2])
    (folder / "summary.txt").write_text(f"{heading}\n\n{table}\n", encoding="utf-8")
    summary = {"host": heading, "stages": list(map(asdict, results))}
    (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")


def make_private(folder: Path, secrets: list[str]) -> None:
    """Mask secrets and home folders in every file. Token records hold only numbers."""
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors":
            text = path.read_bytes().decode(errors="surrogateescape")
            path.write_bytes(without_home(redact(text, secrets)).encode(errors="surrogateescape"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/qualify.sh", description=__doc__.partition(" Start it")[0])
    parser.add_argument("keys", nargs="*", metavar="key=value", help="system=, system.*, submission.* and output_dir")
    parser.add_argument("--only", action="append", choices=STAGES, help="run only this stage; may be repeated")
    parser.add_argument("--benchmark", help="that of doctor and bench; gsm8k on a GPU and puzzle on a CPU by default")
    parser.add_argument("--minutes", type=float, default=10, help="the time limit of each stage (default: 10)")
    options = parser.parse_intermixed_args()
    if not 0 < options.minutes < 1e6:
        parser.error("--minutes must be a positive number")
    return options


def main() -> int:
    options = parse_arguments()
    for key in read_changes(options.keys):
        if not key.startswith(("system.", "submission.", "output_dir", "format_version")):
            raise BadInput(
                f"{key} would change a benchmark.", "Give only system=, system.*, submission.* and output_dir."
            )
    config = load_config("tiny", options.keys)  # only its free keys are used
    system = config.system
    if system.nodes > 1:
        raise BadInput("This script measures one host.", "Leave system.nodes at 1, and use `doctor` for a cluster.")
    if system.trackers or system.keeps_weights:
        cause = "Trackers and checkpoints write files that cannot be searched for secrets."
        raise BadInput(cause, "Leave out system.trackers, system.checkpoint_every and system.checkpoint_last.")
    require_devices(system)
    device, keys = device_type(system), [key for key in options.keys if not key.startswith("output_dir=")]
    timed = options.benchmark or ("puzzle" if device == "cpu" else "gsm8k")
    if options.benchmark:
        load_config(timed, keys)
    require_new_folder(config, Node())

    folder = RunFolder.create(config.output_dir, "qualify").path.absolute()
    stages = [stage for stage in plan_stages(folder, keys, device, timed) if stage.name in (options.only or STAGES)]
    heading = ", ".join([f"{system.ranks} × {device_name(torch.device(device))}, torch {torch.__version__}", *keys])
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    return qualify(stages, folder, heading, 60 * options.minutes, secret_texts(system))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
