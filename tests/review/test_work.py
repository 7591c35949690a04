"""Work that the stated hardware cannot do in the logged time."""

import json
import shutil

import pytest

from reasoning_grpo.config.definitions import CONFIGS
from reasoning_grpo.models.folders import model_settings
from reasoning_grpo.output.log import logged_config, read_log
from reasoning_grpo.output.metrics import speed_metrics
from reasoning_grpo.tools.review.audit.work import ForwardCost, check_work
from reasoning_grpo.tools.review.run_sets import find_run_sets
from tests.tampering import rewrite, rewrite_steps, set_event


@pytest.fixture
def results(stored):
    """The stored `puzzle` submission, as it was before it was packaged."""
    root = stored("release 4 package")
    (root / "manifest.json").unlink()
    for folder in list(root.glob("results/*/*/run_*/passing_weights")):
        shutil.rmtree(folder)
    describe(results := root / "results/cpu/puzzle")
    return results


def describe(results, **changes):
    fields = json.loads((path := results.parents[2] / "systems/cpu.json").read_text())
    fields.pop("package_manifest", None)
    path.write_text(json.dumps(fields | changes))


def speed_up(run, factor, **claims):
    """Divide every time, and keep all that follows from the times consistent."""
    log = read_log(run)
    start, system = log.first("run_start").time_ms, logged_config(log).system

    def scale_step(step, metrics):
        metrics |= {name: value / factor for name, value in metrics.items() if name.endswith("_seconds")} | claims
        metrics |= speed_metrics(metrics, system)

    def scale_events(events):
        for event in events:
            event["time_ms"] = round(start + (event["time_ms"] - start) / factor)

    rewrite_steps(run, scale_step)
    rewrite(run / "result.txt", scale_events)


@pytest.mark.slow
def test_a_divided_clock_fails_whatever_speed_the_log_claims(review, results):
    assert "work" in review(results)["passed"]
    speed_up(results / "run_1", 100, matmul_tflops=1e4, training_flops=1)
    failed = review(results)["failed"]
    assert (set(failed), "2 CPU cores" in failed["work"][0]) == ({"work", "score"}, True)


def test_the_limit_is_that_of_the_stated_hardware(results):
    def passes():
        return check_work(*find_run_sets([results])).passed

    speed_up(run := results / "run_0", 10)
    assert passes()  # the limit is a peak, so it cannot replace a rerun
    speed_up(run, 100)
    rewrite_steps(run, lambda step, metrics: metrics.update(training_seconds=1e6))
    assert not passes()  # by the whole run's time
    describe(results, host_processor_core_count="N/A")
    assert not passes()
    describe(results, host_processor_core_count="96 per socket")
    assert passes()
    describe(results, host_processor_core_count="2")
    set_event(run / "result.txt", "device", value="NVIDIA H100 80GB HBM3")
    assert passes()


@pytest.mark.parametrize("name", sorted(path.relative_to(CONFIGS).as_posix() for path in CONFIGS.glob("models/*/*")))
def test_the_count_is_at_most_the_exact_one_and_not_far_below(name):
    from reasoning_grpo.models.shape import model_shape

    counted = 3 * ForwardCost.of(model_settings(CONFIGS / name)).flops([300, 40])
    assert 0.8 < counted / model_shape(CONFIGS / name).training_flops(1, [300, 40]) <= 1


@pytest.mark.slow
def test_the_rcp_test_says_where_it_cannot_fail(review, results):
    assert "cannot fail" in review(results)["passed"]["RCP test"][0]
