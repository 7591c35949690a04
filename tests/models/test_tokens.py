import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from reasoning_grpo.config import load_config
from reasoning_grpo.config.schema import ModelConfig
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.folders import fetch_model, require_trainable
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


@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False])
def test_a_bos_that_only_the_tokenizer_config_asks_for(copy, declared):
    """DeepSeek-V3's layout."""
    for name, change in (
        ("tokenizer.json", {"post_processor": None}),
        ("tokenizer_config.json", {"add_bos_token": declared}),
    ):
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | change))
    assert tokens_of(copy, "prompt.chat=false").prompt_ids("1+1?").count(BOS) == declared


@pytest.mark.slow
def test_a_model_without_a_chat_template_is_explained(copy):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(BadInput, match=r"prompt\.chat=false"):
        tokens_of(copy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_missing_or_truncated_file_is_named(copy, name, damage):
    damage(copy / name)
    with pytest.raises(BadInput, match=name):
        fetch_model(ModelConfig(name=str(copy)))


@pytest.mark.parametrize("name", ["nobody/nothing", "../no/such/folder"])
def test_a_model_that_cannot_be_found_is_explained(name):
    with pytest.raises(BadInput, match="is not a folder, and downloading it failed"):
        fetch_model(ModelConfig(name=name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "cannot train a gpt2"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding"),
        ({"model_type": "mistral"}, "over 4096 tokens"),
        ({"model_type": "mixtral", "sliding_window": 4096}, "over 4096 tokens"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
    ],
)
def test_models_that_would_train_wrongly_are_refused(copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(BadInput, match=message):
        require_trainable(copy, length=4097)


@pytest.mark.slow
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(copy):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(BPE({piece: number for number, piece in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.save(str(copy / "tokenizer.json"))
    (copy / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast", "legacy": True}))
    tokens, text = tokens_of(copy, "prompt.chat=false", "prompt.template={question}"), "What is  1 + 1?\nCafé"
    assert tokens.prompt_ids(text) == backend.encode(text).ids
    assert tokens.decode(tokens.prompt_ids(text)) == text


def test_lengths_in_a_batch_are_those_of_the_prompts(models):
    tokens, questions = tokens_of(models()), ["1<end_turn>", "ab ab", "", "1+1?<eos>"]
    for _ in range(2):
        assert tokens.prompt_lengths(questions) == [len(tokens.prompt_ids(question)) for question in questions]


@pytest.mark.slow
def test_a_system_turn_the_templates_options_and_a_date_that_never_changes(copy):
    turns = "{% for turn in messages %}{{ turn.content }}?{% endfor %}"
    (copy / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y %m') }} " + turns + "{{ 'a' if enable_thinking is false }}"
    )
    settings = ["prompt.template={question}", "prompt.system=bc", "prompt.chat_options.enable_thinking=false"]
    tokens = tokens_of(copy, *settings)
    assert tokens.decode(tokens.prompt_ids("1")) == "2025 01 bc?1?a"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["prompt.chat_options.enable_thinkng=false"], "enable_thinkng is not an option"),
        (["prompt.system=abc", "prompt.chat=false"], "need prompt.chat=true"),
        (["prompt.system=abc"], "drops a system turn"),
    ],
)
def test_a_prompt_setting_that_would_do_nothing_is_refused(copy, settings, message):
    (copy / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(BadInput, match=message):
        tokens_of(copy, *settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model.safetensors.index.json", '{"weight_map": {"a'),
        ("model.safetensors.index.json", "{}"),
        ("generation_config.json", '{"eos_token_id": [0,'),
        ("tokenizer_config.json", "{"),
        ("chat_template.jinja", "{{ bos_token }}{{ messages[0"),
        ("chat_template.jinja", "{{ bos_token }}"),
        ("chat_template.jinja", ""),
    ],
)
def test_prepare_names_a_file_that_is_truncated(cli, benchmark_file, copy, name, text):
    (copy / name).write_text(text)
    status, _, err = cli("prepare", benchmark_file, f"model.name={copy}")
    assert (status, name in err) == (2, True), err


@pytest.mark.slow
@pytest.mark.parametrize("command", ["prepare", "evaluate", "run"])
@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", {"lm_head.weight": torch.ones(32, 64)}, "hold another lm_head.weight"),
        ("qwen3_untied", {"lm_head.weight": None}, "lack lm_head.weight"),
        ("qwen3_moe", {"model.layers.1.mlp.experts.2.up_proj.weight": None}, "lack model.layers.1.mlp.experts.2"),
        ("llama", {"model.norm.weight": torch.ones(65)}, "has the shape [65]"),
    ],
)
def test_every_command_refuses_weights_that_are_not_the_configs(
    quick_cli, benchmark_file, models, tmp_path, command, kind, change, message
):
    folder = edited(models(kind), tmp_path, change)
    status, _, err = quick_cli(command, benchmark_file, f"model.name={folder}", f"output_dir={tmp_path / 'run'}")
    assert (status, message in err) == (2, True), err


def test_a_model_that_cannot_be_trained_is_never_scored_with_random_weights(
    quick_cli, benchmark_file, models, tmp_path
):
    folder = edited(models("gpt2"), tmp_path, {"transformer.ln_f.weight": None})
    status, _, err = quick_cli("evaluate", benchmark_file, f"model.name={folder}")
    assert (status, "lack transformer.ln_f.weight" in err) == (2, True), err


def test_a_tied_head_may_be_stored_twice(cli, benchmark_file, models, tmp_path):
    embedding = load_file(models() / "model.safetensors")["model.embed_tokens.weight"]
    assert (
        cli(
            "prepare", benchmark_file, f"model.name={edited(models(), tmp_path, {'lm_head.weight': embedding.clone()})}"
        )[0]
        == 0
    )


def edited(model, tmp_path, change):
    folder, tensors = shutil.copytree(model, tmp_path / "model"), load_file(model / "model.safetensors") | change
    save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder
