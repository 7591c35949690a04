"""Find a model's files, identify it by them, and refuse an unusable model early."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open

from reasoning_grpo.config.definitions import CONFIGS
from reasoning_grpo.config.schema import ModelConfig
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.files import file_sha256, user_path
from reasoning_grpo.models.families import FAMILIES

PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
OPTIONAL = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
# These describe how the model was stored, and no longer hold after we load and save it.
STORAGE_SETTINGS = ("quantization_config", "auto_map", "num_nextn_predict_layers")
# These only say how the model was last run.
RUNNING_SETTINGS = (
    *("output_router_logits", "output_attentions", "output_hidden_states", "return_dict", "gradient_checkpointing"),
    *("_attn_implementation", "attn_implementation", "_experts_implementation", "experts_implementation"),
)


def fetch_model(model: ModelConfig) -> Path:
    """Return the model's folder. The network is used only if the hub's cache lacks it."""
    folder = user_path(model.name)
    if not folder.is_dir():
        cached = _cached(model)
        folder = cached if cached and not _missing_file(cached) else _download(model, PATTERNS)
    if missing := _missing_file(folder):
        raise BadInput(f"model.name: {folder} has no {missing}. Give a Hugging Face model in safetensors form.")
    for path in [*_needed_files(folder), *(folder / name for name in OPTIONAL if (folder / name).exists())]:
        _require_readable(path)
    return folder.resolve()


def is_downloaded(model: ModelConfig) -> bool:
    folder = user_path(model.name)
    return folder.is_dir() or bool((cached := _cached(model)) and not _missing_file(cached))


def local_model_config(model: ModelConfig) -> Path | None:
    """Find the model's config.json without the network. configs/models/ has it for the shipped benchmarks."""
    folder, shipped = user_path(model.name), CONFIGS / "models" / model.name
    found = folder if folder.is_dir() else _cached(model) or (shipped if shipped.is_dir() else None)
    return found and _with_config(found)


def fetch_model_config(model: ModelConfig) -> Path:
    return local_model_config(model) or _with_config(_download(model, ["config.json"]))


def _with_config(folder: Path) -> Path:
    if not (folder / "config.json").exists():
        raise BadInput(f"model.name: {folder} has no config.json. Give a Hugging Face model.")
    _require_readable(folder / "config.json")
    return folder


def model_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def declares_bos(folder: Path) -> bool:
    """Read add_bos_token, which Transformers 5 ignores beside a tokenizer.json such as DeepSeek-V3's."""
    path = folder / "tokenizer_config.json"
    if not path.exists():
        return False
    _require_readable(path)
    return json.loads(path.read_bytes()).get("add_bos_token") is True


def has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def is_quantised(folder: Path) -> bool:
    return bool(model_settings(folder).get("quantization_config"))


def fp8_block(folder: Path) -> list[int] | None:
    """Return the rows and columns that share a scale, if weights are stored in FP8 as DeepSeek-V3's are."""
    quantisation = model_settings(folder).get("quantization_config") or {}
    return quantisation.get("weight_block_size") if quantisation.get("quant_method") == "fp8" else None


def require_trainable(folder: Path, length: int) -> None:
    settings = model_settings(folder)
    if (kind := settings.get("model_type")) not in FAMILIES:
        raise BadInput(f"model.name: cannot train a {kind} model. Use one of {', '.join(FAMILIES)}.")
    # A window that holds a whole sample hides nothing, so the trainer's full attention is exact.
    if (window := FAMILIES[kind].sliding_window(settings)) and window < length:
        raise BadInput(
            f"model.name: cannot train with sliding-window attention over {window} tokens, where "
            f"data.max_prompt_tokens + rollout.max_new_tokens is {length}.",
            "Lower one of them, or use a model without a window.",
            key="model.name",
        )
    if is_quantised(folder) and not fp8_block(folder):
        raise BadInput("model.name: cannot train quantised weights other than block FP8. Convert them to bfloat16.")
    require_fixed_rope(folder, length)


def require_fixed_rope(folder: Path, length: int) -> None:
    """Refuse a length at which Transformers would rescale RoPE for a whole batch, by its longest sequence."""
    settings = model_settings(folder)
    rope, limit = _rope(settings), length
    if "long_factor" in rope:  # LongRoPE, which Phi's configs give several names
        stated = rope.get("original_max_position_embeddings") or settings.get("max_position_embeddings", length)
        limit = min(stated, settings.get("original_max_position_embeddings") or stated)
    elif rope.get("rope_type", rope.get("type")) == "dynamic":
        limit = settings.get("max_position_embeddings", length)
    if length > limit:
        raise BadInput(
            f"model.name: past {limit} tokens this model rescales RoPE, so a completion would depend on the others in "
            f"its batch. data.max_prompt_tokens + rollout.max_new_tokens is {length}.",
            "Lower one of them.",
            key="model.name",
        )


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def context_length(folder: Path) -> int | None:
    """Return the context length, which RoPE scaling such as YaRN may extend past max_position_embeddings."""
    settings = model_settings(folder)
    stated = settings.get("max_position_embeddings") or settings.get("n_positions")
    rope = _rope(settings)
    if stated and rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic") and rope.get("factor"):
        return max(stated, int(rope.get("original_max_position_embeddings", stated) * rope["factor"]))
    return stated


def require_room(folder: Path, length: int) -> None:
    context = context_length(folder) or length
    if length > context:
        raise BadInput(
            f"data.max_prompt_tokens + rollout.max_new_tokens is {length}, "
            f"but the model holds {context} tokens. Lower one of them."
        )


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    _require_readable(index)
    if not isinstance(file_of := json.loads(index.read_bytes()).get("weight_map"), dict):
        raise BadInput(f"model.name: {index} has no weight_map. Download it again.")
    return [folder / str(name) for name in sorted(set(file_of.values()))]


def defining_files(folder: Path) -> list[Path]:
    """Return every file that decides the model's weights, prompts and stop tokens."""
    optional = (folder / name for name in (*OPTIONAL, "chat_template.jinja", "model.safetensors.index.json"))
    return [*_needed_files(folder), *filter(Path.exists, optional)]


def _needed_files(folder: Path) -> list[Path]:
    return [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]


def _missing_file(folder: Path) -> str | None:
    return next((path.name for path in _needed_files(folder) if not path.exists()), None)


def _require_readable(path: Path) -> None:
    try:
        json.loads(path.read_bytes()).keys() if path.suffix == ".json" else safe_open(path, "numpy")
    except (ValueError, AttributeError, SafetensorError) as error:
        raise BadInput(f"model.name: {path} is damaged or truncated ({error}). Download it again.") from error


def _cached(model: ModelConfig) -> Path | None:
    """Find the model among those that ship with their weights, or else in the hub's cache."""
    if ((shipped := CONFIGS / "models" / model.name) / "model.safetensors").exists():
        return shipped
    try:
        found = huggingface_hub.try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    except ValueError:  # not a hub name, as the download will report
        return None
    return Path(found).parent if isinstance(found, str) else None


def _download(model: ModelConfig, patterns: list[str]) -> Path:
    if (path := user_path(model.name)).is_file() or path.suffix in (".json", ".safetensors"):
        raise BadInput(f"model.name: {path} names a file. Give the model's folder, such as {path.parent}.")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise BadInput(
            f"model.name: {model.name} is not a folder, and downloading it failed "
            f"({first_line(error)}). Check the name and the network, or give a folder."
        ) from error


def model_sha256(folder: Path) -> str:
    """Hash the output that `sha256sum` would print for the model's files, sorted by name."""
    files = sorted(defining_files(folder))
    with ThreadPoolExecutor() as threads:
        digests = threads.map(lambda path: _remembered_sha256(path, path.stat().st_ctime_ns), files)
        listing = "".join(f"{digest}  {path.name}\n" for digest, path in zip(digests, files, strict=True))
    return hashlib.sha256(listing.encode()).hexdigest()


def require_named_model(model: ModelConfig, folder: Path) -> None:
    """Refuse any model but the benchmark's. Without a pinned hash, a hub name must not resolve to a local folder."""
    if model.sha256:
        if (found := model_sha256(folder)) != model.sha256:
            raise BadInput(
                f"model.name: the files in {folder} have SHA-256 {found}, but the benchmark pins {model.sha256}.",
                "Move that folder away, so that the model is downloaded. To train another model, add division=open.",
                key="model.name",
            )
    elif not (path := user_path(model.name)).is_absolute() and path.is_dir():
        raise BadInput(
            f"model.name: the folder {folder} would stand in for {model.name} of the hub.",
            "Start from another folder. To train this model, add division=open.",
            key="model.name",
        )


@cache
def _remembered_sha256(path: Path, changed_at: int) -> str:
    return file_sha256(path)
