"""What a model's chat template puts around a question."""

import inspect
from datetime import datetime
from pathlib import Path
from typing import Any

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput

QUESTION = "\ue000question\ue000"  # no prompt holds this character
# Some templates ask for today's date, and a seed must give the same prompts on any day.
TODAY = datetime(2025, 1, 1)


def chat_frame(tokenizer: Any, user_turn: str, config: Config, folder: Path) -> str:
    if not tokenizer.chat_template and not (folder / "chat_template.jinja").exists():
        raise BadInput(f"model.name: {config.model.name} has no chat template. Set prompt.chat=false.")
    file = folder / ("chat_template.jinja" if (folder / "chat_template.jinja").exists() else "tokenizer_config.json")
    prompt, reserved = config.prompt, inspect.signature(tokenizer.apply_chat_template).parameters
    for name in prompt.chat_options:
        if name in reserved or name == "messages" or name not in str(tokenizer.chat_template):
            raise BadInput(f"prompt.chat_options.{name} is no option of the template in {file}. Check its spelling.")
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    try:
        frame = tokenizer.apply_chat_template(
            [*system, {"role": "user", "content": user_turn}],
            tokenize=False,
            add_generation_prompt=True,
            **{"strftime_now": TODAY.strftime} | prompt.chat_options,
        )
    except Exception as error:  # a template is a program, and may raise anything
        fix = "If it is cut off, download it again" + (
            ", and if it takes no system turn, unset prompt.system" if system else ""
        )
        raise BadInput(f"model.name: the chat template in {file} fails ({error}). {fix}.") from error
    if frame.count(QUESTION) != 1:
        raise BadInput(f"model.name: the chat template in {file} does not put the question in once. Download it again.")
    if prompt.system and prompt.system.strip() not in frame:
        raise BadInput(f"prompt.system: the chat template in {file} drops a system turn. Put it in prompt.template.")
    return frame
