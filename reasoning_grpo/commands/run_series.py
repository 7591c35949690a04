"""One run of a series, such as a submission: kept if it has finished, and otherwise made from its start."""

from reasoning_grpo.commands.run import InSeries, run
from reasoning_grpo.compliance.run_sets import attempt_folder, interrupted_attempts
from reasoning_grpo.config import Config, changed
from reasoning_grpo.errors import Interrupted, RunFailed
from reasoning_grpo.launch import resuming
from reasoning_grpo.launch.inputs import Inputs, resolved
from reasoning_grpo.launch.nodes import Node
from reasoning_grpo.runs.folder import RunFolder
from reasoning_grpo.seeds import SeedDraw


def in_folder(config: Config, folder: RunFolder) -> Config:
    return changed(config, {"output_dir": str(folder.path), "resume": False})


def require_same_work(config: Config, inputs: Inputs, folder: RunFolder) -> None:
    for one in (folder, *interrupted_attempts(folder)):
        if one.is_set_up:
            earlier = resuming.earlier_config(one)
            resuming.require_same_recipe(resolved(changed(config, {"seed": earlier.seed})), earlier, one)
            resuming.require_same_data(inputs.data, one)


def make_run(
    config: Config, config_filename: str, folder: RunFolder, node: Node, advice: str, draw: SeedDraw | None = None
) -> None:
    """From the start, since a resumed run has no time. It keeps its seed, so that breaking off gains nothing."""
    attempts = interrupted_attempts(folder)
    if folder.path.exists():
        attempts.append(attempt_folder(folder, len(attempts) + 1))
        attempts[-1].path.parent.mkdir(exist_ok=True)
        folder.path.rename(attempts[-1].path)
        print(f"It was interrupted, and starts again. That attempt stays in {attempts[-1].path}.", flush=True)
    seed = next((resuming.earlier_config(one).seed for one in attempts if one.is_set_up), None)
    try:
        run(
            changed(in_folder(config, folder), {"seed": draw.seed if draw else seed}),
            config_filename,
            node,
            InSeries(len(attempts), draw),
        )
    except RunFailed as error:
        if isinstance(error, Interrupted):
            error.fix = ""  # a run of a series is never resumed by itself
        error.add_detail(advice)
        raise
