"""Say what a review established about a result, and what it took on trust."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from reasoning_grpo.tools.findings import CheckResult

PLAIN_TESTS = {"manifest": "manifest", "check": "rules", "audit": "audit", "RCP test": "RCP test", "power": "power"}


@dataclass(frozen=True)
class Assurance:
    verified: list[str] = field(default_factory=list)  # the tests that passed, for results.csv
    # Each maps a subject, such as "accuracy", to a sentence for the public.
    confirmed: dict[str, str] = field(default_factory=dict)
    trusted: dict[str, str] = field(default_factory=dict)


def assurance_of(tests: Sequence[CheckResult], runs: int) -> Assurance:
    """A test that was skipped, or failed for any run, establishes nothing."""
    failed, passed = {test.test for test in tests if not test.passed}, dict[str, list[CheckResult]]()
    for test in tests:
        if test.status == "passed" and test.test not in failed:
            passed.setdefault(test.test, []).append(test)
    assurance = Assurance(list(_verified(passed, runs)))
    for subject, is_confirmed, sentence in _statements(passed):
        (assurance.confirmed if is_confirmed else assurance.trusted)[subject] = sentence
    return assurance


def _totals(passed: dict[str, list[CheckResult]], name: str) -> Counter[str]:
    return sum((Counter(test.counts) for test in passed.get(name, [])), Counter())


def _evidence(replays: list[CheckResult]) -> str:
    kinds = {test.evidence for test in replays}
    return kinds.pop() if len(kinds) == 1 else "seeds and statistics"


def _verified(passed: dict[str, list[CheckResult]], runs: int) -> Iterator[str]:
    yield from (words for name, words in PLAIN_TESTS.items() if name in passed)
    if "source" in passed:
        differing = _totals(passed, "source")["differing files"]
        files = f"{differing} {'file differs' if differing == 1 else 'files differ'}"
        yield f"source ({files})" if differing else "source (this release's)"
    if weights := passed.get("weights"):
        yield f"weights ({len(weights)} of {runs} runs)"
    if replays := passed.get("replay"):
        totals = _totals(passed, "replay")
        steps = f"{totals['confirmed']} of {totals['steps']} steps confirmed, {totals['undecided']} undecided"
        yield f"replay ({steps}; draws tested by {_evidence(replays)})"
    if outcome := _totals(passed, "outcome"):
        yield f"accuracy ({outcome['confirmed']} of {outcome['passing']} runs)"


def _statements(passed: dict[str, list[CheckResult]]) -> Iterator[tuple[str, bool, str]]:
    if "audit" in passed:
        yield "grading", True, "The recorded completions were graded again, and give the logged rewards and accuracy."
    else:
        yield "grading", False, "No recorded completion was graded again."

    outcome, replay = _totals(passed, "outcome"), _totals(passed, "replay")
    if outcome["passing"] and outcome["confirmed"] == outcome["passing"]:
        sentence = "The reviewer ran each trained model, and it reaches the target within one evaluation's noise."
        yield "accuracy", True, sentence
    else:
        yield "accuracy", False, "The reviewer has not seen every trained model reach the target."

    if replay["confirmed"]:
        sentence = (
            f"The reviewer trained the model again through {replay['confirmed']} of the {replay['steps']} steps. It "
            f"generated {replay['regenerated']:,} of their completions again, and found the same rewards and lengths."
        )
        yield "training" if replay["confirmed"] == replay["steps"] else "early training", True, sentence
    if not replay["confirmed"]:
        yield "training", False, "Nothing shows that the model wrote the training records, or learned from them."
    elif unconfirmed := replay["steps"] - replay["confirmed"]:
        yield "later training", False, f"{unconfirmed} of the {replay['steps']} steps could not be confirmed."
    if replay["confirmed"] and _evidence(passed["replay"]) != "seeds":
        sentence = "The engine has its own random numbers, so a few completions could have been picked unnoticed."
        yield "single completions", False, sentence

    if "weights" in passed and replay["own weights"] == len(passed["weights"]):
        yield "origin of the weights", True, "The weights that were handed in are those that this training gives."
    elif "weights" in passed:
        yield "origin of the weights", False, "The weights that were handed in could be from other training."
    if "power" in passed:
        yield "power meter", False, "The energy follows from the submitter's own readings."
    possible = ", though the stated hardware could do this work in them" if "work" in passed else ""
    yield "clock", False, f"The times are the submitter's{possible}. Only a rerun can confirm them."
