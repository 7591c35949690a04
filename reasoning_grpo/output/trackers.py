"""Send each step's metrics to TensorBoard or Weights & Biases, through accelerate's trackers."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.output.folder import RunFolder


class Trackers:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._live = {name: _start(name, config, folder) for name in dict.fromkeys(config.system.trackers)}

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._tell_each(lambda tracker: tracker.log(metrics, step=step))

    def finish(self) -> None:
        self._tell_each(lambda tracker: tracker.finish())

    def _tell_each(self, tell: Callable[[Any], None]) -> None:
        for name, tracker in list(self._live.items()):
            try:
                tell(tracker)
            except Exception as error:  # a dashboard is not worth a run
                print(f"Warning: {name} failed ({error}). The run goes on without it.", file=sys.stderr)
                del self._live[name]


def _start(name: str, config: Config, folder: RunFolder) -> Any:
    from accelerate import PartialState, tracking
    from accelerate.utils import patch_environment

    # Its trackers need its state. It must take this rank for a lone process, or it would set up a job of its own.
    with patch_environment(local_rank=-1, world_size=1, pmi_size=1, ompi_comm_world_size=1, mv2_comm_world_size=1):
        PartialState(cpu=True)
    if name == "tensorboard":
        tracker = tracking.TensorBoardTracker("tensorboard", folder.path)
    else:
        tracker = tracking.WandBTracker(
            os.environ.get("WANDB_PROJECT", "reasoning-grpo"), name=folder.path.name, dir=folder.path
        )
    settings = {
        key: value if isinstance(value, str | int | float) else json.dumps(value)
        for key, value in config.values().items()
    }
    try:
        tracker.start()
        tracker.store_init_configuration(settings)
    except Exception as error:  # each package raises its own kinds
        reason = first_line(error)
        fix = "Run `wandb login`, or set WANDB_MODE=offline" if name == "wandb" else "Check its installation"
        raise BadInput(f"system.trackers: {name} did not start ({reason}). {fix}.") from error
    return tracker
