"""Find what would make a submission fail review, before its first run."""

from collections.abc import Iterator
from pathlib import Path

from reasoning_grpo.config import Config
from reasoning_grpo.config.rules import RULES, RULES_VERSION
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import can_evict
from reasoning_grpo.output.source import custom_source
from reasoning_grpo.tools.review.packages.privacy import require_no_home, require_no_secret, require_no_variable
from reasoning_grpo.tools.review.rules.system_description import TO_FILL, read_description
from reasoning_grpo.tools.review.run_sets import MIN_RUNS
from reasoning_grpo.tools.review.scoring.references import references_of


def require_eligible(config: Config, runs: int, root: Path | None) -> None:
    """Refuse a closed submission of this many scored runs that could not pass. `root` may hold earlier ones."""
    if config.division != "closed":
        return
    for name, content in custom_source(config).items():
        require_no_variable(name, content)
        require_no_home(name, content)
        require_no_secret(name, content)
    if found := [*_rule_obstacles(config, runs), *(_description_obstacles(config, root) if root else ())]:
        raise BadInput(f"This submission could not pass review. {' '.join(found)}", "For a trial, add division=open.")


def _rule_obstacles(config: Config, runs: int) -> Iterator[str]:
    if runs < MIN_RUNS:
        yield f"It needs --runs {MIN_RUNS} or more."
    if not can_evict():
        yield "This operating system cannot evict files from its caches, so use Linux."
    if (first := config.next_evaluation(after=0)) > config.max_steps:
        yield f"The first evaluation follows step {first}, so raise max_steps from {config.max_steps}."
    elif references := references_of(config.benchmark, RULES[RULES_VERSION]):
        from reasoning_grpo.tools.review.scoring.convergence import judge_convergence  # scipy is slow to import

        runs, batch_size = max(runs, MIN_RUNS), config.samples_per_step
        last = next(step for step in range(config.max_steps, 0, -1) if config.evaluation_scheduled(step))
        slowest = judge_convergence(references, batch_size, [last * batch_size] * runs, runs)
        if slowest.reference_mean is None:
            yield f"The RCP test has no reference at a batch of {batch_size} or more, so lower prompts_per_step."
        elif not slowest.passed:
            yield f"Any run that ends within max_steps={config.max_steps} is too fast for the RCP test, so raise it."


def _description_obstacles(config: Config, root: Path) -> Iterator[str]:
    """Compare the run with the system descriptions that earlier submissions left in the same folder."""
    for path in sorted(root.glob("systems/*.json")):
        expected, fields = {"submitter": config.submission.org}, read_description(path)
        if path.stem == config.submission.platform:
            expected |= {"division": config.division, "number_of_nodes": str(config.system.nodes)}
        for name, value in expected.items():
            if fields.get(name, TO_FILL).strip().casefold() not in (TO_FILL.casefold(), value.strip().casefold()):
                yield f"{path} has {name} {fields[name]!r}, not {value!r}, so correct it or choose another output_dir."
