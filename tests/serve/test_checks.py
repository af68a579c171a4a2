"""The check of the engines' GPU tests tells rounding from a request that saw another's state."""

import pytest
import torch

pytest.importorskip("openai")

from support import serving
from support.students import make_student, random_ids, save_student


def test_one_reply_that_continues_another_prompt_is_a_fault(tmp_path):
    folder = save_student(make_student(), tmp_path)
    rows = random_ids(12, 50).tolist()
    rounded = serving.reference(folder, torch.bfloat16)
    replies = [serving.scored_by(rounded, serving.Reply(row[:30], row[30:], [], 0)) for row in rows]
    rounding = serving.errors_in_bfloat16(folder, replies)
    serving.assert_as_close(folder, replies, rounding)

    mixed_up = serving.scored_by(rounded, replies[0]._replace(prompt=rows[1][:29] + rows[0][29:30]))
    with pytest.raises(AssertionError, match="beyond rounding and near ties"):
        serving.assert_as_close(folder, [mixed_up._replace(prompt=replies[0].prompt), *replies[1:]], rounding)
