"""The only place where text and token ids meet."""

import re
from functools import cached_property
from pathlib import Path

from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.chat import QUESTION, chat_frame
from reasoning_grpo.models.files import declares_bos


class Tokens:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._stop_at_newline = config.rollout.stop_at_newline
        try:
            self._model_config = AutoConfig.from_pretrained(folder)
            # Not AutoTokenizer: a model's own class may rebuild tokenizer.json by its own lights, and lose every space.
            self._tokenizer = tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers package raises a bare Exception
            reason = first_line(error)
            raise BadInput(f"model.name: cannot read the model in {folder}: {reason}") from error

        frame = config.prompt.template.replace("{question}", QUESTION)
        if config.prompt.chat:
            frame = chat_frame(tokenizer, frame, config, folder)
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
        """Those of `prompt_ids`, on all cores."""
        self._encode("")  # undoes any truncation, padding or quoting that the backend was left with
        prompts = [self._before + question + self._after for question in questions]
        encoded = self._tokenizer.backend_tokenizer.encode_batch_fast(prompts, add_special_tokens=False)
        return [
            len(self.prompt_ids(question) if self._control_token.search(question) else ids)
            for question, ids in zip(questions, encoded, strict=True)
        ]

    def decode(self, token_ids: list[int]) -> str:
        """Ids in the embedding's padding, which no token has, decode to nothing."""
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every id that ends an answer. Models declare theirs in three places that often disagree."""
        declared = [self._tokenizer.eos_token_id, getattr(self._model_config, "eos_token_id", None)]
        if (self._folder / "generation_config.json").exists():
            declared.append(GenerationConfig.from_pretrained(self._folder).eos_token_id)
        ids = {one for entry in declared for one in (entry if isinstance(entry, list) else [entry]) if one is not None}
        if self._stop_at_newline:
            texts = self._tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(self._tokenizer))])
            ids |= {token_id for token_id, text in enumerate(texts) if "\n" in text}
        return sorted(ids)

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
