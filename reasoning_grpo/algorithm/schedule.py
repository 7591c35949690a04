"""Which weights generate which tokens. It follows from three numbers, and never from timing.

An answer is generated a segment at a time. A round starts one step's answers, and gives every unfinished answer of the
steps before one more segment. With 3 segments and a lag of 2, these versions of the weights make the segments:

               segment 0   segment 1   segment 2
    step 4         1           2           3          step 4 then trains version 3 into version 4
    step 5         2           3           4
    step 6         3           4           5

So version 3's round ends step 4's answers, continues step 5's and starts step 6's.
"""

from dataclasses import dataclass

Round = dict[int, int]  # the segment that each step's answers get, oldest step first


@dataclass(frozen=True)
class Schedule:
    max_lag: int
    segments: int
    max_new_tokens: int

    def __post_init__(self) -> None:
        if not 1 <= self.segments <= self.max_lag + 1:
            raise ValueError(f"segments must be from 1 to max_lag + 1, which is {self.max_lag + 1}")

    @property
    def segment_tokens(self) -> int:
        """The most in one segment."""
        return -(-self.max_new_tokens // self.segments)

    @property
    def overlaps_training(self) -> bool:
        """No step needs the last round before its update, so separate workers can make it during that update."""
        return self.segments <= self.max_lag

    def version(self, step: int, segment: int = 0) -> int:
        """That of the weights which generate the segment. Version n is the model after n steps."""
        return max(0, step - 1 - self.max_lag + segment)

    def versions(self, step: int, length: int) -> list[tuple[int, int]]:
        """The version and the number of tokens of each segment of an answer."""
        starts = range(0, length, self.segment_tokens)
        return [
            (self.version(step, segment), min(self.segment_tokens, length - start))
            for segment, start in enumerate(starts)
        ]

    def rounds(self, version: int) -> list[Round]:
        """One, except that the starting weights also stand in for the versions before them."""
        newest = version + 1 + self.max_lag
        started = [newest] if version else range(1, newest + 1)
        return [{step - segment: segment for segment in reversed(range(min(self.segments, step)))} for step in started]
