"""What `repeat` records, and when it declines. test_mixer.py checks a whole mixer's replay."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from linconvert.linattn.replay import repeat


def calls_made(kinds, during=lambda: None):
    x, recordings, made = torch.ones(2), {}, []
    for kind in kinds:

        def call(kind=kind):
            made.append(kind)
            during()
            return x + 1

        assert repeat(call, [x], kind, recordings).tolist() == [2, 2]
    return "".join(made)


def test_a_pass_keeps_at_most_two_recordings():
    assert calls_made("abc" * 4) == "abcbccc"


def test_passes_that_live_side_by_side_share_that_limit():
    x, passes = torch.ones(2), [{}, {}, {}]
    for recordings in passes:
        repeat(x.clone, [x], "", recordings)
    assert [any(recordings.values()) for recordings in passes] == [True, True, False]
    del passes[0]
    assert calls_made("aaa") == "a"


def test_a_thread_does_not_record_while_another_does():
    beside = []
    with ThreadPoolExecutor(1) as pool:
        assert calls_made("aaaa", lambda: beside.append(pool.submit(calls_made, "bbbb").result())) == "a"
    assert beside == ["bbbb"]


def into_scratch(x):
    return torch.empty_like(x).copy_(x)


CALLS = {
    "a view of an input": lambda x: x[1:, ::2].t(),
    "views that an operation reads": lambda x: sum(x[:, 1:].unbind(1)),
    "another dtype": lambda x: x[1:].view(torch.int32)[:, 1] + 1,
    "a reshape that copies": lambda x: x.t().reshape(-1),
    "scratch": into_scratch,
    "a view of scratch": lambda x: into_scratch(x)[1].view(torch.int32),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", CALLS.values(), ids=CALLS)
def test_each_replay_has_its_own_result_wherever_its_input_lies(function, mode):
    first, *later = torch.randn(3, 4, 4).unbind()[::-1]
    recordings = {}
    with mode():
        results = [repeat(lambda: function(first), [first], "", recordings)]
        results += [repeat(pytest.fail, [x], "", recordings) for x in later]
    assert [result.tolist() for result in results] == [function(x).tolist() for x in (first, *later)]
