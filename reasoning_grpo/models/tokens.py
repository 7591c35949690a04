"""Convert between text and token ids: prompts, chat templates, completions and stop tokens."""

import inspect
import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.files import declares_bos

QUESTION = "\ue000question\ue000"  # no prompt holds this character
# Some templates ask for today's date, and a seed must give the same prompts on any day.
TODAY = datetime(2025, 1, 1)


class Tokens:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._stop_at_newline = config.rollout.stop_at_newline
        try:
            self._model_config = AutoConfig.from_pretrained(folder)
            # Not AutoTokenizer: a model's own class may rebuild tokenizer.json differently, and lose every space.
            self._tokenizer = tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers package raises a bare Exception
            reason = first_line(error)
            raise BadInput(f"model.name: cannot read the model in {folder}: {reason}") from error

        frame = config.prompt.template.replace("{question}", QUESTION)
        if config.prompt.chat:
            frame = _chat_frame(tokenizer, frame, config, folder)
        elif tokenizer.bos_token and (declares_bos(folder) or tokenizer.encode("a")[0] == tokenizer.bos_token_id):
            frame = tokenizer.bos_token + frame.removeprefix(tokenizer.bos_token)
        self._before, _, self._after = frame.partition(QUESTION)
        control = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control_token = re.compile("|".join(control) or "(?!)")

    def prompt_ids(self, question: str) -> list[int]:
        if self._control_token.search(question):
            # A question that quotes a control token must not be able to end its turn.
            quoted = self._encode(question, as_text=True)
            return self._encode(self._before) + quoted + self._encode(self._after)
        return self._encode(self._before + question + self._after)

    def prompt_lengths(self, questions: list[str]) -> list[int]:
        """Return the length of `prompt_ids` for each question, tokenizing on all cores."""
        self._encode("")  # undoes any truncation, padding or quoting that the backend was left with
        prompts = [self._before + question + self._after for question in questions]
        encoded = self._tokenizer.backend_tokenizer.encode_batch_fast(prompts, add_special_tokens=False)
        return [
            len(self.prompt_ids(question) if self._control_token.search(question) else ids)
            for question, ids in zip(questions, encoded, strict=True)
        ]

    def decode(self, token_ids: list[int]) -> str:
        """Decode a completion. Ids in the embedding's padding rows have no token, and decode to nothing."""
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Return every id that ends a completion. Models declare them in three places that often disagree."""
        declared = [self._tokenizer.eos_token_id, getattr(self._model_config, "eos_token_id", None)]
        if (self._folder / "generation_config.json").exists():
            declared.append(GenerationConfig.from_pretrained(self._folder).eos_token_id)
        lists = [entry if isinstance(entry, list) else [entry] for entry in declared if entry is not None]
        ids = {token_id for listed in lists for token_id in listed if token_id is not None}
        if self._stop_at_newline:
            texts = self._tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(self._tokenizer))])
            ids |= {token_id for token_id, text in enumerate(texts) if "\n" in text}
        return sorted(ids)

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)


def _chat_frame(tokenizer: Any, user_turn: str, config: Config, folder: Path) -> str:
    """Render the chat template around a user turn that holds the QUESTION placeholder."""
    if not tokenizer.chat_template and not (folder / "chat_template.jinja").exists():
        raise BadInput(f"model.name: {config.model.name} has no chat template. Set prompt.chat=false.")
    file = folder / ("chat_template.jinja" if (folder / "chat_template.jinja").exists() else "tokenizer_config.json")
    prompt, reserved = config.prompt, inspect.signature(tokenizer.apply_chat_template).parameters
    for name in prompt.chat_options:
        if name in reserved or name == "messages" or name not in str(tokenizer.chat_template):
            raise BadInput(
                f"prompt.chat_options.{name} is not an option of the template in {file}. Check its spelling."
            )
    system = [] if prompt.system is None else [{"role": "system", "content": prompt.system}]
    try:
        frame = tokenizer.apply_chat_template(
            [*system, {"role": "user", "content": user_turn}],
            tokenize=False,
            add_generation_prompt=True,
            **{"strftime_now": TODAY.strftime} | prompt.chat_options,
        )
    except Exception as error:  # a template is a program, and may raise anything
        fix = "If it is truncated, download it again"
        if system:
            fix += ", and if it takes no system turn, unset prompt.system"
        raise BadInput(f"model.name: the chat template in {file} fails ({error}). {fix}.") from error
    if frame.count(QUESTION) != 1:
        raise BadInput(f"model.name: the chat template in {file} does not put the question in once. Download it again.")
    if prompt.system and prompt.system.strip() not in frame:
        raise BadInput(f"prompt.system: the chat template in {file} drops a system turn. Put it in prompt.template.")
    return frame
