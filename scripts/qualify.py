"""Measure everything that is worth knowing about a new host, into one folder. Start it with scripts/qualify.sh."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch

from reasoning_grpo.config import load_config
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.secrets import redact, secret_texts
from reasoning_grpo.distributed.devices import device_name, device_type
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import without_home
from reasoning_grpo.launch.host import require_devices
from reasoning_grpo.launch.jobs import require_new_folder
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.folders import fetch_model_config, model_settings
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.versions import write_versions
from reasoning_grpo.tools.display import table_text

ROOT = Path(__file__).resolve().parents[1]
CHECKS = ("run", "tests", "doctor", "moe", "two_ranks", "replay")  # side by side
STAGES = (*CHECKS, "sleep", "bench", "trainer", "trainer_compiled", "trl")  # the rest run alone
CORES_PER_CHECK = 3
MINIATURE_MOE = {
    **{"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"vocab_size": 4096, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
}
SHORT = ["division=open", "prompts_per_step=1", "rollout.max_new_tokens=16", "bench.median_tokens=12"]
SECONDS_TO_STOP = 15


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of Python
    describe: Callable[[str], str]  # makes the summary's line from the output
    why_skipped: Callable[[], str] = str
    variables: Sequence[dict[str, str]] = ({},)  # of each process
    after: str = ""  # a check that must have ended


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
    same_device = [{"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}]
    trl_micro_batch = 2 if device == "cpu" else 16
    sharing = keys if device == "cpu" else with_changes(sharing_keys(), *keys)
    # On one GPU, NCCL takes two ranks only if they claim two hosts.
    nodes = two_nodes() if device == "cuda" and torch.cuda.device_count() == 1 else [{}]
    two_ranks = with_changes(sharing, "system.ranks=2", f"system.nodes={len(nodes)}")

    def bench(name: str, benchmark: str, settings: list[str], **options: Any) -> Stage:
        arguments = ["bench", benchmark, *settings, "--random-weights", "--steps=2", "--json"]
        return Stage(name, [*command, *arguments, f"output_dir={folder / name}"], describe_bench, **options)

    return [
        Stage("run", [*command, "run", trained, *sharing, f"output_dir={run.path}"], lambda _: describe_run(run)),
        Stage(
            "tests",
            ["-m", "pytest", "--quiet", "-p", "no:cacheprovider", "-m", "gpu", "--require=gpu", *test_files],
            last_line,
            why_skipped=lambda: why_no_tests(device),
        ),
        Stage("doctor", [*command, "doctor", timed, *sharing, "--json"], describe_doctor),
        bench("moe", "qwen3_30b", [*sharing, *SHORT, f"model.name={miniature_moe(folder)}"]),
        bench("two_ranks", trained, two_ranks, variables=nodes),
        Stage(
            "replay",
            [*command, "replay", str(run.path), *sharing, "--json"],
            describe_replay,
            why_skipped=lambda: "" if run.rollouts(1).exists() else "The run made no step.",
            after="run",
        ),
        # vLLM fails a sleep during which another process takes memory.
        bench("sleep", trained, with_changes(keys, "system.engine_sleeps=true")),
        bench("bench", timed, keys),
        Stage("trainer", [*trainer, "system.compile=false"], describe_trainer, variables=same_device),
        Stage("trainer_compiled", [*trainer, "system.compile=true"], describe_trainer, variables=same_device),
        Stage(
            "trl",
            [str(ROOT / "perf/bench_trl.py"), "--work=vllm", "--steps=2", f"--long-micro-batches={trl_micro_batch}"],
            describe_trl,
            why_skipped=lambda: "" if find_spec("trl") and find_spec("vllm") else "It needs TRL and vLLM.",
            variables=same_device,
        ),
    ]


def with_changes(keys: list[str], *changes: str) -> list[str]:
    return list({key.partition("=")[0]: key for key in (*keys, *changes)}.values())


def sharing_keys() -> list[str]:
    """Let several engines share a device. With the size of its cache given, vLLM does not measure free memory."""
    cache = [f"system.engine_options.kv_cache_memory_bytes={2**30}"] if find_spec("vllm") else []
    return ["system.engine_memory=0.1", "system.engine_sleeps=false", *cache]


def two_nodes() -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1]), "NCCL_SOCKET_IFNAME": "lo"}
    return [meeting | {"NODE_RANK": str(node), "NCCL_HOSTID": f"node{node}"} for node in range(2)]


def miniature_moe(folder: Path) -> Path:
    settings = model_settings(fetch_model_config(load_config("qwen3_30b").model)) | MINIATURE_MOE
    (model := folder / "moe_model").mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(settings))
    return model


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


def describe_trl(output: str) -> str:
    result = last_json(output)
    peer = "TRL with vLLM and Liger" if result["vllm_trl_has_liger"] else "TRL with vLLM"
    return f"step time {result['vllm_ours']['step_seconds']:.3g} s, {result['vllm_step_speedup']:.2f} times {peer}"


def run_stage(stage: Stage, folder: Path, seconds: float, interrupted: threading.Event) -> Result:
    if reason := stage.why_skipped():
        return Result(stage.name, "skipped", 0, reason)
    start, path = time.monotonic(), folder / f"{stage.name}.txt"
    status = run_within(stage, path, start + seconds, interrupted)
    output = path.read_text(encoding="utf-8", errors="replace")
    if status is None:
        detail = "Interrupted." if interrupted.is_set() else f"It did not finish in {seconds:g} s (--minutes)."
    else:
        detail = last_line(output)[:300] or f"It ended with status {status}."
        # Status 1 is a missed target or a failed check, whose figures still count. It is also Python's for a crash.
        with suppress(BadInput, LookupError, TypeError, ValueError):
            detail = stage.describe(output) if status in (0, 1) else detail
    return Result(stage.name, "passed" if status == 0 else "failed", round(time.monotonic() - start, 1), detail)


def run_within(stage: Stage, output: Path, deadline: float, interrupted: threading.Event) -> int | None:
    """Return the exit status, or None if it was cut short. No process of the stage is left to hold the device."""
    with output.open("ab") as file:
        processes = [
            subprocess.Popen(
                [sys.executable, "-u", *stage.arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=os.environ | variables,
                start_new_session=True,
            )
            for variables in stage.variables
        ]
    try:
        while any(process.poll() is None for process in processes):
            if interrupted.wait(0.1) or time.monotonic() > deadline:
                return None
        return max((process.returncode for process in processes), key=abs)
    finally:
        for number, process in product((signal.SIGTERM, signal.SIGKILL), processes):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)


def qualify(stages: Sequence[Stage], folder: Path, heading: str, seconds: float, secrets: list[str]) -> int:
    """Run every stage, whatever became of the others. An interruption still leaves a folder that can be sent."""
    started: dict[str, Future[None]] = {}
    finished: dict[str, Result] = {}
    interrupted = threading.Event()

    def perform(stage: Stage) -> None:
        if stage.after in started:
            started[stage.after].result()
        finished[stage.name] = run_stage(stage, folder, seconds, interrupted)
        print(f"{stage.name}: {finished[stage.name].status}", flush=True)

    def wait_for_all() -> None:
        for future in started.values():
            future.result()

    pool = ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // CORES_PER_CHECK))
    try:
        write_versions(folder / "versions.json")
        for stage in stages:
            if stage.name not in CHECKS:
                wait_for_all()
            started[stage.name] = pool.submit(perform, stage)
        wait_for_all()
    except KeyboardInterrupt:
        print("Interrupted.", flush=True)
    finally:
        interrupted.set()
        pool.shutdown(cancel_futures=True)
        results = [finished.get(stage.name) or Result(stage.name, "failed", 0, "Interrupted.") for stage in stages]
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
