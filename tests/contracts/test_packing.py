"""Documents stay apart in every way in which transformers and its trainers pack them."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from support.students import assert_same, make_student, random_ids

pytestmark = pytest.mark.usefixtures("no_grad")

LENGTHS = [19, 1, 14]
IDS = random_ids(1, sum(LENGTHS))


def collated(**options):
    documents = [{"input_ids": document.tolist()} for document in IDS[0].split(LENGTHS)]
    return DataCollatorWithFlattening(return_position_ids=False, **options)(documents)


def counted_from(*firsts):
    return torch.cat([first + torch.arange(length) for first, length in zip(firsts, LENGTHS, strict=True)])[None]


PACKINGS = {
    "flash attention": collated(return_flash_attn_kwargs=True),
    "seq_idx": collated(return_seq_idx=True),
    "offsets beside running positions": collated(return_flash_attn_kwargs=True)
    | {"position_ids": counted_from(0, 19, 20)},
    "positions from 2": {"position_ids": counted_from(2, 2, 2)},
    "positions that jump": {"position_ids": counted_from(0, 100, 200)},
    "numbered mask": {"attention_mask": torch.arange(1, 4).repeat_interleave(torch.tensor(LENGTHS))[None]},
}


@pytest.fixture(scope="module")
def student():
    return make_student("llama", "gated-kept")


def alone(student):
    return torch.cat([student(document).logits for document in IDS.split(LENGTHS, 1)], 1)


@pytest.mark.parametrize("packing", PACKINGS)
def test_each_document_gives_what_it_gives_alone(student, packing):
    assert_same(student(**{"input_ids": IDS, **PACKINGS[packing]}).logits, alone(student))


def test_positions_start_again_after_padding(student):
    ids, position_ids = (torch.cat([x[:, :19], x[:, :2] * 0, x[:, 19:]], 1) for x in (IDS, counted_from(2, 2, 2)))
    real = position_ids > 0
    assert_same(student(ids, attention_mask=real, position_ids=position_ids).logits[real], alone(student)[0])
