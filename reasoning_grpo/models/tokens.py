"""Convert between text and token ids: prompts, chat templates, completions and stop tokens."""

import inspect
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from reasoning_grpo.config import Config
from reasoning_grpo.errors import BadInput, first_line
from reasoning_grpo.models.folders import declares_bos
from reasoning_grpo.records import Message, messages_of

QUESTION = "\ue000question\ue000"  # no prompt holds this character
BREAK = "\ufdd0"  # no token may span this, and Unicode reserves it for such use
# Some templates ask for today's date, and a seed must give the same prompts on any day.
TODAY = datetime(2025, 1, 1)


class Tokens:
    def __init__(self, folder: Path, config: Config, tools: Sequence[dict[str, Any]] = ()) -> None:
        """`tools` are the schemas that the chat template describes to the model."""
        self._folder, self._prompt, self.tools, self.is_chat = folder, config.prompt, list(tools), config.prompt.chat
        separate = folder / "chat_template.jinja"
        self.template_file = separate if separate.exists() else folder / "tokenizer_config.json"
        self._stop_at_newline = config.rollout.stop_at_newline
        try:
            self._model_config = AutoConfig.from_pretrained(folder)
            # Not AutoTokenizer: a model's own class may rebuild tokenizer.json differently, and lose every space.
            self.tokenizer = tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # the tokenizers package raises a bare Exception
            reason = first_line(error)
            raise BadInput(f"model.name: cannot read the model in {folder}: {reason}") from error

        frame = config.prompt.template.replace("{question}", QUESTION)
        if config.prompt.chat:
            frame = self._chat_frame(frame, config.model.name)
        elif tools:
            cause = "environment.name: tools reach the model through its chat template."
            raise BadInput(cause, "Set prompt.chat=true, or exchange plain text through a method `respond`.")
        elif tokenizer.bos_token and (declares_bos(folder) or tokenizer.encode("a")[0] == tokenizer.bos_token_id):
            frame = tokenizer.bos_token + frame.removeprefix(tokenizer.bos_token)
        self._before, _, self._after = frame.partition(QUESTION)
        control = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control_token = re.compile("|".join(control) or "(?!)")

    def prompt_ids(self, question: str, observation: str = "") -> list[int]:
        """An environment's `observation` joins the end of the user's last message."""
        if len(messages := messages_of(question)) > 1 or observation:
            return self._conversation_ids(messages, observation)
        if self._control_token.search(question):
            # A question that quotes a control token must not be able to end its turn.
            quoted = self._encode(question, as_text=True)
            return self._encode(self._before) + quoted + self._encode(self._after)
        return self._encode(self._before + question + self._after)

    def prompt_lengths(self, questions: list[str]) -> list[int]:
        """Return the length of `prompt_ids` for each question, tokenizing on all cores."""
        self._encode("")  # undoes any truncation, padding or quoting that the backend was left with
        prompts = [self._before + question + self._after for question in questions]
        encoded = self.tokenizer.backend_tokenizer.encode_batch_fast(prompts, add_special_tokens=False)
        return [
            len(ids if self._is_plain(question) else self.prompt_ids(question))
            for question, ids in zip(questions, encoded, strict=True)
        ]

    def can_spell(self, question: str) -> bool:
        """Test that no letter or digit becomes the unknown token, as it may with a vocabulary of whole words."""
        encoded = self.tokenizer(question, split_special_tokens=True, return_offsets_mapping=True, verbose=False)
        spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        lost = (question[start:end] for token, (start, end) in spans if token == self.tokenizer.unk_token_id)
        return not re.search(r"\w", "".join(lost))

    def decode(self, token_ids: list[int], special: bool = False) -> str:
        """Decode a completion. Ids in the embedding's padding rows have no token, and decode to nothing."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=not special)

    def quoted(self, text: str) -> str:
        """Break up each control token in a text from outside, for `encode_quoted`."""
        return self._markup_start.sub(rf"\g<0>{BREAK}", text.replace(BREAK, ""))

    def encode_quoted(self, text: str) -> list[int]:
        return [token for part in text.split(BREAK) for token in self._encode(part)]

    def render(self, messages: list[Message], with_tools: bool = True) -> str:
        """Apply the chat template, up to the start of the model's next turn."""
        prompt = self._prompt
        if prompt.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": prompt.system}, *messages]
        options = {"strftime_now": TODAY.strftime} | prompt.chat_options
        tools = self.tools if self.tools and with_tools else None
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            fix = "If it is truncated, download it again"
            if prompt.system is not None:
                fix += ", and if it takes no system turn, unset prompt.system"
            if len(roles := [message["role"] for message in messages if message["role"] != "system"]) > 1:
                fix = f"It must take turns of these roles: {', '.join(roles)[:100]}"
            raise BadInput(f"model.name: the chat template in {self.template_file} fails ({error}). {fix}.") from error

    @property
    def model_type(self) -> str:
        return self._model_config.model_type

    @cached_property
    def stop_ids(self) -> list[int]:
        """Return every id that ends a completion. Models declare them in three places that often disagree."""
        declared = [self.tokenizer.eos_token_id, getattr(self._model_config, "eos_token_id", None)]
        if (self._folder / "generation_config.json").exists():
            declared.append(GenerationConfig.from_pretrained(self._folder).eos_token_id)
        lists = [entry if isinstance(entry, list) else [entry] for entry in declared if entry is not None]
        ids = {token_id for listed in lists for token_id in listed if token_id is not None}
        if self._stop_at_newline:
            texts = self.tokenizer.backend_tokenizer.decode_batch([[i] for i in range(len(self.tokenizer))])
            ids |= {token_id for token_id, text in enumerate(texts) if "\n" in text}
        return sorted(ids)

    @cached_property
    def _markup_start(self) -> re.Pattern[str]:
        """Match the first character of a special token, or of an added one like <tool_call>, which is not marked so."""
        added = self.tokenizer.added_tokens_decoder.values()
        markup = [token.content for token in added if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)]
        return re.compile(f"(?={'|'.join(map(re.escape, markup)) or '(?!)'}).", re.DOTALL)

    def _is_plain(self, question: str) -> bool:
        return not self._control_token.search(question) and len(messages_of(question)) == 1

    def _conversation_ids(self, messages: list[Message], observation: str) -> list[int]:
        *earlier, last = (message | {"content": self.quoted(message["content"])} for message in messages)
        if self.is_chat:
            content = self._prompt.template.replace("{question}", last["content"]) + self.quoted(observation)
            return self.encode_quoted(self.render([*earlier, last | {"content": content}]))
        if earlier:
            raise BadInput("A problem holds several messages, which need a chat template.", "Set prompt.chat=true.")
        return self.encode_quoted(self._before + last["content"] + self._after + self.quoted(observation))

    def _chat_frame(self, user_turn: str, model_name: str) -> str:
        """Render the chat template around a user turn that holds the QUESTION placeholder."""
        tokenizer, prompt, file = self.tokenizer, self._prompt, self.template_file
        if not tokenizer.chat_template and file.suffix != ".jinja":
            raise BadInput(f"model.name: {model_name} has no chat template. Set prompt.chat=false.")
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters
        for name in prompt.chat_options:
            if name in reserved or name == "messages" or name not in str(tokenizer.chat_template):
                raise BadInput(
                    f"prompt.chat_options.{name} is not an option of the template in {file}. Check its spelling."
                )
        frame = self.render([{"role": "user", "content": user_turn}])
        if frame.count(QUESTION) != 1:
            raise BadInput(
                f"model.name: the chat template in {file} does not put the question in once. Download it again."
            )
        if prompt.system and prompt.system.strip() not in frame:
            raise BadInput(
                f"prompt.system: the chat template in {file} drops a system turn. Put it in prompt.template."
            )
        return frame

    def _encode(self, text: str, as_text: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_text, verbose=False)
