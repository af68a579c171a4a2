"""Caches of different sizes in pages of one size."""

import random

import pytest

from linconvert.serve.pages import pack


def test_equal_caches_get_a_page_each():
    pages = pack({block: [640, 512] for block in (0, 1, 3)}, kept_layers=2)
    assert pages == (640, [[0], [1], [3]])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_request_takes_little_more_than_its_caches(seed, ranks):
    generator = random.Random(seed)
    ladder = [96] * 11 + [384] * 4 + [768] * 3 + [1536, 3072]
    sizes = {
        block: [sum(260 + hold for hold in generator.choices(ladder, k=8 // ranks)) for _ in range(ranks)]
        for block in range(32)
    }
    pages = pack(sizes)
    assert sorted(block for page in pages.blocks for block in page) == list(sizes)
    for rank in range(ranks):
        assert max(sum(sizes[block][rank] for block in page) for page in pages.blocks) <= pages.size
    needed = max(sum(size[rank] for size in sizes.values()) for rank in range(ranks))
    assert pages.request_bytes <= 1.05 * needed < 0.8 * 32 * max(map(max, sizes.values()))


def test_kept_layers_keep_the_pages_small():
    sizes = {block: [size] for block, size in enumerate([30, 20, 30, 30, 20, 30, 30, 10])}
    assert pack(sizes).request_bytes == 200
    assert pack(sizes, kept_layers=7).size == 30
