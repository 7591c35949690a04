"""`prepare` and `verify-data`."""

import sys

from reasoning_grpo.config import Config
from reasoning_grpo.data.preparation import describe_dropped, locate_data
from reasoning_grpo.data.prepared import SPLITS, PreparedData
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model
from reasoning_grpo.runtime.launch.inputs import ready_data, require_sources


def describe_data(data: PreparedData, hashes: bool) -> str:
    manifest = data.manifest()
    return "\n".join(
        f"{split}: {manifest[split]['problems']:,} problems; "
        f"rows dropped: {describe_dropped(manifest['dropped'][split])}"
        + (f"; SHA-256 {manifest[split]['sha256']}" if hashes else "")
        for split in SPLITS
    )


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
        print(f"Data: {data.folder}\n{describe_data(data, hashes=True)}")
    return 0


def verify(config: Config) -> int:
    data = locate_data(config, fetch_model(config.model))
    try:
        if not data.exists:
            raise BadInput("These problems are not prepared. Run `reasoning-grpo prepare` with the same arguments.")
        data.require_intact()
    except BadInput as failure:
        print(f"FAILED: {failure}", file=sys.stderr)
        return 1
    print(f"Data: {data.folder}\n{describe_data(data, hashes=True)}")
    mismatches = data.pin_mismatches(config.data)
    if mismatches and config.division == "closed":
        print("FAILED:", *mismatches, sep="\n", file=sys.stderr)
        return 1
    if mismatches:
        print("OK: intact. These are not the benchmark's pinned problems, which the open division allows.")
    elif config.data.train_sha256 and config.data.eval_sha256:
        print("OK: intact, and the hashes are those that the benchmark pins.")
    else:
        print("OK: intact. The benchmark pins no hash to compare with.")
    return 0
