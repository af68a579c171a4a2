"""When `repeat` declines to record. test_mixer.py checks what a replay computes."""

from concurrent.futures import ThreadPoolExecutor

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
    assert calls_made("abc" * 4) == "abcabccc"


def test_a_thread_does_not_record_while_another_does():
    beside = []
    with ThreadPoolExecutor(1) as pool:
        assert calls_made("aaaa", lambda: beside.append(pool.submit(calls_made, "bbbb").result())) == "aa"
    assert beside == ["bb", "bbbb"]
