"""Each step's figures must all be there, and those that follow from others must do so."""

import math
from collections.abc import Iterator

from reasoning_grpo.config import Config
from reasoning_grpo.runtime.output.log import Event, Log
from reasoning_grpo.runtime.output.metrics import LENGTH_PERCENTILES, speed_metrics
from reasoning_grpo.tools.findings import Finding

PHASES = ("generation", "verification", "selection", "training", "weight_sync", "evaluation", "waiting")
# By the version of the rules that brought them.
FIGURES = {
    1: [
        *(f"{phase}_seconds" for phase in (*PHASES, "step")),
        *("reward", "candidates", "completion_length", "groups_kept", "groups_dropped", "groups_rescued"),
        *("cut_off", "verifier_timeouts", "verifier_faults", "loss_tokens", "skipped_samples", "micro_batches"),
        *("loss", "grad_norm", "learning_rate", "logprob_gap"),
    ],
    2: [
        *("generated_tokens", "trained_tokens", "training_flops", "matmul_tflops", "engine_seconds"),
        *("entropy", "sampling_kl", "clip_fraction", "compilations", "peak_memory_gib"),
    ],
    3: [*LENGTH_PERCENTILES, "slot_use", "straggler_seconds"],
}


def figure_findings(log: Log, config: Config, version: int) -> Iterator[Finding]:
    required = [name for since, names in FIGURES.items() if since <= version for name in names]
    for event in log.all("tracked_stats"):
        figures = event.value if isinstance(event.value, dict) else {}
        if missing := [name for name in required if not _is_figure(name, figures.get(name))]:
            yield Finding("figures", f"This step has no usable number for {', '.join(missing)}.", event.line)
            return
        for name, due in _derived(event, config, version).items():
            if not (_is_figure(name, figures.get(name)) and math.isclose(figures[name], due)):
                message = f"{name} is {figures.get(name)!r}, but the config and the other figures give {due!r}."
                yield Finding("figures", message, event.line)
                return


def _is_figure(name: str, value: object) -> bool:
    lowest = 0 if name.endswith("_seconds") else -1e30
    return isinstance(value, int | float) and not isinstance(value, bool) and lowest <= value < 1e30


def _derived(event: Event, config: Config, version: int) -> dict[str, float]:
    step, figures = event.metadata.get("step"), {}
    if type(step) is int and 0 < step < 2**63:
        figures["learning_rate"] = config.optimizer.rate_at(step)
    if version >= 3:
        stated = {name: value for name, value in event.value.items() if _is_figure(name, value)}
        try:
            figures |= speed_metrics(stated, config.system)
        except ZeroDivisionError:
            figures["tokens_per_second_per_device"] = math.inf
    return figures
