"""All randomness derives from the run's seed and from what it is for, never from a rank or a global generator."""

import hashlib
from dataclasses import dataclass

from reasoning_grpo.records import SampleId

CHOSEN = "seed="  # starts a nonce that the user chose, in the open division


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed: the leading bits of the SHA-256 of the parts, joined by slashes."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def sample_seed(run_seed: int, sample: SampleId) -> int:
    return derive_seed(run_seed, sample.step, sample.group, sample.candidate)


def segment_seed(completion_seed: int, segment: int) -> int:
    """Segment 0 uses the completion's seed, so `segments=1` equals an unsegmented run."""
    return derive_seed(completion_seed, "segment", segment) if segment else completion_seed


def turn_seed(seed_of_segment: int, turn: int) -> int:
    """Turn 0 uses the segment's seed, so an episode begins as a run without an environment would."""
    return derive_seed(seed_of_segment, "turn", turn) if turn else seed_of_segment


def evaluation_step(step: int) -> int:
    """Return the step in the ids of an evaluation's samples, so that they share no seed with a training sample."""
    return -step


def stamp(org: str, platform: str) -> str:
    """Return the ending of a random nonce. The seeds follow from it, so a copy of the runs cannot replace it."""
    return f"-{derive_seed(repr(org), repr(platform)):016x}"


@dataclass(frozen=True)
class SeedPlan:
    """The nonce from which a submission's seeds follow, and a run's place in it. Logs hold it as `seed_draw`."""

    nonce: str
    runs: int
    scored: int
    run: int = 0

    @property
    def seed(self) -> int:
        """The counts are hashed too, so they cannot be changed once a result is known."""
        return derive_seed("submission", self.nonce, self.runs, self.scored, self.run) % 2**31
