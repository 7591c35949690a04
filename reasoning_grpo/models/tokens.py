"""The only place where text and token ids meet."""

from functools import cached_property
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import declares_bos


class Tokens:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._stop_at_newline = config.rollout.stop_at_newline
        try:
            self._model_config = AutoConfig.from_pretrained(folder)
            self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise BadInput(f"model.name: cannot read the model in {folder}: {reason}") from error

        frame = config.prompt.template
        if config.prompt.chat:
            if not tokenizer.chat_template:
                raise BadInput(f"model.name: {config.model.name} has no chat template. Set prompt.chat=false.")
            turn = [{"role": "user", "content": frame}]
            frame = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        elif tokenizer.bos_token and (declares_bos(folder) or tokenizer.encode("a")[0] == tokenizer.bos_token_id):
            frame = tokenizer.bos_token + frame.removeprefix(tokenizer.bos_token)
        self._before, _, self._after = frame.partition("{question}")
        self._control_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

    def prompt_ids(self, question: str) -> list[int]:
        if any(token in question for token in self._control_tokens):
            # A question that quotes a control token must not be able to end its turn.
            quoted = self._encode(question, as_text=True)
            return self._encode(self._before) + quoted + self._encode(self._after)
        return self._encode(self._before + question + self._after)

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
