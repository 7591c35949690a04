"""The versions of the rules. A run is always judged by those that it ran under.

A new fixed key, grading contract or format of the log needs a new version, and so does a change to a benchmark's file.
The files as they were then go to configs/earlier_rules/VERSION/.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    grading_contract: int
    run_format: int
    is_strict: bool = True  # with seed draws, ranges, a true system description, and an RCP test by the count of runs
    max_lag: int = 15
    stops_at_update: bool = True  # run_stop is the time of the passing weights' last update


RULES = {
    1: Rules(grading_contract=1, run_format=1, is_strict=False, max_lag=1, stops_at_update=False),
    2: Rules(grading_contract=2, run_format=1, max_lag=1, stops_at_update=False),
    3: Rules(grading_contract=3, run_format=1),
}
RULES_VERSION = max(RULES)
