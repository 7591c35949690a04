"""`prepare` and `verify-data`."""

import sys

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import describe_data, describe_near_duplicates
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.runtime.launch.inputs import ready_data
from reasoning_grpo.tools.prepare import prepare_model, verify_data


def prepare(config: Config, model_only: bool) -> int:
    model_folder = prepare_model(config, model_only)
    print(f"Model: {model_folder}")
    if not model_only:
        data = ready_data(config, model_folder, afresh=True)
        _print_data(data)
        print(describe_near_duplicates(data))
    return 0


def verify(config: Config) -> int:
    check = verify_data(config)
    if check.data:
        _print_data(check.data)
    if not check.passed:
        print(f"FAILED: {check.message}", file=sys.stderr)
        return 1
    print(f"OK: {check.message}")
    return 0


def _print_data(data: PreparedData) -> None:
    print(f"Data: {data.folder}\n{describe_data(data, hashes=True)}")
