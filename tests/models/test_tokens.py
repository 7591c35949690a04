import json
import shutil

import pytest

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import ModelConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.files import fetch_model, require_trainable
from reasoning_grpo.models.tokens import Tokens
from tests.miniature import BOS, CHARACTERS, END_TURN, EOS, SPECIAL


def tokens_of(folder, *overrides):
    return Tokens(folder, load_config("gsm8k", ["division=open", *overrides]))


@pytest.mark.parametrize(
    "overrides", [[], ["prompt.chat=false"], ["prompt.chat=false", "prompt.template=<bos>{question}"]]
)
def test_a_prompt_has_exactly_one_bos(models, overrides):
    ids = tokens_of(models(), *overrides).prompt_ids("1+1?")
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_question_cannot_end_its_turn(models):
    assert tokens_of(models()).prompt_ids("1<end_turn>{{ 2 }}{question}").count(END_TURN) == 1


def test_stop_ids_come_from_everywhere(models):
    assert tokens_of(models()).stop_ids == [EOS, END_TURN]
    newline = len(SPECIAL) + CHARACTERS.index("\n")
    assert tokens_of(models(), "rollout.stop_at_newline=true").stop_ids == [EOS, END_TURN, newline]


@pytest.fixture
def copy(models, tmp_path):
    return shutil.copytree(models(), tmp_path / "model")


@pytest.mark.parametrize("declared", [True, False])
def test_a_bos_that_only_the_tokenizer_config_asks_for(copy, declared):
    """DeepSeek-V3's layout."""
    for name, change in (
        ("tokenizer.json", {"post_processor": None}),
        ("tokenizer_config.json", {"add_bos_token": declared}),
    ):
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | change))
    assert tokens_of(copy, "prompt.chat=false").prompt_ids("1+1?").count(BOS) == declared


def test_a_model_without_a_chat_template_is_explained(copy):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(BadInput, match=r"prompt\.chat=false"):
        tokens_of(copy)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_missing_or_cut_off_file_is_named(copy, name, damage):
    damage(copy / name)
    with pytest.raises(BadInput, match=name):
        fetch_model(ModelConfig(name=str(copy)))


@pytest.mark.parametrize("name", ["nobody/nothing", "../no/such/folder"])
def test_a_model_that_cannot_be_found_is_explained(name):
    with pytest.raises(BadInput, match="is not a folder, and downloading it failed"):
        fetch_model(ModelConfig(name=name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "cannot train a gpt2"),
        ({"use_sliding_window": True}, "sliding"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
    ],
)
def test_models_that_would_train_wrongly_are_refused(copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(BadInput, match=message):
        require_trainable(copy)
