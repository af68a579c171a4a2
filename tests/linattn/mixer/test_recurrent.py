"""Mamba-2 and Gated DeltaNet against the stock layers whose form they have, and their kernels against torch."""

import copy

import pytest
import torch
from transformers import GraniteMoeHybridConfig, Qwen3_5TextConfig
from transformers.models.granitemoehybrid.modeling_granitemoehybrid import GraniteMoeHybridMambaLayer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from linconvert.linattn.batch import Batch
from linconvert.linattn.memory import allocate
from linconvert.linattn.mixer import GatedDeltaNet, Mamba2
from linconvert.linattn.mixer.convolution import DecodeBatch, ShortConvolution
from linconvert.linattn.mixer.recurrent import GatedNorm
from support.compiling import compile_for
from support.numerics import DEVICE, DTYPES, TOLERANCE, assert_close

LAYERS = {
    "mamba2": lambda: Mamba2(32, 4, 16, groups=2, state_size=16),
    "loglinear-mamba2": lambda: Mamba2(32, 4, 16, groups=2, state_size=16, levels=4),
    "delta": lambda: GatedDeltaNet(32, 4, 16, key_heads=2),
}


def randomized(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.4)
    return module.to(DEVICE)


def test_mamba2_is_granites_layer():
    shape = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
    config = GraniteMoeHybridConfig(hidden_size=32, num_attention_heads=2, num_hidden_layers=1, **shape)
    ours, stock = randomized(LAYERS["mamba2"]()).cpu(), GraniteMoeHybridMambaLayer(config, 0).eval()
    weights = ours.state_dict()
    weights["in_proj.weight"] = torch.cat([weights.pop(f"in_proj_{part}.weight") for part in ("z", "xbc", "dt")])
    stock.load_state_dict(weights)

    # Engines normalize each group. Older releases of transformers normalize the whole width.
    def norm(y, z):
        grouped = (y * torch.nn.functional.silu(z)).unflatten(-1, (2, -1))
        return torch.nn.functional.rms_norm(grouped, (32,), eps=1e-5).flatten(-2) * stock.norm.weight

    stock.norm.forward, x = norm, torch.randn(2, 37, 32)
    assert_close("output", ours(x), stock(x), 1e-5)


def test_gated_deltanet_is_qwens_layer():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    stock = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=32, num_hidden_layers=1, **heads, **sizes), 0)
    ours, x = randomized(LAYERS["delta"]()).cpu(), torch.randn(2, 37, 32)
    stock.load_state_dict(ours.state_dict())
    assert_close("output", ours(x), stock(x), 1e-5)


def test_log_linear_mamba2_with_equal_levels_is_mamba2():
    plain, levels = randomized(LAYERS["mamba2"]()), randomized(LAYERS["loglinear-mamba2"]())
    levels.load_state_dict(plain.state_dict(), strict=False)
    x = torch.randn(2, 37, 32, device=DEVICE)
    assert not torch.allclose(levels(x), plain(x), atol=0.01)
    for weight in (levels.level_bias, levels.in_proj_levels.weight):
        torch.nn.init.zeros_(weight)
    assert_close("output", levels(x), plain(x), 1e-5)


@torch.no_grad()
@pytest.mark.parametrize("kind", LAYERS)
def test_packed_chunks_and_decoding_continue_from_slots_that_start_as_nan(kind):
    layer, x = randomized(LAYERS[kind]()), torch.randn(3, 24, 32, device=DEVICE)
    expected, cache = layer(x), allocate(layer.cache_layout(layer.spec, 0, x.dtype), 5, DEVICE)
    for tensor in cache.values():
        tensor.fill_(torch.nan)
    slots, seen = torch.tensor([3, 0, 4], device=DEVICE), torch.zeros(3, dtype=torch.long, device=DEVICE)
    for lengths in ([1, 9, 0], [1, 0, 0], [13, 2, 0]):
        parts = [(row, slice(int(seen[row]), int(seen[row]) + n)) for row, n in enumerate(lengths)]
        offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
        batch = Batch(offsets, sum(lengths), max(lengths), seen.clone(), slots)
        output = layer(torch.cat([x[part] for part in parts]), batch=batch, memory=cache)
        assert_close("chunk", output, torch.cat([expected[part] for part in parts]), 2e-5)
        seen += offsets.diff()
    for skipped in (None, 0, None, 1, None):
        rows = [row for row in range(3) if row != skipped]
        active = torch.tensor([-1 if row == skipped else int(slots[row]) for row in range(3)], device=DEVICE)
        output = layer.step(x[range(3), seen], None, None, None, cache, active, seen)
        assert_close("step", output[rows], expected[rows, seen[rows]], 2e-5)
        seen[rows] += 1
    assert all(tensor[1:3].isnan().all() for tensor in cache.values())


@pytest.mark.parametrize("kind", LAYERS)
def test_a_plain_layer_trains_under_autocast(kind):
    layer = LAYERS[kind]().to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        output = layer(torch.randn(2, 20, 32, device=DEVICE))
    output.square().sum().backward()
    assert output.shape == (2, 20, 32) and output.dtype == torch.bfloat16
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mamba2(32, 4, groups=3), "3 groups cannot share 4 heads"),
        (lambda: GatedDeltaNet(32, 0), "cannot be 0"),
        (lambda: Mamba2(32, 4)(torch.zeros(5, 32)), r"must be \[batch, time, 32\]"),
    ],
)
def test_a_wrong_shape_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def assert_backends_agree(module, run, inputs, dtype):
    """`run(module, backend, *inputs)` gives outputs, which are compared together with all gradients."""
    results = []
    for backend in ("triton", "torch"):
        twin, leaves = copy.deepcopy(module), [x.to(dtype).requires_grad_() for x in inputs]
        outputs = run(twin, backend, *leaves)
        torch.manual_seed(1)
        loss = sum((y.float() * torch.randn(y.shape, device=DEVICE)).sum() for y in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, [*leaves, *twin.parameters()])])
    for index, pair in enumerate(zip(*results, strict=True)):
        assert_close(f"result {index}", *pair, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("bias", "width"), [(True, 4), (False, 4), (True, 2)])
def test_the_convolution_kernels_equal_their_torch_twins(dtype, bias, width):
    module = randomized(ShortConvolution((136, 24), width, bias))
    stored = torch.randn(6, 2, width - 1, 160, device=DEVICE).to(dtype)
    offsets, starts, slots = (torch.tensor(x, device=DEVICE) for x in ([0, 2, 2, 37, 45], [5, 1, 0, 2], [4, 0, 2, 5]))

    def run(module, backend, x):
        cache, batch = stored.clone()[:, 0], Batch(offsets, 45, 35, starts if bias else None, slots)
        prefill = module(x, batch, cache, backend)
        with torch.no_grad():
            step = module(x[:4], DecodeBatch(slots - 1, starts), cache, backend)
        return *prefill, *step, cache

    assert_backends_agree(module, run, [torch.randn(45, 160, device=DEVICE)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("weights", "gate_first"), [(240, True), (80, False)])
def test_the_norm_kernel_equals_its_torch_twin(dtype, weights, gate_first):
    module, inputs = randomized(GatedNorm(weights, 80, 1e-2, gate_first)), torch.randn(2, 45, 240, device=DEVICE)
    assert_backends_agree(module, lambda module, backend, x, z: [module(x, z, backend)], inputs, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [{}, {"levels": 12}, None])
def test_real_sizes_in_bf16_agree_with_the_torch_path(shape):
    torch.manual_seed(0)
    layer = (GatedDeltaNet(576, 9) if shape is None else Mamba2(576, 9, 128, groups=9, **shape)).cuda()
    x, dy = torch.randn(2, 2, 700, 576, device="cuda")
    results = []
    for layer.backend, dtype in (("triton", torch.bfloat16), ("torch", torch.float32)):
        output = layer(x.to(dtype))
        results.append([output, *torch.autograd.grad(output, list(layer.parameters()), dy.to(dtype))])
    for name, *pair in zip(["output", *dict(layer.named_parameters())], *results, strict=True):
        assert_close(name, *pair, 0.15 if name == "D" else 0.06)  # The norm cancels most of its gradient.


def launch_kernels():
    x, rows = torch.zeros(64, 384, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1, dtype=torch.long)
    convolution, cache = ShortConvolution((128, 256), 4, True), torch.zeros(1, 3, 384, dtype=x.dtype)
    for starts in (None, rows):
        convolution(x, Batch(torch.tensor([0, 64]), 64, 64, starts), cache, "triton")[0].sum().backward()
    convolution(x[:1], DecodeBatch(rows, rows), cache, "triton")
    for weights in (384, 128):
        GatedNorm(weights, 128, 1e-5, weights == 384)(x, x, "triton").sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_without_a_gpu_and_spill_nothing(capability):
    kernels = compile_for(capability, launch_kernels)
    assert len({kernel.name for kernel in kernels}) == 4 and not [kernel for kernel in kernels if kernel.stack]
