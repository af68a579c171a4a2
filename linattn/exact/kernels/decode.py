"""The sparse softmax branch's decoding step in Triton, as split-K attention (Flash-Decoding).

One kernel attends to the cache, and for a small batch its keys are split among programs. One copies out the token that
leaves the window. The last merges the partial results with the new token, and does all the writing.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, load_tile, store_tile
from linconvert.linattn.exact.kernels.cache import empty_evicted
from linconvert.linattn.exact.kernels.forward import cap_scores, online_softmax
from linconvert.linattn.exact.kernels.select import load_rank
from linconvert.linattn.exact.types import DecodeConstants, DecodeTensors, Evicted, ExactCache, Tokens
from linconvert.linattn.rotary.kernels import device_cos_sin, rope_pairs, rotated

LOWEST_RANK = tl.constexpr(-(2**63))


@device_function
def _free_entries(b_rank: tl.tensor, m_held: tl.tensor, hold: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The hold-th best rank, and which of the first `hold` entries have a worse one or no token."""
    # Found bit by bit, from the sign down.
    threshold = tl.full([], LOWEST_RANK, tl.int64)
    for bit in range(64):
        trial = threshold ^ (tl.full([], 1, tl.int64) << (63 - bit))
        threshold = tl.where(tl.sum((b_rank >= trial).to(tl.int32)) >= hold, trial, threshold)
    return threshold, (tl.arange(0, b_rank.shape[0]) < hold) & ((b_rank < threshold) | ~m_held)


@device_function
def rotate_back(keys: tl.tuple, b_distance: tl.tensor, b_step: tl.tensor) -> Any:
    """Rotating the two halves of each key back by its distance leaves the query as it is."""
    b_a, b_b = keys
    b_cos, b_sin = device_cos_sin(b_distance, b_step)
    return rotated(b_a, b_b, b_cos, -b_sin)


@device_function
def _scores_at_distance(
    queries: tl.tuple, keys: tl.tuple, b_distance: tl.tensor, b_step: tl.tensor, b_rope_scale: tl.tensor,
    scale: tl.tensor, N: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`cap_scores` of queries and keys before RoPE, each given as its two halves."""
    b_qa, b_qb = queries
    b_a, b_b = keys
    if N > 0:
        b_a, b_b = b_a * (b_rope_scale * b_rope_scale)[None, :], b_b * (b_rope_scale * b_rope_scale)[None, :]
        b_a, b_b = rotate_back((b_a, b_b), b_distance, b_step)
    b_dot = tl.dot(b_qa, tl.trans(b_a.to(b_qa.dtype)), input_precision=PRECISION)
    b_dot = tl.dot(b_qb, tl.trans(b_b.to(b_qa.dtype)), b_dot, input_precision=PRECISION)
    b_s, _ = cap_scores(b_dot, scale, SOFTCAP)
    return b_s


@device_function
def _reselect_held(
    keys: tl.tensor, values: tl.tensor, priority: tl.tensor, position: tl.tensor, start: tl.tensor,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, D: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The tokens of the block at `start` that are among the HOLD best take the places of those that no longer are."""
    o_s, o_d = tl.arange(0, BS), tl.arange(0, BD)
    m_held = (o_s < HOLD) & (o_s < start - SINKS)
    b_position = tl.where(o_s < HOLD, tl.load(position + o_s, m_held, 0), start + o_s - HOLD)
    b_rank = load_rank(priority + o_s, b_position, m_held | ((o_s >= HOLD) & (o_s < HOLD + W) & (b_position >= SINKS)))
    threshold, m_free = _free_entries(b_rank, m_held, HOLD)
    b_free = tl.cumsum(m_free.to(tl.int32))
    tl.debug_barrier()

    placed = 0
    for i_w in range(0, W, 8):
        o_w = i_w + tl.arange(0, 8)
        m_in = (o_w < W) & (start + o_w >= SINKS)
        m_in &= load_rank(priority + HOLD + o_w, start + o_w, m_in) >= threshold
        # The n-th winner takes the n-th free entry.
        o_to = tl.sum((b_free[None, :] < (placed + tl.cumsum(m_in.to(tl.int32)))[:, None]).to(tl.int32), 1)
        placed += tl.sum(m_in.to(tl.int32))
        tl.store(priority + o_to, tl.load(priority + HOLD + o_w, m_in, 0), m_in)
        tl.store(position + o_to, start + o_w, m_in)
        o_source, o_target = (
            (SINKS + HOLD + o_w)[:, None] * D + o_d[None, :],
            (SINKS + o_to)[:, None] * D + o_d[None, :],
        )
        m_x = m_in[:, None] & (o_d < D)[None, :]
        tl.store(keys + o_target, tl.load(keys + o_source, m_x, 0), m_x)
        tl.store(values + o_target, tl.load(values + o_source, m_x, 0), m_x)


@kernel("sliding_window", "max_age")
def step_attend_kernel(
    q: tl.tensor, positions: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_position: tl.tensor, parts: tl.tensor,
    steps: tl.tensor, rope_scale: tl.tensor, scale: tl.tensor, sliding_window: tl.tensor, max_age: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BG: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, BP: tl.constexpr,
) -> None:  # fmt: skip
    """Attends to SPAN cache entries. parts [splits, N, Hq, D + 16] gets the accumulator, running max and sum."""
    FAR: tl.constexpr = SINKS + HOLD
    i_nh, i_split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i_h, slot, t = i_nh % H, tl.load(slots + i_nh // H).to(tl.int64), tl.load(positions + i_nh // H).to(tl.int32)
    ring = t % W
    keys += slot * s_keys + i_h * (FAR + W) * D
    values += slot * s_values + i_h * (FAR + W) * D
    position += slot * s_position + i_h * HOLD

    o_d, o_g = tl.arange(0, BD), tl.arange(0, BG)
    o_a, o_b, m_p, b_step, b_rope_scale = rope_pairs(steps, rope_scale, N, D, BP)
    p_q, m_q = q + (i_nh * G + o_g)[:, None] * D, (o_g < G)[:, None] & m_p[None, :]
    b_qa, b_qb = tl.load(p_q + o_a[None, :], m_q, 0), tl.load(p_q + o_b[None, :], m_q, 0)
    b_o = tl.zeros([BG, BD], tl.float32)
    b_max, b_sum = tl.full([BG], -1e30, tl.float32), tl.zeros([BG], tl.float32)
    for i_c in range(0, SPAN, BK):
        o_c = i_split * SPAN + i_c + tl.arange(0, BK)
        b_near = (ring + W + FAR - o_c) % W
        m_used = (slot >= 0) & tl.where(o_c < FAR, o_c < t - ring, (o_c < FAR + W) & (b_near > 0) & (b_near <= t))
        b_far = o_c
        if HOLD > 0:
            m_held = m_used & (o_c >= SINKS) & (o_c < FAR)
            b_far = tl.where(o_c < SINKS, o_c, tl.load(position + o_c - SINKS, m_held, 0))
        m_seen = m_used & tl.where(o_c < FAR, (t - b_far >= W) & (t - b_far < sliding_window), b_near < sliding_window)

        p_k, m_k = keys + o_c[:, None] * D, m_used[:, None] & m_p[None, :]
        b_a, b_b = tl.load(p_k + o_a[None, :], m_k, 0), tl.load(p_k + o_b[None, :], m_k, 0)
        b_values = load_tile(values, o_c, m_used, D, o_d, D).to(b_qa.dtype)
        b_distance = tl.where(o_c < FAR, t - tl.maximum(b_far, t - ring - max_age), b_near)
        b_s = _scores_at_distance(
            (b_qa, b_qb), (b_a, b_b), b_distance, b_step, b_rope_scale, scale, N, SOFTCAP, PRECISION
        )
        b_s = tl.where(m_seen[None, :], b_s, float("-inf"))
        b_o, b_max, b_sum = online_softmax(b_s, b_values, b_o, b_max, b_sum, scale, PRECISION)
    o_part = (i_split * tl.num_programs(0) + i_nh) * G + o_g
    store_tile(parts, o_part, o_g < G, D + 16, o_d, D, b_o)
    tl.store(parts + o_part * (D + 16) + D, b_max, o_g < G)
    tl.store(parts + o_part * (D + 16) + D + 1, b_sum, o_g < G)


@kernel()
def step_evicted_kernel(
    positions: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor, gates: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_gates: tl.tensor,
    old_k: tl.tensor, old_v: tl.tensor, decay: tl.tensor, beta: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, FAR: tl.constexpr, W: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    i_nh, o_d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    i_h, slot, t = i_nh % H, tl.load(slots + i_nh // H).to(tl.int64), tl.load(positions + i_nh // H).to(tl.int32)
    evicts, m_d, o_ring = (slot >= 0) & (t >= W), o_d < D, (i_h * (FAR + W) + FAR + t % W) * D + o_d
    gates += slot * s_gates + (i_h * W + t % W) * 2
    b_k = tl.load(keys + slot * s_keys + o_ring, m_d & evicts, 0)
    b_v = tl.load(values + slot * s_values + o_ring, m_d & evicts, 0)
    old_decay, old_beta = tl.load(gates, evicts, 0), tl.load(gates + 1, evicts, 0)
    tl.store(old_k + i_nh * D + o_d, b_k, m_d)
    tl.store(old_v + i_nh * D + o_d, b_v, m_d)
    tl.store(decay + i_nh, old_decay)
    tl.store(beta + i_nh, old_beta)


@device_function
def _merge_parts(
    parts: tl.tensor, other_parts: tl.tensor, i_q: tl.tensor, queries: tl.tensor, own: tl.tensor, b_v: tl.tensor,
    SPLITS: tl.constexpr, OTHERS: tl.constexpr, D: tl.constexpr, BP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Query i_q's output and lse, from all splits and from the new token, which has the score `own` and value b_v."""
    o_split, o_d = tl.arange(0, BP), tl.arange(0, b_v.shape[0])[None, :]
    p_part, m_part = parts + (o_split * queries + i_q) * (D + 16), o_split < SPLITS + OTHERS
    if other_parts is not None:
        p_part = tl.where(o_split < SPLITS, p_part, other_parts + ((o_split - SPLITS) * queries + i_q) * (D + 16))
    b_parts = tl.load(p_part[:, None] + o_d, m_part[:, None] & (o_d < D), 0)
    b_maxes, b_sums = tl.load(p_part + D, m_part, -1e30), tl.load(p_part + D + 1, m_part, 0)
    most = tl.maximum(own, tl.max(b_maxes))
    weight, b_weights = tl.exp2(own - most), tl.exp2(b_maxes - most)
    total = weight + tl.sum(b_sums * b_weights)
    return (b_v * weight + tl.sum(b_parts * b_weights[:, None], 0)) / total, (most + tl.log2(total)) / LOG2E


@kernel()
def step_slide_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, new_gates: tl.tensor, new_priority: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, parts: tl.tensor, other_parts: tl.tensor,
    keys: tl.tensor, values: tl.tensor, gates: tl.tensor, priority: tl.tensor, position: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_gates: tl.tensor, s_priority: tl.tensor, s_position: tl.tensor,
    o: tl.tensor, lse: tl.tensor, rope_scale: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr,
    SPLITS: tl.constexpr, OTHERS: tl.constexpr, BP: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    """A KV head has a program for each query head, which merges all parts with the new token.

    In one more, the new token takes the evicted one's entry, and a block's last token reselects.
    """
    FAR: tl.constexpr = SINKS + HOLD
    i_nh, o_d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    slot, m_d = tl.load(slots + i_nh // H).to(tl.int64), o_d < D
    active, b_k, b_v = slot >= 0, tl.load(k + i_nh * D + o_d, m_d, 0), tl.load(v + i_nh * D + o_d, m_d, 0)
    if tl.program_id(1) < G:
        i_q, b_gain = i_nh * G + tl.program_id(1), tl.where(o_d < 2 * N, rope_scale * rope_scale, 1.0)
        own, _ = cap_scores(tl.sum(tl.load(q + i_q * D + o_d, m_d, 0) * (b_k * b_gain)), scale, SOFTCAP)
        b_o, log_sum = _merge_parts(
            parts, other_parts, i_q, tl.num_programs(0) * G, own * (scale * LOG2E), b_v, SPLITS, OTHERS, D, BP
        )
        tl.store(o + i_q * D + o_d, tl.where(active, b_o, 0.0), m_d)
        tl.store(lse + i_q, tl.where(active, log_sum, 0.0))
        return

    i_h, t = i_nh % H, tl.load(positions + i_nh // H).to(tl.int32)
    ring, o_two = t % W, tl.arange(0, 2)
    keys += slot * s_keys + i_h * (FAR + W) * D
    values += slot * s_values + i_h * (FAR + W) * D
    gates += slot * s_gates + (i_h * W + ring) * 2
    priority += slot * s_priority + i_h * (HOLD + W)
    o_ring, b_gates = (FAR + ring) * D + o_d, tl.load(new_gates + i_nh * 2 + o_two)
    tl.store(keys + o_ring, b_k, m_d & active)
    tl.store(values + o_ring, b_v, m_d & active)
    tl.store(keys + t * D + o_d, b_k, m_d & active & (t < SINKS))
    tl.store(values + t * D + o_d, b_v, m_d & active & (t < SINKS))
    tl.store(gates + o_two, b_gates, active)
    if HOLD > 0:
        tl.store(priority + HOLD + ring, tl.load(new_priority + i_nh), active)
        if active & (ring == W - 1):
            tl.debug_barrier()
            _reselect_held(
                keys, values, priority, position + slot * s_position + i_h * HOLD, t - ring, SINKS, HOLD, W, D, BS, BD
            )


def fills_gpu(programs: int, q: Tensor) -> bool:
    """Whether so many programs fill the GPU of `q` several times."""
    return programs >= 4 * gpu_of(q).processors


def step_tiles(programs: int, group: int, width: int, q: Tensor) -> tuple[int, int]:
    """The keys in a tile and the warps. Where there are programs enough, one warp each needs no barriers."""
    if fills_gpu(programs, q) and group <= 16 and width <= 128 and q.element_size() == 2:
        return 16, 1
    return min(64, 16_384 // (width * q.element_size())), 4


def _step_shape(q: Tensor, cache: ExactCache, c: DecodeConstants) -> dict[str, float]:
    (sinks, hold, window), heads = cache.sizes, cache.keys.shape[1]
    shape = {"H": heads, "G": q.shape[1] // heads, "D": q.shape[2], "BD": padded(q.shape[2]), "N": len(c.steps)}
    return {**shape, "SINKS": sinks, "HOLD": hold, "W": window, "SOFTCAP": c.softcap}


def launch_attend_cached(q: Tensor, slots: Tensor, positions: Tensor, cache: ExactCache, c: DecodeConstants) -> Tensor:
    """The `parts` of `step_attend_kernel`. This and the next two launchers take contiguous tensors."""
    (batch_size, query_heads, size), (_, heads, entries, _) = q.shape, cache.keys.shape
    tile, warps = step_tiles(batch_size * heads, query_heads // heads, padded(size), q)
    tiles = cdiv(entries, tile)
    span = cdiv(tiles, 12) if batch_size * heads < gpu_of(q).processors else tiles
    parts = q.new_empty(cdiv(tiles, span), batch_size, query_heads, size + 16, dtype=torch.float32)
    read = cache.keys, cache.values, cache.position
    step_attend_kernel[batch_size * heads, len(parts)](
        q, positions, slots, *read, *(x.stride(0) for x in read), parts,
        c.steps, float(c.rope_scale), float(c.scale), c.sliding_window, c.max_age, **_step_shape(q, cache, c),
        PRECISION=dot_precision(), SPAN=span * tile, BG=padded(query_heads // heads), BK=tile, BP=padded(size // 2),
        num_warps=warps, num_stages=2,
    )  # fmt: skip
    return parts


def launch_evicted(k: Tensor, slots: Tensor, positions: Tensor, cache: ExactCache) -> Evicted:
    """The tokens that the new keys k will replace in the window."""
    (batch_size, heads, size), (sinks, hold, window) = k.shape, cache.sizes
    keys, values, gates = evicted = empty_evicted(batch_size, k, cache.gates)
    read = cache.keys, cache.values, cache.gates
    step_evicted_kernel[(batch_size * heads,)](
        positions, slots, *read, *(x.stride(0) for x in read), keys, values, *gates.unbind(-1),
        H=heads, D=size, FAR=sinks + hold, W=window, BD=padded(size), num_warps=1,
    )  # fmt: skip
    return evicted


def launch_slide(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, c: DecodeConstants,
    parts: Tensor, other_parts: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """o and lse. `other_parts` are the partial results for keys outside this cache."""
    (batch_size, heads, _), (_, hold, window) = new.keys.shape, cache.sizes
    o, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
    splits, others = len(parts), 0 if other_parts is None else len(other_parts)
    step_slide_kernel[batch_size * heads, q.shape[1] // heads + 1](
        q, *new, slots, parts, other_parts, *cache, *(x.stride(0) for x in cache),
        o, lse, float(c.rope_scale), float(c.scale), **_step_shape(q, cache, c),
        SPLITS=splits, OTHERS=others, BP=1 << (splits + others - 1).bit_length(), BS=padded(hold + window),
    )  # fmt: skip
    return o, lse


def launch_step(
    q: Tensor, new: Tokens, slots: Tensor, cache: ExactCache, c: DecodeConstants, other_parts: Tensor | None = None
) -> DecodeTensors:
    """`exact_step` in Triton."""
    q, slots, new = q.contiguous(), slots.contiguous(), Tokens._make(x.contiguous() for x in new)
    with on_device(q):
        keys, values, gates = launch_evicted(new.keys, slots, new.position, cache)
        parts = launch_attend_cached(q, slots, new.position, cache, c)
        return *launch_slide(q, new, slots, cache, c, parts, other_parts), keys, values, gates.contiguous()
