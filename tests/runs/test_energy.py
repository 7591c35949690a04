import json
import os
import random
import time

import pytest
import torch
from mlperf_logging.compliance_checker.mlp_parser import parse_file
from mlperf_logging.result_summarizer import result_summarizer

from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.output import energy, power_meter
from reasoning_grpo.output.folder import RunFolder
from reasoning_grpo.output.log import read_log
from reasoning_grpo.output.mllog import write_power_log
from reasoning_grpo.output.rows import append_rows
from tests.miniature import read_rows
from tests.processes import DEADLINE, is_alive

RULESET = "6.1.0"


def write_readings(folder, node, readings, source="node"):
    append_rows(folder.power(node), [energy.Reading(time_ms=at, watts=watts, source=source) for at, watts in readings])


def test_joules_by_hand(tmp_path):
    folder = RunFolder(tmp_path)
    write_readings(folder, 0, [(500, 999), (2000, 100), (3000, 400), (4000, 999)])
    write_readings(folder, 1, [(5000, 50)])
    measured = energy.measured_energy(folder, 2, 1000, 3000)
    assert (measured.joules, measured.during(2000, 2500).joules) == (100 + 400 + 2 * 50, (400 + 50) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_the_summarizer_agrees_on_any_readings(tmp_path, seed):
    noise, folder = random.Random(seed), RunFolder(tmp_path)
    (tmp_path / "power/result_0").mkdir(parents=True)
    for node in range(3):
        write_readings(folder, node, [(700 * n + noise.randrange(600), noise.uniform(90, 900)) for n in range(40)])
    measured = energy.measured_energy(folder, 3, 1234, 23456)
    for node, readings in enumerate(measured.by_node):
        write_power_log(
            tmp_path / f"power/result_0/node_{node}.txt",
            1234,
            [(reading.time_ms, reading.watts) for reading in readings],
        )
    theirs = result_summarizer._compute_total_power(tmp_path, "result_0.txt", 23456 - 1234, RULESET)
    assert measured.joules == pytest.approx(theirs, rel=1e-12)


@pytest.mark.parametrize(
    ("other", "source", "message"),
    [
        ([], "node", "node 1 do not cover"),
        ([(900, 5)], "node", "node 1 do not cover"),
        ([(1000, 5)], "board", "only their GPUs"),
        ([(60_000, 5)], "node", "silent for 60 s"),
    ],
)
def test_no_energy_is_guessed(tmp_path, monkeypatch, capsys, other, source, message):
    monkeypatch.setattr(energy, "SECONDS_FOR_OTHER_NODES", 0)
    write_readings(RunFolder(tmp_path), 0, [(1000, 5)])
    write_readings(RunFolder(tmp_path), 1, other, source)
    assert (energy.measured_energy(RunFolder(tmp_path), 2, 0, 1000), message in capsys.readouterr().err) == (None, True)


@pytest.mark.slow
def test_a_submission_has_the_files_from_which_mlperf_gets_our_energy(quick_cli, benchmark_file, tmp_path, monkeypatch):
    monkeypatch.setenv("REASONING_GRPO_POWER", "echo 250")
    monkeypatch.setattr("reasoning_grpo.tools.submit.submission.random_nonce", lambda config: "0" * 32)
    monkeypatch.setattr("reasoning_grpo.commands.report.report_runs", lambda *_, **__: 0)
    _, out, _ = quick_cli("run", benchmark_file, "seed=null", "eval.target=0.3", "--runs=3", f"output_dir={tmp_path}")
    results = tmp_path / "results/unnamed/sevens"
    log, metrics = read_log(results / "run_0"), json.loads((results / "run_0/energy.json").read_text())
    steps = log.all("tracked_stats")
    assert metrics["joules_to_target"] == pytest.approx(250 * log.seconds) == metrics["joules_per_step"] * len(steps)
    assert metrics["joules_per_token"] == metrics["joules"] / sum(step.value["generated_tokens"] for step in steps)
    assert (metrics["missed_readings"], 0 < metrics["longest_gap_seconds"] < 10) == (0, True)
    # It would first look for MLPerf's own rules for this benchmark's name.
    monkeypatch.setattr(result_summarizer, "_read_result_file", lambda path, *_: parse_file(path, RULESET)[0])
    _, joules, _ = result_summarizer._compute_strong_score_standalone(
        "sevens", "unnamed", True, str(results), "training", RULESET
    )
    assert f"Energy to target: {joules:,.1f} J" in out
    assert quick_cli("check", results)[0] == 0


@pytest.mark.parametrize(
    ("meter", "message"),
    [
        ("echo 12 W", "not a number of watts"),
        ("echo nan", "not a number of watts"),
        ("exit 3", "ended with status 3"),
        ("sleep 999", "no answer in"),
        ("mkdir {once} && echo 100", "do not cover the timed work"),
    ],
)
def test_a_meter_that_fails_stops_no_run(quick_cli, benchmark_file, tmp_path, monkeypatch, meter, message):
    monkeypatch.setenv("REASONING_GRPO_POWER", meter.format(once=tmp_path / "once"))
    if "sleep" in meter:
        monkeypatch.setattr(power_meter, "REPLY_SECONDS", 0.2)
    status, out, err = quick_cli("run", benchmark_file, "max_steps=2", f"output_dir={tmp_path / 'run'}")
    assert (status, message in err, "Energy" in out, (tmp_path / "run/energy.json").exists()) == (1, True, False, False)


def readings_of(system, path, count):
    """Meter until there are so many readings."""
    deadline = time.monotonic() + DEADLINE
    with power_meter.metering(system, path):
        while not (path.exists() and len(path.read_text().splitlines()) >= count) and time.monotonic() < deadline:
            time.sleep(0.01)
    return read_rows(path)


def test_a_short_gap_is_bridged_and_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(power_meter, "INTERVAL_SECONDS", 0.01)
    calls, folder = tmp_path / "calls", RunFolder(tmp_path)
    monkeypatch.setenv(
        "REASONING_GRPO_POWER", f"echo >>{calls}; case $(wc -l <{calls}) in 2|3) exit 1;; esac; echo 100"
    )
    rows = readings_of(SystemConfig(), folder.power(0), count=3)
    assert [row["missed"] for row in rows[:3]] == [0, 2, 0]
    start, stop = rows[0]["time_ms"], rows[-1]["time_ms"]
    measured = energy.measured_energy(folder, 1, start, stop)
    assert (measured.joules, measured.missed_readings) == (pytest.approx(100 * (stop - start) / 1000), 2)
    assert capsys.readouterr().err.count("the power meter failed") == 1


@pytest.mark.parametrize(("fault", "starts"), [(":", 1), ("echo '[N/A]'", 2), ("exit 1", 2), ("sleep 999", 2)])
def test_one_nvidia_smi_reads_the_ranks_own_gpus_until_it_fails(tmp_path, monkeypatch, fault, starts):
    (tmp_path / "nvidia-smi").write_text(
        f"""#!/bin/sh
        [ "$1 $4" = "--id=4,6 --loop-ms=10" ] || exit 2
        echo $$ >>{tmp_path}/started
        echo 300.5; echo 200
        if mkdir {tmp_path}/once 2>/dev/null; then {fault}; fi
        while sleep 0.01; do echo 300.5; echo 200; done
        """
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    monkeypatch.setattr(power_meter, "INTERVAL_SECONDS", 0.01)
    if "sleep" in fault:
        monkeypatch.setattr(power_meter, "REPLY_SECONDS", 2)
    rows = readings_of(SystemConfig(ranks=2), tmp_path / "readings", count=5)
    assert {(row["watts"], row["source"]) for row in rows} == {(500.5, "board")}
    started = (tmp_path / "started").read_text().split()
    assert (len(started), sum(row["missed"] for row in rows)) == (starts, starts - 1)
    assert not any(map(is_alive, started))
