"""Running fixed work on ranks of their own, and what its steps add up to."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from reasoning_grpo.config import Config, save_config
from reasoning_grpo.config.schema import SystemConfig
from reasoning_grpo.distributed.sizing import choose_layout
from reasoning_grpo.launch.console import kept_console
from reasoning_grpo.launch.host import require_host
from reasoning_grpo.launch.inputs import Inputs, launch
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.models.files import fetch_model, fetch_model_config, require_room, require_trainable
from reasoning_grpo.runs.figures import speed_figures
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.runs.versions import write_versions
from reasoning_grpo.tuning.fixed_work import PLATFORM, save_problems

FIXED_WORK = "reasoning_grpo.tuning.fixed_work:run_fixed_work"
Step = dict[str, float]


@dataclass(frozen=True)
class Measurement:
    system: SystemConfig
    platform: dict[str, Any]
    steps: list[Step]  # the timed ones

    def means(self) -> Step:
        """A rate is the ratio of the totals, and the peak is the highest."""
        means = {name: fmean(step[name] for step in self.steps) for name in self.steps[0]}
        peak = max(step["peak_memory_gib"] for step in self.steps)
        return means | speed_figures(means, self.system) | {"peak_memory_gib": peak}

    def spread(self, name: str) -> dict[str, float | None]:
        values = [step[name] for step in self.steps]
        return {"min": min(values), "max": max(values), "deviation": stdev(values) if len(values) > 1 else None}


def find_model(config: Config, random_weights: bool) -> Path:
    """Refuses what cannot run, before anything is written."""
    require_host(config.system)
    folder = fetch_model_config(config.model) if random_weights else fetch_model(config.model)
    require_trainable(folder)
    require_room(folder, config.max_sequence_length)
    choose_layout(config.system, folder)
    return folder


def save_random_model(source: Path, destination: Path) -> Path:
    """A config alone, which tells the trainer to draw the weights."""
    settings = AutoConfig.from_pretrained(source)
    for name in ("quantization_config", "auto_map"):
        vars(settings).pop(name, None)
    settings.update({"random_weights": True, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.model_type]]})
    settings.save_pretrained(destination)
    return destination


def measure(config: Config, model_folder: Path, folder: RunFolder, node: Node | None = None) -> Measurement:
    save_problems(folder.data, config)
    save_config(config, folder.config)
    write_versions(folder.versions)
    launch_fixed_work(config, model_folder, folder, node or Node())
    steps = [json.loads(line) for line in folder.metrics.read_bytes().splitlines()[1:]]
    for step in steps:
        step["step_seconds"] -= step["evaluation_seconds"]
        step["evaluation_seconds"] = 0
    return Measurement(config.system, json.loads((folder.path / PLATFORM).read_bytes()), steps)


def launch_fixed_work(config: Config, model_folder: Path, folder: RunFolder, node: Node) -> None:
    with kept_console(folder, node.number, all_to_stderr=True):
        launch(FIXED_WORK, config, folder, Inputs(model_folder, folder.data), node)
