"""Test whether the stated hardware could do a run's recorded work in its logged time.

The work is counted from the records and the reviewer's copy of the model's config. No logged speed or peak enters.
"""

import re
from dataclasses import dataclass
from typing import Self

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.families import Settings, family_of
from reasoning_grpo.models.folders import local_model_config, model_settings
from reasoning_grpo.output.log import Log, logged_config, number
from reasoning_grpo.output.rows import GroupRow, UnreadableRecord, read_rows
from reasoning_grpo.output.token_records import read_lengths
from reasoning_grpo.records import Verdict
from reasoning_grpo.tools.findings import CheckResult, Finding, skipped
from reasoning_grpo.tools.review.rules.system_description import read_description
from reasoning_grpo.tools.review.run_sets import RunSet, records_of

# TFLOP/s that no training step sustains, in any allowed precision. The first pattern that fits the name applies.
CORE_TFLOPS = {
    "EPYC|Ryzen|Threadripper": 0.64,  # two 512-bit units in bfloat16, at 5 GHz
    "": 2.0,  # it may have a matrix unit, such as AMX
}
ACCELERATOR_TFLOPS = {
    r"\b(T4|V100S?|A10G?|L4)\b": 300.0,
    r"\b(A100|A800|L40S?|MI250X?)\b": 800.0,
    r"\b(G?H100|G?H200|H800|MI300X)\b": 3000.0,
    "": 20_000.0,
}


@dataclass(frozen=True)
class ForwardCost:
    """At least so many multiply-adds. `ModelShape` counts them exactly, but it needs torch."""

    per_token: int
    per_pair: int  # of a token and one that it attends to

    @classmethod
    def of(cls, settings: Settings) -> Self:
        family, hidden = family_of(settings["model_type"]), int(settings["hidden_size"])
        layers, heads = int(settings["num_hidden_layers"]), int(settings["num_attention_heads"])
        head_size = int(settings.get("v_head_dim") or settings.get("head_dim") or hidden // heads)
        attention = heads * head_size  # the output projection
        if not family.has_latent_attention:
            attention += (heads + 2 * int(settings.get("num_key_value_heads") or 1)) * head_size
        inner = int(settings["intermediate_size"])
        if experts := family.experts:
            active = int(settings["num_experts_per_tok"]) + int(settings.get(experts.shared_count_key or "") or 0)
            inner = active * int(settings[experts.width_key])
        return cls(
            hidden * (layers * (attention + 3 * inner) + int(settings["vocab_size"])), layers * 2 * heads * head_size
        )

    def flops(self, lengths: list[int]) -> int:
        """Count one forward pass over completions, without their prompts. A last token is only predicted."""
        return sum((length - 1) * (2 * self.per_token + length * self.per_pair) for length in lengths)


def check_work(runs: RunSet) -> CheckResult:
    """Test a submission whose audits have passed."""
    assert runs.folder and runs.description
    config = logged_config(runs.logs[0])
    if not (cost := _known_cost(config)):
        return skipped("work", runs.folder, "The model's size is unknown here. Get it with `prepare --model-only`.")
    limit, hardware = _hardware_limit(runs.logs[0], read_description(runs.description))
    findings, highest = [], 0.0
    for log in runs.logs:
        if log.first("resumed_from_step"):  # it has no time to target
            continue
        try:
            generating, training = _recorded_flops(log, config, cost)
        except UnreadableRecord as error:
            findings.append(Finding("records", str(error), file=error.path))
            continue
        training_seconds = sum(number(step.value.get("training_seconds")) or 0 for step in log.all("tracked_stats"))
        parts = {"run": (generating + training, log.seconds or 0), "training": (training, training_seconds)}
        for part, (flops, seconds) in parts.items():
            highest = max(highest, tflops := flops / 1e12 / max(seconds, 1e-9))
            if tflops > limit:
                message = (
                    f"The {part} took {seconds:.3g} s for {flops / 1e12:.3g} TFLOP of recorded work, "
                    f"but {hardware} cannot do over {limit:,g} TFLOP/s."
                )
                findings.append(Finding("work", message, file=log.path))
    summary = f"up to {highest:.2g} TFLOP/s, where {hardware} may do {limit:,g}"
    return CheckResult(runs.folder, findings, "work", summary)


def _known_cost(config: Config) -> ForwardCost | None:
    try:
        folder = local_model_config(config.model)
        return ForwardCost.of(model_settings(folder)) if folder else None
    except (BadInput, OSError, LookupError, TypeError, ValueError):  # the log may name any folder
        return None


def _recorded_flops(log: Log, config: Config, cost: ForwardCost) -> tuple[int, int]:
    """Return the FLOPs of generation and of training. The last evaluation may be off the clock."""
    run, generating, training = records_of(log), 0, 0
    for event in log.all("eval_accuracy")[:-1]:
        generating += cost.flops(read_lengths(run.evaluation_tokens(event.metadata["step"])))
    for step in (event.metadata["step"] for event in log.all("tracked_stats")):
        groups = [group for _, group in read_rows(run.rollouts(step), GroupRow)]
        recorded = iter(read_lengths(run.rollout_tokens(step)))
        for group in groups:
            lengths = [max(length, next(recorded, 0)) for length in group.lengths]
            trained = [
                lengths[index]
                for index, advantage in zip(group.chosen, group.advantages, strict=True)
                if advantage and not (config.loss.mask_truncated and group.verdicts[index] is Verdict.TRUNCATED)
            ]
            generating += cost.flops(lengths)
            training += 3 * cost.flops(trained)
    return generating, training


def _hardware_limit(log: Log, description: dict[str, str]) -> tuple[float, str]:
    """Return the most TFLOP/s of all the stated hardware, and its name."""
    system, device = logged_config(log).system, str(log.value("device"))

    def count(field: str) -> int:
        stated = re.search(r"\d{1,4}", description.get(field, ""))
        return max(int(stated[0]), 1) if stated else 1  # so that leaving it out gains nothing

    cores = system.nodes * count("host_processors_per_node") * count("host_processor_core_count")
    parts = {f"{cores} CPU cores": cores * _limit_of(description.get("host_processor_model_name", ""), CORE_TFLOPS)}
    if device != "cpu":
        parts[f"{system.ranks} × {device}"] = system.ranks * _limit_of(device, ACCELERATOR_TFLOPS)
    if system.engine_devices:
        parts[f"{system.engine_devices} engine devices"] = system.engine_devices * ACCELERATOR_TFLOPS[""]
    return sum(parts.values()), " and ".join(parts)


def _limit_of(name: str, limits: dict[str, float]) -> float:
    return next(limit for pattern, limit in limits.items() if re.search(pattern, name, re.IGNORECASE))
