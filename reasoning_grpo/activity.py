"""What this rank is doing. The timed work notes it here, and the rank's heartbeat reports it to the watchdog."""

from typing import Literal, get_args

# The parts into which a step's time is divided. A disaggregated trainer is `waiting` for the rollout workers.
Phase = Literal["generation", "verification", "selection", "training", "weight_sync", "evaluation", "waiting"]
PHASES: tuple[Phase, ...] = get_args(Phase)
ROLLOUT_PHASES = PHASES[:3]
SAVING, LOADING = "saving a checkpoint", "loading a checkpoint"

phase = "start-up"
signs_of_work = 0
# A wait for a GPU spins, so there a rank's CPU time is no sign of progress.
spins_while_waiting = False


def still_working() -> None:
    """Tell the watchdog of progress that it cannot see, such as a long wait for another machine."""
    global signs_of_work
    signs_of_work += 1
