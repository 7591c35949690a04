"""scripts/qualify.sh, with small programs in the place of its stages, and once with the real commands."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from scripts import qualify
from scripts.qualify import Stage
from tests.processes import DEADLINE, ROOT, python


def stage(name, program, **options):
    return Stage(name, ["-c", program], options.pop("describe", qualify.last_line), **options)


def summary(folder):
    stages = json.loads((folder / "summary.json").read_bytes())["stages"]
    return {result["stage"]: (result["status"], result["detail"]) for result in stages}


@pytest.mark.slow
def test_it_goes_on_past_every_kind_of_failure(tmp_path):
    stages = [
        stage("crash", "raise OSError('no driver')", describe=qualify.describe_bench),
        stage("silent", "import os; os._exit(7)"),
        stage("needless", "1 / 0", why_skipped=lambda: "No GPU."),
        stage("honest", "print('12 tokens/s')"),
    ]
    assert qualify.qualify(stages, tmp_path, "host", DEADLINE, secrets=[]) == 1
    assert summary(tmp_path) == {
        "crash": ("failed", "OSError: no driver"),
        "silent": ("failed", "It ended with status 7."),
        "needless": ("skipped", "No GPU."),
        "honest": ("passed", "12 tokens/s"),
    }
    assert qualify.qualify(stages[-2:], tmp_path, "host", DEADLINE, secrets=[]) == 0


def test_a_stage_that_hangs_is_ended_and_the_next_has_its_turn(tmp_path):
    program = f"import time; time.sleep(999)  # {tmp_path}"
    stages = [stage("hang", program), stage("next", "", why_skipped=lambda: "No GPU.")]
    assert qualify.qualify(stages, tmp_path, "host", seconds=0.5, secrets=[]) == 1
    assert [status for status, _ in summary(tmp_path).values()] == ["failed", "skipped"]
    assert "--minutes" in summary(tmp_path)["hang"][1]
    assert not [process for process in psutil.process_iter(["cmdline"]) if program in (process.info["cmdline"] or [])]


def test_no_secret_or_home_folder_is_left_even_after_an_interruption(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    stages = [stage("leak", "print('hunter2-hunter2 in /home/ada/models')"), stage("next", "", why_skipped=interrupt)]
    assert qualify.qualify(stages, tmp_path, "host", DEADLINE, secrets=["hunter2-hunter2"]) == 1
    assert summary(tmp_path) == {"leak": ("passed", "*** in ~/models"), "next": ("failed", "Interrupted.")}
    assert not [path for path in tmp_path.iterdir() if any(text in path.read_text() for text in ("hunter2", "/ada"))]


def test_checks_run_side_by_side_and_a_timing_alone(tmp_path):
    def meeting(name, other):
        """It ends only once the other has begun."""
        wait = f"\nwhile not (folder / '{other}_began').exists(): time.sleep(0.01)"
        return stage(name, f"{start}(folder / '{name}_began').touch(){wait}\n(folder / '{name}_ended').touch()")

    start = f"import pathlib, time; folder = pathlib.Path({str(tmp_path)!r}); "
    count_ended = f"{start}print(len(list(folder.glob('*_ended'))))"
    stages = [meeting("run", "doctor"), meeting("doctor", "run"), stage("bench", count_ended)]
    assert qualify.qualify(stages, tmp_path, "host", DEADLINE, secrets=[]) == 0
    assert summary(tmp_path)["bench"] == ("passed", "2")


def test_the_gpu_tests_are_found_and_run_only_with_cuda(tmp_path):
    on_gpu, on_cpu = (qualify.plan_stages(tmp_path, [], device, "gsm8k") for device in ("cuda", "cpu"))
    assert tuple(stage.name for stage in on_gpu) == qualify.STAGES
    assert (on_gpu[1].why_skipped(), on_cpu[1].why_skipped()) == ("", "These tests need CUDA.")
    files = {Path(argument).name for argument in on_gpu[1].arguments}
    assert ({"test_packing.py", "test_trainer.py"} <= files, "test_qualify.py" in files) == (True, False)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("max_steps=3", "would change a benchmark"),
        ("system.rank=2", "Did you mean system.ranks"),
        ("system=4x8xh100", "measures one host"),
        ("system.trackers=wandb", "cannot be searched"),
        ("--benchmark=gsm9k", "Did you mean gsm8k"),
    ],
)
def test_bad_input_is_refused_before_any_stage(monkeypatch, tmp_path, argument, message):
    monkeypatch.setattr(sys, "argv", ["qualify.py", argument, f"output_dir={tmp_path / 'new'}"])
    with pytest.raises(qualify.BadInput, match=message):
        qualify.main()
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_script_names_an_interpreter_that_cannot_run_it(tmp_path):
    def script(python):
        program = [ROOT / "scripts/qualify.sh", "--only=tests", "system=cpu", f"output_dir={tmp_path}"]
        return subprocess.run(
            program, env=os.environ | {"PYTHON": python}, capture_output=True, text=True, timeout=DEADLINE
        )

    refused = script("false")
    assert (refused.returncode, "PYTHON=" in refused.stderr) == (2, True)
    assert (script(sys.executable).returncode, summary(tmp_path)["tests"][0]) == (0, "skipped")


@pytest.mark.slow
@pytest.mark.usefixtures("warm_start")
def test_the_summary_has_the_figures_of_the_real_commands(benchmark_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", python())
    stages = qualify.plan_stages(
        tmp_path, ["system=cpu", "system.engine=transformers"], "cpu", str(benchmark_file), trained=str(benchmark_file)
    )
    (two_ranks,) = (stage for stage in stages if stage.name == "two_ranks")
    arguments = [argument.replace("system.nodes=1", "system.nodes=2") for argument in two_ranks.arguments]
    as_on_one_gpu = replace(two_ranks, arguments=arguments, variables=qualify.two_nodes())
    chosen = [*(stage for stage in stages if stage.name in ("run", "replay", "moe")), as_on_one_gpu]
    assert qualify.qualify(chosen, tmp_path, "host", DEADLINE, secrets=[]) == 0, summary(tmp_path)
    details = [detail for _, detail in summary(tmp_path).values()]
    expected = ["target reached in", "qwen3_30b on transformers", "steps confirmed", "tokens/s per device"]
    for detail, text in zip(details, expected, strict=True):
        assert text in detail
