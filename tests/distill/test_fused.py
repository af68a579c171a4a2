import pytest
import torch
from torch.nn.functional import silu
from transformers import AutoConfig, AutoModel

from linconvert.distill import fused
from linconvert.distill.fused_kernels import swiglu_triton
from support.numerics import DEVICE, DTYPES, TOLERANCE, assert_close

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_swiglu_kernel_and_its_gradients(dtype):
    """The operands are strided, fill no whole block, and reach far into both of the sigmoid's tails."""
    generator = torch.Generator().manual_seed(0)
    both, upstream = (torch.randn(3, 7, size, generator=generator).to(DEVICE, dtype) for size in (300, 1))
    both[0, 0, :4] = torch.tensor([-200, -20, 20, 200])
    results = []
    for function, x in ((swiglu_triton, both), (lambda gate, up: silu(gate) * up, both.double())):
        out = function(*x.requires_grad_().chunk(2, -1))
        results.append((out, *torch.autograd.grad(out, x, upstream.to(x.dtype).expand_as(out))))
    for name, actual, expected in zip(("out", "gradient"), *results, strict=True):
        assert_close(name, actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("family", "settings", "is_fused"),
    [
        ("llama", {"mlp_bias": True}, True),
        ("mistral", {}, True),
        ("qwen3", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("gemma2", {}, False),
        ("phi3", {}, False),
        ("falcon_h1", {"mlp_multipliers": [3.0, 0.5], "mamba_d_ssm": 32, "mamba_n_heads": 2}, False),
    ],
)
def test_only_a_plain_mlp_is_fused_and_every_model_keeps_its_output(monkeypatch, family, settings, is_fused):
    config = AutoConfig.for_model(family, **SIZES, **settings, num_key_value_heads=1, vocab_size=64, pad_token_id=0)
    config.initializer_range = 0.3
    model, ids, calls = AutoModel.from_config(config).to(DEVICE).eval(), torch.arange(9, device=DEVICE)[None], []
    expected = model(ids, use_cache=False).last_hidden_state
    monkeypatch.setattr(fused, "use_triton", lambda *_: True)
    monkeypatch.setattr(fused, "swiglu_triton", lambda *x: calls.append(1) or swiglu_triton(*x))
    fused.fuse(model)
    assert_close("hidden", model(ids, use_cache=False).last_hidden_state, expected, TOLERANCE[torch.float32])
    assert bool(calls) == is_fused
