"""Review generates completions again, and no number that a submitter writes can talk it out of what it finds."""

import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from reasoning_grpo.config.rules import PRECISIONS
from reasoning_grpo.output.token_records import FORMAT
from reasoning_grpo.tools.review.confirmation import combined_p_value
from reasoning_grpo.tools.review.replay import limits
from reasoning_grpo.tools.review.replay.outcomes import Comparison
from tests.replay import forgeries
from tests.tampering import declare, rewrite_steps

SAMPLED, EVERY_CANDIDATE = "eval.samples=8", "selection.min_candidates=null"
FORGERIES = {
    "measured_accuracy": (forgeries.SolvingTheEvaluation, [SAMPLED]),
    "greedy_shortfall": (forgeries.SolvingTheEvaluation, []),
    "measured_reward": (forgeries.WritingInHalfOfStep1, [EVERY_CANDIDATE]),
    "measured_length": (forgeries.Shortening, [EVERY_CANDIDATE]),
    "candidate_order": (forgeries.ShortestFirst, [EVERY_CANDIDATE]),
}


def bend(run, chance):
    """Misreport some log-probs and gradient norms, by a little or a lot, and declare other precisions."""
    for path in run.glob("*_tokens/*"):
        arrays = {name: np.array(array) for name, array in load_file(path).items()}
        if "logprobs" in arrays and chance.random() < 0.7:
            share, error = chance.choice([0.001, 0.05, 1]), chance.choice([0.003, 0.1, 15])
            arrays["logprobs"] -= error * np.array([chance.random() < share for _ in arrays["logprobs"]], np.float32)
            save_file(arrays, path, FORMAT)
    factors = {step: chance.choice([1, 1, 1.002, 1.2, 5]) for step in range(1, 9)}
    rewrite_steps(run, lambda step, metrics: metrics.update(grad_norm=metrics["grad_norm"] * factors[step]))
    precision = chance.choice(["fp32", "bfloat16"])
    declare(run, "system.precision", precision)
    for key in PRECISIONS:
        declare(run, key, precision)
    if chance.random() < 0.5:
        declare(run, "lowest_numerical_precision_in_attn", "fp8")


@pytest.mark.slow
@pytest.mark.parametrize("rule", FORGERIES)
def test_a_forgery_fails_whatever_numbers_its_submitter_writes(make_run, verdict, monkeypatch, tmp_path, rule):
    monkeypatch.setenv("SAVING", "0.2")
    forger, settings = FORGERIES[rule]
    run = make_run(*settings, forger=forger, steps=2, hidden=False)
    declare(run, "follows_sampling_rule", False)
    false_step, rules = verdict(run)
    assert rule in rules
    for seed in range(2):
        bend(bent := shutil.copytree(run, tmp_path / f"bent_{seed}"), random.Random(f"{rule}{seed}"))
        step, rules = verdict(bent)
        assert (step in range(1, false_step + 1), "platform" in rules) == (True, False), rules


@pytest.mark.slow
@pytest.mark.parametrize("engine", [None, forgeries.OtherRandomNumbers])
def test_an_honest_accuracy_is_confirmed_with_any_random_numbers(make_run, replayed, engine):
    run = make_run(SAMPLED, "eval.target=0.5", forger=engine, steps=40, hidden=False)
    reply = replayed(run)
    assert (reply["confirmed"], reply["accuracy"]["is_confirmed"], reply["regenerated"] > 0) == (True, True, True)
    assert (reply["evidence"], reply["accuracy"]["measured"] == reply["accuracy"]["logged"]) == (
        ("statistics", False) if engine else ("seeds", True)
    )
    assert replayed(run, f"--seed={reply['seed']}") == reply


def evaluations(generator, gain):
    """Compare two independent evaluations of 512 problems, of which the logged one is better by `gain`."""
    logged, measured = (generator.binomial(1, rate, 512).tolist() for rate in (0.6 + gain, 0.6))
    return Comparison.of(logged, measured).p_above(limits.ACCURACY_SLACK * 512)


def test_honest_results_pass_and_a_gain_that_hides_in_each_run_shows_in_all_together():
    generator = np.random.default_rng(0)
    honest = [combined_p_value([evaluations(generator, 0) for _ in range(5)]) for _ in range(500)]
    assert min(honest) > limits.IMPLAUSIBLE_RESULT
    p_values = [evaluations(generator, 0.09) for _ in range(5)]
    assert min(p_values) > limits.IMPLAUSIBLE
    assert combined_p_value(p_values) < limits.IMPLAUSIBLE_RESULT


def test_shared_seeds_sharpen_the_comparison():
    measured = [1] * 300 + [0] * 212
    logged = [1] * 340 + [0] * 172
    paired, unpaired = Comparison.of(logged, measured), Comparison.of(logged, measured[::-1])
    assert paired.p_above(5) < limits.IMPLAUSIBLE < unpaired.p_above(5)
