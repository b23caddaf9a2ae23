"""At which collectives a step is shown to be whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdsafe.rescuing.whole_steps import Kind, Point, WholeSteps

POINTS = {
    "next": Point(Kind.NEXT_BATCH),
    "agree": Point(Kind.AGREE),
    "barrier": Point(Kind.PAUSE),
    "a": Point(Kind.EXCHANGE, identity="a"),
    "b": Point(Kind.EXCHANGE, identity="b"),
    "compiled": Point(Kind.COMPILED_EXCHANGE, identity="c"),
    "buffers": Point(Kind.BEFORE_EXCHANGE),
    "local": Point(Kind.LOCAL_UPDATE),
    "allreduce": Point(Kind.OTHER),
}


def is_whole_at_the_last(words):
    steps, doubt = WholeSteps(), ""
    for word in words:
        if word in POINTS:
            doubt = steps.reach(POINTS[word])
        else:
            steps.pass_mark(is_step=word == "step")
    return not doubt


@pytest.mark.parametrize(
    "story",
    ["a a", "a allreduce a", "a a buffers", "step a", "step allreduce a", "step barrier barrier", "a b next",
     "a b a b keras a", "a b agree", "compiled compiled", "local a local a", "b a a"],
)  # fmt: skip
def test_shown_to_be_whole(story):
    assert is_whole_at_the_last(story.split())


@pytest.mark.parametrize(
    "story",
    ["a", "step allreduce", "allreduce allreduce", "barrier", "step a barrier", "step a a", "step a b", "a b a b",
     "a a b a a", "step a buffers", "step local compiled", "compiled local compiled", "step a agree", "next a b",
     "next a agree", "next a agree b", "keras a agree", "agree a agree b agree a agree"],
)  # fmt: skip
def test_not_shown_to_be_whole(story):
    assert not is_whole_at_the_last(story.split())


@given(st.lists(st.sampled_from([*POINTS, "step", "keras"])))
def test_no_history_makes_the_program_s_own_collective_or_a_second_model_s_exchange_whole(history):
    assert not is_whole_at_the_last([*history, "allreduce"])
    assert not is_whole_at_the_last([*history, "a", "b"])
