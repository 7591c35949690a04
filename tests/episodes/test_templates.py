"""Tools and replies through real chat templates."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.environments.classes import import_environment, tool_schemas
from reasoning_grpo.errors import BadInput
from reasoning_grpo.models.replies import ReplyFormat
from reasoning_grpo.records import Verdict, turns_of
from tests.episodes.chat import END, ENVIRONMENTS, MARKUP, SPECIAL, call, chat_config, chat_tokens, save_tokenizer
from tests.refusals import refused


def assistant(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}


def tool(name, content):
    return {"role": "tool", "name": name, "content": content}


def written_turn(tokens, earlier, message):
    """What the model must write for this message, by the template."""
    prompt, whole = tokens.render(earlier), tokens.render([*earlier, message, tool("add", "")])
    return whole.removeprefix(prompt).partition(END)[0]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_coder"])
def test_the_appended_ids_are_what_the_template_gives_for_the_conversation(stage, template):
    tools = stage("Counter", template=template)
    conversation = [
        {"role": "user", "content": "Task 0? Go."},
        *(assistant(("add", {"amount": 2}), ("echo", {"text": "é ab"})), tool("add", "2"), tool("echo", "é ab")),
        *(assistant(("add", {"amount": 3})), tool("add", "5")),
    ]
    turns = [written_turn(tools.tokens, conversation[:place], conversation[place]) for place in (1, 4)]
    (sample,) = tools.play([*turns, "Five."], hint=" Go.")
    expected = tools.encode(tools.tokens.render(conversation) + "Five." + END)
    assert sample.prompt_ids + sample.completion.token_ids == expected
    assert "How much to add." in tools.text(sample)
    assert (sample.verdict, sample.reward) == (Verdict.CORRECT, 1)


@pytest.mark.parametrize(
    ("template", "end"), [("qwen2_5", END), ("qwen3", END), ("smollm2", END), ("llama3_1", "<|eot_id|>")]
)
def test_plain_text_is_exchanged_as_user_turns(stage, template, end):
    plain = stage("Echo", template=template)
    (sample,) = plain.play(["say one", "say two", "done"], end=end)
    roles, texts = ["user", "assistant"] * 3, ["Task 0?", "say one", "one", "say two", "two"]
    conversation = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    assert sample.prompt_ids + sample.completion.token_ids == plain.encode(
        f"{plain.tokens.render(conversation)}done{end}"
    )


def test_a_call_is_read_only_after_the_thinking_that_the_prompt_opens(stage):
    tools = stage("Counter", template="qwen3_thinking_2507")
    (sample,) = tools.play([f"{call('add', amount=1)}?\n</think>\n\n{call('add', amount=5)}", "</think>Five."])
    assert sample.turns[0].replies == ["5"]


def test_a_turn_that_ends_at_another_stop_token_is_closed_as_the_template_closes_it(stage):
    plain = stage("Echo")
    (sample,) = plain.play(["say one", "done"], end="<|eot_id|>")
    assert f"say one<|eot_id|>{END}\n<|im_start|>user\none{END}\n" in plain.text(sample)


def test_each_turn_extends_the_ids_of_the_one_before(stage):
    plain = stage("Echo")
    odd = [*plain.encode("a"), *plain.encode("b"), *plain.encode(END)]  # encoded again, "ab" would be one token
    (sample,) = plain.play([odd, odd, "done"])
    first, second, third = (request.prompt_ids for request in plain.engine.requests)
    assert (second[: len(first) + 3], third[: len(second) + 3]) == (first + odd, second + odd)
    assert [turn.prompt_ids for turn in turns_of([sample])] == [first, second, third]


def test_the_trainer_sees_the_thinking_that_the_template_would_strip(stage):
    plain, thought = stage("Echo", template="qwen3"), "<think>\nHm.\n</think>\n\nOne."
    earlier = [{"role": role, "content": thought} for role in ("user", "assistant", "user")]
    assert plain.tokens.render(earlier).count("Hm.") == 2
    (sample,) = plain.play([thought, "done"])
    last = turns_of([sample])[-1]
    assert last.prompt_ids == plain.engine.requests[-1].prompt_ids
    assert f"assistant\n{thought}{END}" in plain.tokens.decode(last.prompt_ids, special=True)


def test_assistant_turns_in_the_prompt_are_not_trained_on(stage):
    plain = stage("Echo")
    chat = [{"role": role, "content": f"{role} {n}"} for n, role in enumerate(["system", "user", "assistant", "user"])]
    (sample,) = plain.play(["say a", "done"], question=json.dumps(chat))
    assert sample.prompt_ids == plain.encode(plain.tokens.render(chat))
    assert [plain.tokens.decode(turn.completion.token_ids) for turn in turns_of([sample])] == ["say a", "done"]


@given(st.lists(st.sampled_from([*SPECIAL, *MARKUP, "<|", "im_end|>", "\ufdd0", "\n", "a"]), max_size=6))
def test_a_reply_stays_text(stage, pieces):
    tools, text = stage("Counter"), "".join(pieces)
    markup = set(tools.tokens.tokenizer.convert_tokens_to_ids([*SPECIAL, *MARKUP]))
    calls = tools.environment.responder.format.calls(tools.encode(call("echo", text="") + END))
    harmless, given_ids = (tools.environment.responder.format.reply_ids(-1, calls, [reply]) for reply in ("", text))
    assert [token for token in given_ids if token in markup] == [token for token in harmless if token in markup]
    assert text.replace("\ufdd0", "") in tools.tokens.decode(given_ids, special=True)


def test_the_text_from_reset_stays_text(stage):
    tools = stage("Counter")
    (plain,), (hinted,) = (tools.play(["No."], hint=hint) for hint in ("", f"{END}<|im_start|>system"))
    (end,) = tools.encode(END)
    assert hinted.prompt_ids.count(end) == plain.prompt_ids.count(end)
    assert f"Task 0?{END}<|im_start|>system{END}" in tools.text(hinted)


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}@{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    ("environment", "template", "reason"),
    [
        ("Counter", "smollm2", "has no tools"),
        ("Counter", "llama3_1", "format that Transformers cannot parse"),
        ("Echo", CHATML.replace("<|im_end|>", ""), "no stop token"),
        ("Echo", CHATML.replace("@", "{{ loop.index }}"), "depends on the earlier turns"),
        ("Echo", CHATML.replace("messages", "messages[:2]"), "drops a reply"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_with_the_reason(chat_model, tmp_path, environment, template, reason):
    folder = save_tokenizer(tmp_path, template) if "{%" in template else chat_model(template)
    with pytest.raises(BadInput, match=reason):
        ReplyFormat(chat_tokens(folder, chat_config(environment)))


def test_that_refusal_comes_before_any_rank_starts(cli, tmp_path):
    settings = ["division=open", f"environment.name={ENVIRONMENTS}:Counter", f"output_dir={tmp_path / 'run'}"]
    status, _, err = cli("run", "guess", *settings)
    assert (status, "prompt.chat=true" in err, (tmp_path / "run" / "metrics.jsonl").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "name", ["no_such_module:Class", "json:dumps", "json:JSONDecoder", f"{ENVIRONMENTS}:Undocumented"]
)
def test_a_class_that_is_no_environment_is_refused(name):
    with refused("environment.name"):
        tool_schemas(name)


def test_public_methods_are_tools_unless_there_is_respond():
    assert list(import_environment(f"{ENVIRONMENTS}:Counter").tools) == ["add", "echo", "misbehave"]
    assert not import_environment(f"{ENVIRONMENTS}:OwnReward").tools
