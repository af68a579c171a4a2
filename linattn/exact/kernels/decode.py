"""The exact part's decoding step in Triton.

The first kernel only reads the memory, so with few rows its keys can be split among programs. The second joins their
sums with the new token, and does all the writing.
"""

import torch
import triton.language as tl
from torch import Tensor

from linconvert.linattn.common.backend import dot_precision, gpu_of, on_device, padded
from linconvert.linattn.common.chunks import cdiv
from linconvert.linattn.common.kernels import LOG2E, device_function, kernel, load_tile, store_tile
from linconvert.linattn.exact.kernels.forward import add_keys, cap_scores
from linconvert.linattn.exact.kernels.select import load_rank
from linconvert.linattn.exact.types import Constants, Stepped, Stored, Tokens
from linconvert.linattn.rotary.kernels import device_cos_sin, pairs

_LOWEST = tl.constexpr(-(2**63))


@device_function
def _renew(
    keys: tl.tensor, values: tl.tensor, priority: tl.tensor, position: tl.tensor, start: tl.tensor,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, D: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr,
) -> None:  # fmt: skip
    """The tokens of the block at `start` that are among the HOLD best take the places of those that no longer are."""
    o_s, o_d = tl.arange(0, BS), tl.arange(0, BD)
    m_held = (o_s < HOLD) & (o_s < start - SINKS)
    b_position = tl.where(o_s < HOLD, tl.load(position + o_s, m_held, 0), start + o_s - HOLD)
    b_rank = load_rank(priority + o_s, b_position, m_held | ((o_s >= HOLD) & (o_s < HOLD + W) & (b_position >= SINKS)))
    # The HOLD-th best rank, found bit by bit from the sign down.
    bar = tl.full([], _LOWEST, tl.int64)
    for bit in range(64):
        trial = bar ^ (tl.full([], 1, tl.int64) << (63 - bit))
        bar = tl.where(tl.sum((b_rank >= trial).to(tl.int32)) >= HOLD, trial, bar)
    b_free = tl.cumsum(((o_s < HOLD) & ((b_rank < bar) | ~m_held)).to(tl.int32))
    tl.debug_barrier()

    placed = 0
    for i_w in range(0, W, 8):
        o_w = i_w + tl.arange(0, 8)
        m_in = (o_w < W) & (start + o_w >= SINKS)
        m_in &= load_rank(priority + HOLD + o_w, start + o_w, m_in) >= bar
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


@kernel("reach", "max_age")
def step_attend_kernel(
    q: tl.tensor, positions: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_position: tl.tensor, parts: tl.tensor,
    steps: tl.tensor, gain: tl.tensor, scale: tl.tensor, reach: tl.tensor, max_age: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BG: tl.constexpr, BK: tl.constexpr, BD: tl.constexpr, BP: tl.constexpr,
) -> None:  # fmt: skip
    """Over SPAN entries. A row of parts [splits, rows, Hq, D + 16] gets the weighted sum, top score and total."""
    FAR: tl.constexpr = SINKS + HOLD
    i_row, i_split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i_h, slot, t = i_row % H, tl.load(slots + i_row // H).to(tl.int64), tl.load(positions + i_row // H).to(tl.int32)
    ring = t % W
    keys += slot * s_keys + i_h * (FAR + W) * D
    values += slot * s_values + i_h * (FAR + W) * D
    position += slot * s_position + i_h * HOLD

    o_d, o_g = tl.arange(0, BD), tl.arange(0, BG)
    o_a, o_b, m_p, b_step, b_gain = pairs(steps, gain, N, D, BP)
    p_q, m_q = q + (i_row * G + o_g)[:, None] * D, (o_g < G)[:, None] & m_p[None, :]
    b_qa, b_qb = tl.load(p_q + o_a[None, :], m_q, 0), tl.load(p_q + o_b[None, :], m_q, 0)
    b_o = tl.zeros([BG, BD], tl.float32)
    b_top, b_total = tl.full([BG], -1e30, tl.float32), tl.zeros([BG], tl.float32)
    for i_c in range(0, SPAN, BK):
        o_c = i_split * SPAN + i_c + tl.arange(0, BK)
        b_near = (ring + W + FAR - o_c) % W
        m_used = (slot >= 0) & tl.where(o_c < FAR, o_c < t - ring, (o_c < FAR + W) & (b_near > 0) & (b_near <= t))
        b_far = o_c
        if HOLD > 0:
            m_held = m_used & (o_c >= SINKS) & (o_c < FAR)
            b_far = tl.where(o_c < SINKS, o_c, tl.load(position + o_c - SINKS, m_held, 0))
        m_seen = m_used & tl.where(o_c < FAR, (t - b_far >= W) & (t - b_far < reach), b_near < reach)

        p_k, m_k = keys + o_c[:, None] * D, m_used[:, None] & m_p[None, :]
        b_a, b_b = tl.load(p_k + o_a[None, :], m_k, 0), tl.load(p_k + o_b[None, :], m_k, 0)
        b_values = load_tile(values, o_c, m_used, D, o_d, D).to(b_qa.dtype)
        if N > 0:
            # Turning each key back by its distance leaves the query as it is.
            b_cos, b_sin = device_cos_sin(
                tl.where(o_c < FAR, t - tl.maximum(b_far, t - ring - max_age), b_near), b_step
            )
            b_a, b_b = b_a * (b_gain * b_gain)[None, :], b_b * (b_gain * b_gain)[None, :]
            b_a, b_b = b_a * b_cos + b_b * b_sin, b_b * b_cos - b_a * b_sin
        b_dot = tl.dot(b_qa, tl.trans(b_a.to(b_qa.dtype)), input_precision=PRECISION)
        b_dot = tl.dot(b_qb, tl.trans(b_b.to(b_qa.dtype)), b_dot, input_precision=PRECISION)
        b_s, _ = cap_scores(b_dot, scale, SOFTCAP)
        b_s = tl.where(m_seen[None, :], b_s, float("-inf"))
        b_o, b_top, b_total = add_keys(b_s, b_values, b_o, b_top, b_total, scale, PRECISION)
    o_part = (i_split * tl.num_programs(0) + i_row) * G + o_g
    store_tile(parts, o_part, o_g < G, D + 16, o_d, D, b_o)
    tl.store(parts + o_part * (D + 16) + D, b_top, o_g < G)
    tl.store(parts + o_part * (D + 16) + D + 1, b_total, o_g < G)


@kernel()
def step_slide_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, new_gates: tl.tensor, new_priority: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, parts: tl.tensor,
    keys: tl.tensor, values: tl.tensor, gates: tl.tensor, priority: tl.tensor, position: tl.tensor,
    s_keys: tl.tensor, s_values: tl.tensor, s_gates: tl.tensor, s_priority: tl.tensor, s_position: tl.tensor,
    o: tl.tensor, lse: tl.tensor, old_k: tl.tensor, old_v: tl.tensor, old_gates: tl.tensor,
    gain: tl.tensor, scale: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
    SINKS: tl.constexpr, HOLD: tl.constexpr, W: tl.constexpr, SOFTCAP: tl.constexpr,
    SPLITS: tl.constexpr, BG: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    FAR: tl.constexpr = SINKS + HOLD
    i_row = tl.program_id(0).to(tl.int64)
    i_h, slot, t = i_row % H, tl.load(slots + i_row // H).to(tl.int64), tl.load(positions + i_row // H).to(tl.int32)
    active, ring = slot >= 0, t % W
    keys += slot * s_keys + i_h * (FAR + W) * D
    values += slot * s_values + i_h * (FAR + W) * D
    gates += slot * s_gates + (i_h * W + ring) * 2
    priority += slot * s_priority + i_h * (HOLD + W)

    o_d, o_two, o_g = tl.arange(0, BD), tl.arange(0, 2), tl.arange(0, BG)
    m_d, m_g, o_new, o_ring, o_q = o_d < D, o_g < G, i_row * D + o_d, (FAR + ring) * D + o_d, i_row * G + o_g
    leaves = active & (t >= W)
    b_k, b_v = tl.load(k + o_new, m_d, 0), tl.load(v + o_new, m_d, 0)
    b_old_k, b_old_v = tl.load(keys + o_ring, m_d & leaves, 0), tl.load(values + o_ring, m_d & leaves, 0)
    b_gates, b_old_gates = tl.load(new_gates + i_row * 2 + o_two), tl.load(gates + o_two, leaves, 0)

    b_own = load_tile(q, o_q, m_g, D, o_d, D) * (b_k * tl.where(o_d < 2 * N, gain * gain, 1.0))[None, :]
    b_top, _ = cap_scores(tl.sum(b_own, 1), scale, SOFTCAP)
    b_top, b_total = b_top * (scale * LOG2E), tl.full([BG], 1, tl.float32)
    b_o = tl.broadcast_to(b_v.to(tl.float32)[None, :], BG, BD)
    for i_split in tl.static_range(SPLITS):
        o_part = i_split * tl.num_programs(0) * G + o_q
        b_part_top = tl.load(parts + o_part * (D + 16) + D, m_g, 0)
        b_new_top = tl.maximum(b_top, b_part_top)
        b_fade, b_weight = tl.exp2(b_top - b_new_top), tl.exp2(b_part_top - b_new_top)
        b_o = b_o * b_fade[:, None] + load_tile(parts, o_part, m_g, D + 16, o_d, D) * b_weight[:, None]
        b_top, b_total = b_new_top, b_total * b_fade + tl.load(parts + o_part * (D + 16) + D + 1, m_g, 0) * b_weight
    store_tile(o, o_q, m_g, D, o_d, D, tl.where(active, b_o / b_total[:, None], 0.0))
    tl.store(lse + o_q, tl.where(active, (b_top + tl.log2(b_total)) / LOG2E, 0.0), m_g)
    tl.store(old_k + o_new, b_old_k, m_d)
    tl.store(old_v + o_new, b_old_v, m_d)
    tl.store(old_gates + i_row * 2 + o_two, b_old_gates)

    tl.debug_barrier()
    tl.store(keys + o_ring, b_k, m_d & active)
    tl.store(values + o_ring, b_v, m_d & active)
    tl.store(keys + t * D + o_d, b_k, m_d & active & (t < SINKS))
    tl.store(values + t * D + o_d, b_v, m_d & active & (t < SINKS))
    tl.store(gates + o_two, b_gates, active)
    if HOLD > 0:
        tl.store(priority + HOLD + ring, tl.load(new_priority + i_row), active)
        if active & (ring == W - 1):
            tl.debug_barrier()
            _renew(
                keys, values, priority, position + slot * s_position + i_h * HOLD, t - ring, SINKS, HOLD, W, D, BS, BD
            )


def launch_step(q: Tensor, new: Tokens, slots: Tensor, stored: Stored, c: Constants) -> Stepped:
    """See `step.exact_step`."""
    q, k, v, gates, priority, positions, slots = (x.contiguous() for x in (q, *new, slots))
    (rows, heads, size), (sinks, hold, window) = k.shape, stored.sizes
    group, width = q.shape[1] // heads, padded(size)
    tile = min(64, 16_384 // (width * q.element_size()))
    tiles = cdiv(sinks + hold + window, tile)
    span = cdiv(tiles, 12) if rows * heads < gpu_of(q).processors else tiles
    splits, lse = cdiv(tiles, span), q.new_empty(q.shape[:2], dtype=torch.float32)
    parts = lse.new_empty(splits, *lse.shape, size + 16)
    results = torch.empty_like(q), lse, torch.empty_like(k), torch.empty_like(v), torch.empty_like(gates)
    shape = {"H": heads, "G": group, "D": size, "N": len(c.steps), "SINKS": sinks, "HOLD": hold, "W": window}
    read = stored.keys, stored.values, stored.position
    with on_device(q):
        step_attend_kernel[rows * heads, splits](
            q, positions, slots, *read, *(x.stride(0) for x in read), parts,
            c.steps, float(c.gain), float(c.scale), c.reach, c.max_age, **shape, SOFTCAP=c.softcap,
            PRECISION=dot_precision(), SPAN=span * tile, BG=padded(group), BK=tile, BD=width, BP=padded(size // 2),
            num_stages=2,
        )  # fmt: skip
        step_slide_kernel[(rows * heads,)](
            q, k, v, gates, priority, positions, slots, parts, *stored, *(x.stride(0) for x in stored), *results,
            float(c.gain), float(c.scale), **shape, SOFTCAP=c.softcap,
            SPLITS=splits, BG=1 << (group - 1).bit_length(), BD=width, BS=padded(hold + window),
        )  # fmt: skip
    return results
