"""`prepare` and `verify-data`: fetch a benchmark's model and problems ahead of a run, and verify them."""

import sys

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import describe_data, describe_near_duplicates, locate_data
from reasoning_grpo.data.prepared import PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.launch.inputs import ready_data, require_sources
from reasoning_grpo.models.folders import fetch_model


def prepare(config: Config, model_only: bool) -> int:
    if not model_only:
        require_sources(config)
    model_folder = fetch_model(config.model)
    from reasoning_grpo.models.tokens import Tokens
    from reasoning_grpo.models.weight_files import require_whole_model  # both are slow to import

    require_whole_model(model_folder)
    if model_only:
        Tokens(model_folder, config)  # refuses a broken tokenizer or template, as preparing the data would
    print(f"Model: {model_folder}")
    if not model_only:
        data = ready_data(config, model_folder, afresh=True)
        _print_data(data)
        print(describe_near_duplicates(data))
    return 0


def verify(config: Config) -> int:
    """Hash the prepared problems again, and compare them with their manifest and with the benchmark's pins."""
    data = locate_data(config, fetch_model(config.model))
    if not data.exists:
        return _failed("These problems are not prepared. Run `reasoning-grpo prepare` with the same arguments.")
    try:
        data.require_intact()
    except BadInput as failure:
        return _failed(str(failure))
    _print_data(data)
    mismatches = data.pin_mismatches(config.data)
    if mismatches and config.division == "closed":
        return _failed("\n".join(mismatches))
    if mismatches:
        print("OK: intact. These are not the benchmark's pinned problems, which the open division allows.")
    elif config.data.train_sha256 and config.data.eval_sha256:
        print("OK: intact, and the hashes are those that the benchmark pins.")
    else:
        print("OK: intact. The benchmark pins no hash to compare with.")
    return 0


def _failed(message: str) -> int:
    print(f"FAILED: {message}", file=sys.stderr)
    return 1


def _print_data(data: PreparedData) -> None:
    print(f"Data: {data.folder}\n{describe_data(data, hashes=True)}")
