"""The typed configuration: its schema, how it is read, and the closed division's rules."""

from reasoning_grpo.config.closed import closed_division_violations
from reasoning_grpo.config.definitions import changed
from reasoning_grpo.config.loading import load_config, save_config
from reasoning_grpo.config.schema import Config

__all__ = ["Config", "changed", "closed_division_violations", "load_config", "save_config"]
