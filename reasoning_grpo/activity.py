"""What this rank is doing. The work on the clock notes it here, and launch/pulse.py passes it on."""

SAVING, LOADING = "saving a checkpoint", "loading a checkpoint"

phase = "start-up"
signs_of_work = 0
# A wait for a GPU spins, so there a rank's own processor time proves nothing.
spins_while_waiting = False


def still_working() -> None:
    """For work that no other sign would show, such as a long wait for another machine."""
    global signs_of_work
    signs_of_work += 1
