"""Choose the config under which a run is replayed on this host."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from reasoning_grpo.config import Config, changed
from reasoning_grpo.config.loading import read_changes
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.devices import device_type
from reasoning_grpo.environments.classes import is_custom
from reasoning_grpo.errors import BadInput
from reasoning_grpo.files import user_path
from reasoning_grpo.launch.host import require_host
from reasoning_grpo.models.folders import fetch_model_config
from reasoning_grpo.output.log import Log
from reasoning_grpo.tools.findings import printable
from reasoning_grpo.tools.plan.fit import make_plan
from reasoning_grpo.tools.review.audit.run_audit import logged_attempts
from reasoning_grpo.tools.review.replay.claims import trainer_precision
from reasoning_grpo.tools.review.rules.run_rules import logged_config

# The keys that change how sums are rounded, besides the precision. None of them can name code or hold a secret.
LAYOUT_KEYS = ("ranks", "shard_ranks", "expert_ranks", "keep_gathered")
ALL_TRAIN = {"system.rollout_ranks": 0}


def replay_config(log: Log, overrides: Sequence[str]) -> Config:
    """Put the logged recipe on this system, with as many of the run's numerical settings as it can hold."""
    config = plain_config(log, overrides)
    if config.loss.has_custom_objective and "loss.objective" not in _changes(config, overrides):
        raise BadInput(
            f"The run's objective is {config.loss.objective}, which is code to run.",
            f"If you trust it, put it on PYTHONPATH and add loss.objective={config.loss.objective}.",
            key="loss.objective",
        )
    if not config.system.has_custom_trainer:
        for settings in _numerical_settings(log, config.system):
            try:
                candidate = changed(config, settings | _changes(config, overrides) | ALL_TRAIN)
                require_host(candidate.system)
                if not make_plan(candidate, fetch_model_config(candidate.model)).shortfall:
                    return candidate
            except BadInput:
                continue
    return config


def plain_config(log: Log, overrides: Sequence[str]) -> Config:
    """Return the logged recipe with the reviewer's system keys. The run's own can name code or hold a secret."""
    config = logged_config(log)
    changes = _changes(config, overrides)
    if is_custom(name := config.environment.name) and "environment.name" not in changes:
        raise BadInput(
            f"The run's environment is {name}, which is code to run.",
            f"If you trust it, put it on PYTHONPATH and add --environment {name}.",
            key="environment.name",
        )
    model_path = user_path(config.model.name)  # a package writes a home folder as ~
    model_moved = model_path.is_absolute() and not model_path.is_dir()
    for key in changes:
        is_of_this_host = key.startswith(("system.", "submission.", "output_dir", "format_", "environment.name"))
        is_trusted_objective = key == "loss.objective" and changes[key] == config.loss.objective
        if not (is_of_this_host or is_trusted_objective or (model_moved and key == "model.name")):
            raise BadInput(f"{key} comes from the run's log. `replay` takes only system keys.")
    if model_moved and "model.name" not in changes:
        raise BadInput(f"The run's model was in {printable(config.model.name)}. Give its folder here with model.name=.")
    defaults = {f"system.{name}": value for name, value in SystemConfig(precision=trainer_precision(log))}
    if device_type(SystemConfig()) == "cpu" or changes.get("system.device") == "cpu":
        defaults["system.engine"] = "transformers"  # vLLM's CPU build has other random numbers
    dither = {"optimizer.dither": first_attempt(log).value("optimizer.dither") is True}
    as_new_job = {"division": "open", "resume": False, "output_dir": None}
    return changed(config, defaults | dither | as_new_job | changes | ALL_TRAIN)


def _changes(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """Read the reviewer's keys. Code that they name serves only the runs that need it, so one review serves any."""
    changes = read_changes(overrides)
    if not (is_custom(config.environment.name) and is_custom(changes.get("environment.name"))):
        changes.pop("environment.name", None)
    if ":" in str(named := changes.get("loss.objective")) and named != config.loss.objective:
        del changes["loss.objective"]
    return changes


def first_attempt(log: Log) -> Log:
    """Return the log of the attempt that read the initial checkpoint."""
    return logged_attempts(log)[-1][0]


def _numerical_settings(log: Log, here: SystemConfig) -> Iterator[dict[str, Any]]:
    """Yield the run's settings with its layout, and then without."""
    run, on_cpu = logged_config(log).system, device_type(here) == "cpu"
    batching = {
        "system.micro_batch_tokens": run.micro_batch(on_cpu=log.value("device") == "cpu"),
        "system.skip_zero_advantage": run.skip_zero_advantage,
        "system.activation_checkpointing": run.activation_checkpointing,
    }
    layout = {f"system.{name}": getattr(run, name) for name in LAYOUT_KEYS} | {"system.ranks": run.training_ranks}
    if not on_cpu or run.training_ranks <= (os.cpu_count() or 1):  # `require_host` counts accelerators
        yield batching | layout
    yield batching
