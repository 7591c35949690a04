"""`run`: train to the target."""

from reasoning_grpo.config import Config
from reasoning_grpo.runtime.launch import run as launch
from reasoning_grpo.runtime.launch.nodes import Node
from reasoning_grpo.tools.submit.conclusion import conclude


def run(config: Config, config_filename: str, node: Node) -> int:
    log = launch.run(config, config_filename, node, conclude)
    return 1 if log and not log.ended_as_planned else 0
