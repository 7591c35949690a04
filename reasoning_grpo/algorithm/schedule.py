"""Which version of the weights generates which tokens. It follows from three numbers, and never from timing.

By default (no lag, one segment) training is on-policy: version n − 1 generates all of step n. `max_lag` is the
off-policy lag, in steps. With several `segments`, completions are partial rollouts, generated one segment per wave.
A wave begins one step's completions, and extends the unfinished ones of earlier steps. With 3 segments and a lag of
2, these versions generate the segments:

               segment 0   segment 1   segment 2
    step 4         1           2           3          step 4 then trains version 3 into version 4
    step 5         2           3           4
    step 6         3           4           5

So version 3's wave ends step 4's completions, continues step 5's and begins step 6's.
"""

from dataclasses import dataclass

Wave = dict[int, int]  # the segment that each step's completions get, oldest step first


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
        """The most tokens in one segment."""
        return -(-self.max_new_tokens // self.segments)

    @property
    def overlaps_training(self) -> bool:
        """Whether a step needs nothing from the newest wave, so that this wave can run during its update."""
        return self.segments <= self.max_lag

    def version(self, step: int, segment: int = 0) -> int:
        """Return the version of the weights that generates this segment. Version n is the model after n steps."""
        return max(0, step - 1 - self.max_lag + segment)

    def versions(self, step: int, length: int) -> list[tuple[int, int]]:
        """Return (version, number of tokens) for each segment of a completion of this length."""
        starts = range(0, length, self.segment_tokens)
        return [
            (self.version(step, segment), min(self.segment_tokens, length - start))
            for segment, start in enumerate(starts)
        ]

    def waves(self, version: int) -> list[Wave]:
        """Return the waves that this version generates: one, except that version 0 also fills the pipeline."""
        newest = version + 1 + self.max_lag
        started = [newest] if version else range(1, newest + 1)
        return [{step - segment: segment for segment in reversed(range(min(self.segments, step)))} for step in started]
