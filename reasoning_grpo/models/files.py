"""Finding a model's files, and refusing early a model that cannot be used."""

import json
from pathlib import Path

import huggingface_hub
from safetensors import SafetensorError, safe_open

from reasoning_grpo.config.schema import ModelConfig
from reasoning_grpo.errors import BadInput

PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
# The trainer applies the attention mask and the output projection itself, so it takes only the
# architectures for which tests compare its log-probs with the model's own.
TRAINABLE = ("llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")


def fetch_model(model: ModelConfig) -> Path:
    """The folder that holds the model. The network is used only if the hub's cache lacks it."""
    folder = Path(model.name).expanduser()
    if not folder.is_dir():
        folder = _cached(model) or _download(model)
    if missing := _missing_file(folder):
        raise BadInput(f"model.name: {folder} has no {missing}. Give a Hugging Face model in safetensors form.")
    for path in _needed_files(folder):
        _require_readable(path)
    return folder.resolve()


def require_trainable(folder: Path) -> None:
    settings = json.loads((folder / "config.json").read_bytes())
    if settings.get("model_type") not in TRAINABLE:
        raise BadInput(
            f"model.name: cannot train a {settings.get('model_type')} model. Use one of {', '.join(TRAINABLE)}."
        )
    if settings.get("use_sliding_window"):
        raise BadInput("model.name: cannot train with sliding-window attention. Use a model without it.")
    if settings.get("quantization_config"):
        raise BadInput("model.name: cannot train quantised weights. Convert the model to bfloat16 first.")


def require_room(folder: Path, length: int) -> None:
    settings = json.loads((folder / "config.json").read_bytes())
    context = settings.get("max_position_embeddings") or settings.get("n_positions") or length
    if length > context:
        raise BadInput(
            f"data.max_prompt_tokens + rollout.max_new_tokens is {length}, "
            f"but the model holds {context} tokens. Lower one of them."
        )


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _needed_files(folder: Path) -> list[Path]:
    return [folder / "config.json", folder / "tokenizer.json", *weight_files(folder)]


def _missing_file(folder: Path) -> str | None:
    return next((path.name for path in _needed_files(folder) if not path.exists()), None)


def _require_readable(path: Path) -> None:
    try:
        json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "numpy")
    except (ValueError, SafetensorError) as error:
        raise BadInput(f"model.name: {path} is damaged or cut off ({error}). Download it again.") from error


def _cached(model: ModelConfig) -> Path | None:
    try:
        found = huggingface_hub.try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    except ValueError:  # not a hub name, as the download will report
        return None
    return Path(found).parent if isinstance(found, str) and not _missing_file(Path(found).parent) else None


def _download(model: ModelConfig) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model.name, revision=model.revision, allow_patterns=PATTERNS, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise BadInput(
            f"model.name: {model.name} is not a folder, and downloading it failed "
            f"({str(error).strip().partition(chr(10))[0]}). Check the name and the network, or give a folder."
        ) from error
