"""All randomness derives from what is being drawn, never from a rank or a global generator."""

import hashlib
from dataclasses import dataclass


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed: the leading bits of the SHA-256 of the parts, joined by slashes."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def evaluation_step(step: int) -> int:
    """Stands for the step in the seeds of its evaluation, so that they are no training answer's."""
    return -step


def segment_seed(answer_seed: int, segment: int) -> int:
    """The first segment has the answer's own, so an answer in one segment is an answer without any."""
    return derive_seed(answer_seed, "segment", segment) if segment else answer_seed


@dataclass(frozen=True)
class SeedDraw:
    """The one random text from which a submission's seeds follow, and a run's place in that submission."""

    draw: str
    runs: int
    scored: int
    run: int = 0

    @property
    def seed(self) -> int:
        """The counts are hashed too, so they cannot be changed once a result is known."""
        return derive_seed("submission", self.draw, self.runs, self.scored, self.run) % 2**31
