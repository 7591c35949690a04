"""Define the versions of the rules. A run is always judged by the version that it ran under.

A new fixed key, grading contract or log format needs a new version, and so does a change to a benchmark's file.
That file as it was then goes to configs/earlier_rules/VERSION/, and an RCP file follows it once it is replaced.
Checks read the fields of `Log.rules`, and never compare version numbers.
"""

from dataclasses import dataclass, replace

from reasoning_grpo.activity import PHASES
from reasoning_grpo.config.schema import KEYS

MIN_RUNS = 3  # of a submission
MAX_SUBMITTED_RUNS = 100
PRECISIONS = [f"lowest_numerical_precision_in_{part}" for part in ("linear", "attn", "comm")]


@dataclass(frozen=True)
class Rules:
    """Everything that one version requires of a run."""

    version: int
    grading_contract: int
    run_format: int
    max_lag: int
    comparable_since: int  # the oldest version whose results and references count as this one's, for the same recipe
    events: tuple[str, ...]  # logged exactly once, besides the config keys and the events of the rule files
    metrics: tuple[str, ...]  # logged in every step
    plans_seeds: bool = False  # a submission's seeds follow from one logged nonce
    limits_tunable_keys: bool = False  # the closed division holds tunable keys to their ranges
    checks_description: bool = False  # the system description must match the logged submitter and devices
    rcp_counts_runs: bool = False  # the RCP test uses the submission's number of runs, not three
    records_tokens: bool = False  # token ids are stored, so the run can be replayed
    stops_at_update: bool = False  # run_stop has the time of the passing weights' last update
    pins_definition: bool = False  # the log holds the hashes of the model and of the benchmark's definition
    logs_speed: bool = False  # throughput metrics must follow from the token counts and times
    inherits_benchmarks: bool = False  # its folder in configs/earlier_rules/ holds only the files that changed later
    keeps_passing_weights: bool = False  # a submission's run logs the hash of the weights that reached the target
    bans_speculation: bool = False  # the closed division refuses speculative decoding for a custom engine too
    pins_source: bool = False  # a submission holds the source that ran, and its runs log that source's hash
    needs_whole_description: bool = False  # a package's system description has no field left to fill in

    @property
    def config_keys(self) -> set[str]:
        """Return the config keys that existed under this version."""
        return {name for name, key in KEYS.items() if key.since <= self.version}

    @property
    def earlier(self) -> list["Rules"]:
        """Return the versions before this one, newest first."""
        return [RULES[version] for version in range(self.version - 1, 0, -1)]

    @property
    def is_current(self) -> bool:
        return self.version == RULES_VERSION

    def shares_references(self, other: "Rules | None") -> bool:
        """Test whether reference runs that were made under `other` count as runs under these rules."""
        return other is not None and self.comparable_since <= other.version <= self.version


_FIRST = Rules(
    version=1,
    grading_contract=1,
    run_format=1,
    max_lag=1,
    comparable_since=1,
    events=(
        *("config_filename", "max_sequence_length", "dropped_rows", "device", "micro_batch_size"),
        *PRECISIONS,
        *(f"{kind}_parallelism" for kind in ("tensor", "pipeline", "context", "expert")),
        *("generation_tensor_parallelism", "generation_expert_parallelism"),
    ),
    metrics=(
        *(f"{phase}_seconds" for phase in (*PHASES, "step")),
        *("reward", "candidates", "completion_length", "groups_kept", "groups_dropped", "groups_rescued"),
        *("cut_off", "verifier_timeouts", "verifier_faults", "loss_tokens", "skipped_samples", "micro_batches"),
        *("loss", "grad_norm", "learning_rate", "logprob_gap"),
    ),
)
_SECOND = replace(
    _FIRST,
    version=2,
    grading_contract=2,
    comparable_since=2,
    events=(*_FIRST.events, "data_parallelism", "weight_shards"),
    metrics=(
        *_FIRST.metrics,
        *("generated_tokens", "trained_tokens", "training_flops", "matmul_tflops", "engine_seconds"),
        *("entropy", "sampling_kl", "clip_fraction", "compilations", "peak_memory_gib"),
    ),
    plans_seeds=True,
    limits_tunable_keys=True,
    checks_description=True,
    rcp_counts_runs=True,
    records_tokens=True,
)
_THIRD = replace(
    _SECOND,
    version=3,
    grading_contract=3,
    max_lag=15,
    comparable_since=3,
    events=(*_SECOND.events, "devices", "model_sha256"),
    metrics=(
        *_SECOND.metrics,
        *("length_median", "length_p90", "length_p99", "length_max", "slot_use", "straggler_seconds"),
    ),
    stops_at_update=True,
    pins_definition=True,
    logs_speed=True,
)
_FOURTH = replace(
    _THIRD,
    version=4,
    grading_contract=4,
    events=(*_THIRD.events, "follows_sampling_rule", "source_sha256"),
    inherits_benchmarks=True,
    keeps_passing_weights=True,
    bans_speculation=True,
    pins_source=True,
    needs_whole_description=True,
)
_FIFTH = replace(_FOURTH, version=5, grading_contract=5)
RULES = {rules.version: rules for rules in (_FIRST, _SECOND, _THIRD, _FOURTH, _FIFTH)}
RULES_VERSION = max(RULES)
