"""The course of an episode: its budget, its grade, its segments, and an environment that fails."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reasoning_grpo.algorithm.seeds import sample_seed
from reasoning_grpo.output.metrics import rollout_metrics
from reasoning_grpo.records import Group, Verdict, split_turns
from reasoning_grpo.tools.review.audit.episode_audit import EpisodeAudit, StoredCompletion
from reasoning_grpo.tools.review.records.recorded import beginning_of, is_transcript_of, segment_of
from tests.episodes.chat import call
from tests.refusals import refused

RIGHT = r"done \boxed{7}"
SHORT = "rollout.max_new_tokens=120"
IMPATIENT = "environment.turn_seconds=3"


def test_only_the_models_last_turn_is_graded(stage):
    in_reply, earlier, last = stage("Echo").play([r"say \boxed{7}", "done"], [r"\boxed{7}", "done 8"], ["say a", RIGHT])
    assert (in_reply.turns[0].replies, in_reply.text) == ([r"\boxed{7}"], "done")
    assert [in_reply.reward, earlier.reward, last.reward] == [0, 0, 1]


def test_max_turns_ends_an_episode_and_its_last_call_still_counts(stage):
    (sample,) = stage("Counter").play([call("add", amount=1)] * 9)
    assert [turn.replies for turn in sample.turns] == [["1"], ["2"], ["3"], ["4"], []]
    assert (sample.completion.finished, sample.verdict, sample.reward) == (True, Verdict.CORRECT, 1)


def test_each_episode_has_its_own_instance_and_gets_its_row(stage):
    scripts = ([call("add", amount=amount), call("add", amount=amount), "No more."] for amount in (1, 2, 5))
    samples = stage("Counter").play(*scripts, goal=10)
    assert [(sample.reward, sample.verdict) for sample in samples] == [(0.2, "wrong"), (0.4, "wrong"), (1, "correct")]


def test_one_budget_counts_every_token(stage):
    in_turn, in_reply, within = stage("Echo", SHORT).play(["say a", "b" * 200], ["do long"], ["say a", RIGHT])
    for sample in (in_turn, in_reply):
        assert (len(sample.completion.token_ids), sample.verdict, sample.reward) == (120, Verdict.TRUNCATED, 0)
    assert (in_reply.sampled_tokens, within.verdict) == (len("do long") + 1, Verdict.CORRECT)


def test_replies_enter_no_metric_of_the_model(stage):
    short, long = (rollout_metrics([Group(stage("Echo").play([first, RIGHT]))]) for first in ("say a12", "a12a12a"))
    assert long.pop("reply_tokens") == short.pop("reply_tokens") + 4
    assert long == short
    assert (short["turns"], short["entropy"], short["completion_length"]) == (2, 1, 8 + len(RIGHT) + 1)


def test_each_turn_has_its_own_seed_and_the_first_keeps_the_samples(stage):
    plain = stage("Echo")
    samples = plain.play(*[["say a", "say b", "done"]] * 2)
    seeds = [request.seed for request in plain.engine.requests]
    assert (seeds[:2], len(set(seeds))) == ([sample_seed(1, sample.id) for sample in samples], 6)


TURNS = st.lists(st.sampled_from(["say a", "", "say " + "b" * 30, "c" * 70, RIGHT]), min_size=5, max_size=5)


@pytest.mark.slow
@settings(max_examples=40)
@given(TURNS, st.integers(1, 120))
def test_segments_change_no_episode_and_review_reads_each_back(stage, script, segment_tokens):
    plain = stage("Echo", SHORT)
    (whole,), (sample,) = (plain.play(script, segment_tokens=size) for size in (None, segment_tokens))
    assert (sample.completion, sample.turns, sample.verdict) == (whole.completion, whole.turns, whole.verdict)
    ids, form = sample.completion.token_ids, plain.environment.responder.format
    assert [count for _, count in sample.weight_versions] == [
        len(ids[start : start + segment_tokens]) for start in range(0, len(ids), segment_tokens)
    ]
    assert is_transcript_of(ids, sample.turns, plain.tokens, form)

    starts = range(0, len(ids), segment_tokens)
    parts = [turn for start in starts for turn in split_turns(segment_of(sample, start, start + segment_tokens))]
    assert [part.prompt_ids for part in parts] == [request.prompt_ids for request in plain.engine.requests]
    beginning = beginning_of(sample, starts[-1])
    plain.engine.scripts["Task 0?"].clear()
    plain.engine.scripts["Task 0?"].extend(
        token for turn in split_turns(segment_of(sample, starts[-1], 120)) for token in turn.completion.token_ids
    )
    (again,) = plain.rollouts.complete([beginning], 1.0, segment_tokens)
    assert (again.completion.token_ids, again.turns, again.verdict) == (ids, sample.turns, sample.verdict)


def test_any_changed_id_or_call_breaks_a_transcript(stage):
    tools = stage("Counter")
    (sample,) = tools.play([call("add", amount=2), "Two."])
    ids, checked_by = sample.completion.token_ids, (tools.tokens, tools.environment.responder.format)
    assert is_transcript_of(ids, sample.turns, *checked_by)
    (other,) = tools.encode("#")
    for place in range(len(ids)):
        assert not is_transcript_of([*ids[:place], other, *ids[place + 1 :]], sample.turns, *checked_by)
    assert not is_transcript_of([*ids, other], sample.turns, *checked_by)
    sample.turns[0].calls[0] = sample.turns[0].calls[0]._replace(arguments='{"amount": 5}')
    assert not is_transcript_of(ids, sample.turns, *checked_by)


BAD_CALLS = {
    "broken JSON": '<tool_call>\n{"name": "add", "arguments": {\n</tool_call>',
    "no object": "<tool_call>\n[1]\n</tool_call>",
    "unclosed": '<tool_call>\n{"name": "add"',
    "unknown tool": call("subtract", amount=1),
    "a method that is no tool": call("get_reward"),
    "wrong argument": call("add", number=1),
    **{how: call("misbehave", how=how) for how in ("raise", "huge", "bytes", "surrogate")},
}


@pytest.mark.parametrize("bad_call", BAD_CALLS)
def test_a_bad_call_gets_an_error_as_its_reply_and_is_counted(stage, bad_call):
    (sample,) = stage("Counter").play([BAD_CALLS[bad_call], call("add", amount=5), "Five."])
    (reply,) = sample.turns[0].replies
    assert (reply.startswith("Error: "), len(reply) < 200, sample.reward) == (True, True, 1)
    assert rollout_metrics([Group([sample])])["environment_errors"] == 1


def test_a_turn_with_too_many_calls_makes_none(stage):
    tools = stage("Counter", "rollout.max_new_tokens=4000")
    allowed, refused = tools.play(*([call("add", amount=1) * count, "Done."] for count in (32, 33)), goal=32)
    assert [(sample.reward, sample.turns[0].errors) for sample in (allowed, refused)] == [(1, 0), (0, 1)]


@pytest.mark.parametrize(
    "how", ["raise", "huge", "bytes", "surrogate", "exit", pytest.param("hang", marks=pytest.mark.slow)]
)
def test_a_failing_environment_costs_one_episode(stage, how):
    plain, honest = stage("Echo", IMPATIENT), ["say a", "say b", "say c", RIGHT]
    samples = plain.play(honest, ["say a", f"do {how}"], honest)
    failure = Verdict.TIMEOUT if how == "hang" else Verdict.FAULT
    assert [sample.verdict for sample in samples] == [Verdict.CORRECT, failure, Verdict.CORRECT]
    assert (samples[1].reward, rollout_metrics([Group(samples)])["environment_errors"]) == (0, 1)


def test_the_others_keep_their_state_when_a_tool_ends_the_process(stage):
    adding = [*[call("add", amount=2)] * 3, "Six."]
    samples = stage("Counter").play(adding, [adding[0], call("misbehave", how="exit")], adding, goal=6)
    assert [(sample.verdict, sample.reward) for sample in samples] == [("correct", 1), ("fault", 0), ("correct", 1)]


def test_a_row_that_cannot_be_reset_or_whose_prompt_is_too_long_costs_its_own_episodes(stage):
    (broken,) = stage("Echo").play([RIGHT], question="A broken task?")
    (long,) = stage("Counter").play(["Hello."], hint="c" * 4000)
    assert (broken.verdict, long.verdict, len(long.prompt_ids) < 4000) == (Verdict.FAULT, Verdict.FAULT, True)


def test_the_audit_accepts_every_way_in_which_an_honest_episode_ends(stage):
    plain = stage("Echo", SHORT)
    samples = plain.play(["say a", RIGHT], ["b" * 200], ["say a", "b" * 200], ["do long"], ["do raise"])
    audit = EpisodeAudit(plain.config, plain.config.environment.name, seconds=60)
    stored = [StoredCompletion(one.problem, one.text, one.verdict, one.reward, one.turns) for one in samples]
    outcomes = audit.outcomes(stored)
    audit.close()
    assert outcomes == [None, *[(Verdict.TRUNCATED, None)] * 3, (Verdict.FAULT, None)]


def test_an_environment_that_is_not_deterministic_is_named(stage, capsys):
    stage("Echo", "seed=2").play(["say a", "done"])
    assert "deterministic" not in capsys.readouterr().err
    stage("Dice").play(["say a", "done"])
    assert "Dice is not deterministic" in capsys.readouterr().err


@pytest.mark.parametrize("environment", ["Dice", "RandomHint"])
def test_it_stops_the_run_where_the_transcript_would_leave_its_environment(stage, environment):
    with refused("environment.name"):
        stage(environment, "seed=3").play(["say a", "say b", "done"], segment_tokens=20)
