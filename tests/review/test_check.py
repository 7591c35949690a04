"""Each rule fires on a real run's log that has been tampered with."""

import json

import pytest

from reasoning_grpo.config import definitions
from reasoning_grpo.output.log import MARK, read_log
from reasoning_grpo.tools.review.rules import run_rules
from reasoning_grpo.tools.review.rules.check import check_log


@pytest.fixture
def events(finished_run, tmp_path, monkeypatch):
    """The run's events, as a closed run of a benchmark that is shipped with its data pinned."""
    folder, _ = finished_run
    log = read_log(folder)
    settings = (folder / "config.yaml").read_text()
    lines = [json.loads(line.removeprefix(MARK)) for line in log.path.read_text().splitlines()]
    counts = {}
    for split in ("train", "eval"):
        sha256 = log.value(f"{split}_data_sha256")
        settings = settings.replace(f"{split}_sha256: null", f"{split}_sha256: {sha256}")
        edit(f"data.{split}_sha256", value=sha256)(lines)
        counts[sha256] = log.value(f"{split}_samples")
    edit("submission_division", value="closed")(lines)
    (tmp_path / "counts.yaml").write_text(json.dumps(counts))
    monkeypatch.setattr(run_rules, "PROBLEM_COUNTS", tmp_path / "counts.yaml")
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "sevens.yaml").write_text(settings)
    monkeypatch.setattr(definitions, "CONFIGS", tmp_path)
    return lines


def find(lines, key, index=0):
    return [line for line in lines if line["key"] == key][index]


def edit(key, index=0, value=..., time_ms=None, **metadata):
    def apply(lines):
        line = find(lines, key, index)
        line["value"] = line["value"] if value is ... else value
        line["time_ms"] = time_ms or line["time_ms"]
        line["metadata"] |= metadata

    return apply


def remove(key):
    return lambda lines: lines.remove(find(lines, key))


def repeat(key):
    return lambda lines: lines.insert(lines.index(find(lines, key)), find(lines, key))


def touch_data_early(lines):
    event = lines.pop(lines.index(find(lines, "train_samples")))
    lines.insert(1, event | {"time_ms": lines[0]["time_ms"]})


def stop_between_evaluations(lines):
    last = find(lines, "eval_accuracy", -1)["metadata"]
    last["samples_count"] -= find(lines, "global_batch_size")["value"]
    edit("max_steps", value=last["step"] - 1)(lines)


def figure(name, value):
    return lambda lines: find(lines, "tracked_stats")["value"].update({name: value})


def stop_after_the_evaluation(lines):
    find(lines, "run_stop")["time_ms"] = find(lines, "eval_stop", -1)["time_ms"] + 1


def update_at_once(lines):
    """As if the last step, of a minute, had cost nothing."""
    began = find(lines, "tracked_stats", -2)["time_ms"]
    find(lines, "tracked_stats", -1)["value"]["training_seconds"] = 60
    for line in lines[lines.index(find(lines, "weights_update", -1)) :]:
        line["time_ms"] = began if line["key"] in ("weights_update", "run_stop") else line["time_ms"] + 60_000


def checked(lines, tmp_path):
    (tmp_path / "result.txt").write_text("".join(f"{MARK}{json.dumps(line)}\n" for line in lines))
    return check_log(read_log(tmp_path))


def test_the_untouched_log_passes_with_its_warnings(events, tmp_path):
    result = checked(events, tmp_path)
    assert result.passed
    assert [finding.rule for finding in result.findings] == ["cache", "model", "provisional"]


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (remove("run_stop"), "mlperf:run_stop"),
        (repeat("run_start"), "mlperf:run_start"),
        (remove("cache_clear"), "mlperf:cache_clear"),
        (edit("lowest_numerical_precision_in_attn", value="bf16"), "mlperf:lowest_numerical_precision_in_attn"),
        (edit("init_start", time_ms=1), "mlperf:init_stop"),
        (edit("submission_division", value="../../x"), "mlperf:submission_division"),
        (remove("seed"), "mlperf:seed"),
        (edit("opt_name", value="sgd"), "mlperf:opt_name"),
        (edit("master_weight_precision", value="bfloat16"), "mlperf:master_weight_precision"),
        (edit("gradient_accumulation_steps", value=0), "mlperf:gradient_accumulation_steps"),
        (remove("eval_data_sha256"), "mlperf:eval_data_sha256"),
        (edit("run_format_version", value=99), "format"),
        (remove("loss.clip_low"), "config"),
        (repeat("opt_base_learning_rate"), "config"),
        (edit("opt_base_learning_rate", value=-1), "config"),
        (edit("target_accuracy", value=0.89), "closed-division"),
        (edit("opt_adamw_beta_2", value=0.9), "closed-division"),
        (edit("submission_benchmark", value="flux1"), "closed-division"),
        (edit("global_batch_size", value=8), "batch-size"),
        (edit("verifier_version", value=0), "verifier"),
        (edit("eval_data_sha256", value="0" * 64), "data"),
        (edit("eval_stop", time_ms=5), "time-order"),
        (edit("run_stop", time_ms=5), "clock"),
        (stop_after_the_evaluation, "clock"),
        (update_at_once, "clock"),
        (remove("weights_update"), "sequence"),
        (remove("block_start"), "sequence"),
        (remove("system.ranks"), "config"),
        (remove("model_sha256"), "platform"),
        (edit("generation_backend", value="vllm"), "platform"),
        (edit("lowest_numerical_precision_in_attn", value="bfloat16"), "platform"),
        (edit("devices", value=2), "platform"),
        (figure("step_seconds", None), "figures"),
        (figure("learning_rate", 0.0009), "figures"),
        (figure("tokens_per_second_per_device", 1e9), "figures"),
        (figure("generation_seconds", 0), "figures"),
        (touch_data_early, "clock"),
        (remove("eval_accuracy"), "schedule"),
        (edit("eval_accuracy", samples_count=1), "schedule"),
        (stop_between_evaluations, "schedule"),
        (edit("eval_accuracy", -1, value=1.5), "accuracy"),
        (edit("eval_accuracy", value=1.0), "stop"),
        (edit("eval_accuracy", -1, value=0.5), "status"),
        (edit("run_stop", status="aborted"), "missed"),
        (edit("run_stop", status="aborted"), "status"),
        (edit("eval_accuracy", value=0.123), "accuracy"),
        (edit("max_sequence_length", value=8), "config"),
        (edit("rollout.max_lag", value=16), "config"),
        (remove("tracked_stats"), "samples"),
        (edit("run_stop", samples_count=16), "samples"),
        (edit("eval_samples", value=26), "samples"),
        (edit("train_samples", value=5), "samples"),
        (figure("step_seconds", 1000), "clock"),
        (figure("verification_seconds", 1000), "clock"),
        (lambda lines: lines.insert(1, lines[0] | {"key": "resumed_from_step", "value": 0}), "resumed"),
        (remove("run_format_version"), "format"),
    ],
)
def test_tampering_is_caught_by_its_rule(events, tmp_path, tamper, rule):
    tamper(events)
    result = checked(events, tmp_path)
    assert not result.passed
    assert rule in [finding.rule for finding in result.findings if finding.is_failure]


def test_the_clock_stops_at_the_passing_update_and_holds_the_evaluations_that_failed(finished_run):
    log = read_log(finished_run[0])
    *failed, passing = log.all("eval_start")
    stop, *_, last_failure, _ = log.first("run_stop"), *log.all("eval_stop")
    assert last_failure.time_ms < stop.time_ms == log.all("weights_update")[-1].time_ms <= passing.time_ms
    assert (len(failed) > 1, stop.time_ms < log.all("eval_stop")[-1].time_ms) == (True, True)


def test_a_finding_names_its_line_and_keeps_text_as_text(events, tmp_path):
    edit("opt_name", value="sgd")(events)
    edit("model.name", value="\x1b[2J\nCheck: PASSED")(events)
    text = checked(events, tmp_path).describe()
    assert f"result.txt:{events.index(find(events, 'opt_name')) + 1}: error [mlperf:opt_name]" in text
    assert "\x1b" not in text
    assert "\nCheck: PASSED" not in text


def test_a_log_cannot_name_a_rule_file_to_run(events, tmp_path):
    (tmp_path / "x_common.yaml").write_text(f"- BEGIN:\n    CODE: open('{tmp_path}/ran', 'w')\n")
    edit("submission_division", value="../" * 30 + f"{tmp_path}/x")(events)
    assert not checked(events, tmp_path).passed
    remove("run_format_version")(events)
    edit("submission_benchmark", value="flux1")(events)  # so that it passes for an official log
    assert not checked(events, tmp_path).passed
    assert not (tmp_path / "ran").exists()


def test_the_command(cli, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean = (finished_run[0] / "result.txt").read_bytes()
    assert cli("check", finished_run[0])[0] == 0
    assert list(tmp_path.iterdir()) == []
    assert cli("check", "missing")[0] == 2
    noisy = b"\xff noise\n" + clean.replace(b":::", b"0: :::").replace(b"\n", b"\r\n")
    for content, status in [(noisy, 0), (b"", 1), (clean[:-30], 1), (b":::MLLOG []", 1), (bytes(range(256)), 1)]:
        (tmp_path / "log.txt").write_bytes(content)
        assert cli("check", "log.txt")[0] == status
