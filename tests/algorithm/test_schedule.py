import pytest
from hypothesis import given
from hypothesis import strategies as st

from reasoning_grpo.algorithm.schedule import Schedule

SCHEDULES = st.integers(0, 15).flatmap(
    lambda lag: st.builds(Schedule, st.just(lag), st.integers(1, lag + 1), st.integers(1, 200))
)


def test_an_example_by_hand():
    schedule = Schedule(max_lag=2, segments=3, max_new_tokens=10)
    assert schedule.waves(0) == [{1: 0}, {1: 1, 2: 0}, {1: 2, 2: 1, 3: 0}]
    assert schedule.waves(3) == [{4: 2, 5: 1, 6: 0}]
    assert schedule.versions(step=5, length=9) == [(2, 4), (3, 4), (4, 1)]
    assert schedule.versions(step=2, length=10) == [(0, 4), (0, 4), (1, 2)]


@given(SCHEDULES, st.integers(1, 40))
def test_each_segment_is_made_once_in_order_by_its_version_and_before_its_step_trains(schedule, step):
    made = [(version, one[step]) for version in range(60) for one in schedule.waves(version) if step in one]
    assert made == [(max(0, step - 1 - schedule.max_lag + segment), segment) for segment in range(schedule.segments)]
    assert made == [(schedule.version(step, segment), segment) for segment in range(schedule.segments)]
    assert made[-1][0] < step


@given(SCHEDULES, st.integers(0, 40))
def test_a_round_begins_one_step_and_overlaps_an_update_only_if_that_does_not_need_it(schedule, version):
    rounds = schedule.waves(version)
    assert all(list(one) == sorted(one) and list(one.values()).index(0) == len(one) - 1 for one in rounds)
    assert schedule.overlaps_training == (version + 1 not in rounds[-1])


@given(SCHEDULES, st.integers(1, 40), st.data())
def test_the_segments_cover_an_answer_and_are_no_longer_than_they_must_be(schedule, step, data):
    length = data.draw(st.integers(1, schedule.max_new_tokens))
    counts = [count for _, count in schedule.versions(step, length)]
    assert (sum(counts), len(counts) <= schedule.segments) == (length, True)
    assert set(counts[:-1]) <= {schedule.segment_tokens} and 1 <= counts[-1] <= schedule.segment_tokens
    assert (schedule.segment_tokens - 1) * schedule.segments < schedule.max_new_tokens


@pytest.mark.parametrize("segments", [0, 4])
def test_a_segment_cannot_come_from_weights_that_do_not_exist_yet(segments):
    with pytest.raises(ValueError, match="which is 3"):
        Schedule(max_lag=2, segments=segments, max_new_tokens=10)
