"""Tiny students, made in memory from the tiny teachers. They run the bundled code, as exports do."""

from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import pytest
import torch

from linconvert.convert.families import make_spec
from linconvert.convert.stub import student_config, write_remote_code
from linconvert.linattn.spec import Spec
from support import toy
from support.bundled import student_class
from support.tiny import DISTINCT, FAMILIES, SHAPE, VOCABULARY, make_teacher, make_tokenizer

TOLERANCE = 2e-5

# The variants that every contract covers: a kind, and whether a head is kept.
VARIANTS = {"gated": ("gated", False), "loglinear": ("loglinear", False)}
VARIANTS |= {f"{name}-kept": (name, True) for name in VARIANTS}

# Every family in every variant. By default only the distinct families run, each in one variant.
_QUICK = set(zip(DISTINCT, cycle(VARIANTS)))
CASES = [pytest.param(*case, marks=() if case in _QUICK else pytest.mark.slow) for case in product(FAMILIES, VARIANTS)]
# The toy mixers run in one family.
TOY_VARIANTS = {"toy-kept": ("toy", True), "toy-attention": ("toy-attention", False)}
CASES += [pytest.param("llama", variant) for variant in TOY_VARIANTS]
VARIANTS |= TOY_VARIANTS
# These replace the whole attention module, so the family hardly matters.
RECURRENT_VARIANTS = {kind: (kind, False) for kind in ("mamba2", "loglinear-mamba2", "delta")}
CASES += [pytest.param(*case) for case in zip(("llama", "gpt2", "qwen3"), RECURRENT_VARIANTS, strict=True)]
VARIANTS |= RECURRENT_VARIANTS
# A budget for each head, and the held tokens' bits.
RAGGED_VARIANTS = {"gated-4bit": 4, "loglinear-budgets-kept": 16}
CASES += [pytest.param(*case) for case in zip(("phi", "gemma2"), RAGGED_VARIANTS, strict=True)]
VARIANTS |= {name: (name.partition("-")[0], name.endswith("kept")) for name in RAGGED_VARIANTS}


def make_student(family="llama", variant="gated", *, teacher=None, seed=0, holds=None, **fields):
    """A student with random mixers: the state matters, and priorities are too far apart for rounding to reorder."""
    teacher = teacher or make_teacher(family)
    kind, keeps = VARIANTS[variant]
    shape = {} if kind in (*toy.KINDS, *RECURRENT_VARIANTS) else SHAPE | {"block": 8, "levels": 4}
    if (teacher.config.model_type, kind) == ("mistral", "loglinear"):
        shape |= {"levels": 3, "features": 8}  # Its sliding window would stay, if that took less memory than a mixer.
    spec = make_spec(teacher.config, kind, **shape | fields)
    if variant in RAGGED_VARIANTS:
        holds = {i: tuple(3 + 7 * ((i + head) % 3) for head in range(spec.kv_heads)) for i in range(len(spec.layers))}
        spec = replace(spec.holding(holds), hold_bits=RAGGED_VARIANTS[variant])
    if keeps:
        last = len(spec.layers) - 1
        kept = {i: layer.kept or ((i + 1) % spec.kv_heads,) for i, layer in enumerate(spec.layers)}
        spec = spec.keeping(kept if spec.kv_heads > 1 else {last: kept[last]})
    config = student_config(teacher.config, spec.holding(holds or {}))
    model_class = student_class(config)
    student = model_class(model_class.config_class.from_dict(config.to_dict()))
    student.load_state_dict(teacher.state_dict(), strict=False)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in student.named_parameters():
            if ".mixer." in name:
                # A projection of that size would make activations so large that rounding shows in the logits.
                size = parameter.shape[1] ** -0.5 if "_proj" in name else 0.3
                parameter.copy_(size * torch.randn(parameter.shape, generator=generator))
    return student.eval()


def save_student(student, folder) -> Path:
    student.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    write_remote_code(Path(folder), student.config)
    return Path(folder)


def random_ids(rows, length, seed=0):
    return torch.randint(3, VOCABULARY - 5, (rows, length), generator=torch.Generator().manual_seed(seed))


def padded(rows, side):
    """Ids and mask for `rows` of different lengths, padded on the "left", the "right" or in the "middle"."""
    ids = torch.full((len(rows), max(map(len, rows))), 7)
    mask = torch.ones_like(ids)
    for i, row in enumerate(rows):
        first = {"left": 0, "right": len(row), "middle": len(row) // 2}[side]
        mask[i, first : first + ids.shape[1] - len(row)] = 0
        ids[i, mask[i].bool()] = row
    return ids, mask


def assert_same(actual, expected, tolerance=None):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE if tolerance is None else tolerance, rtol=0)


def cache_of(output):
    """Releases of transformers differ in its name."""
    return output["cache"] if "cache" in output else output["past_key_values"]


def spec_of(student):
    return Spec.from_dict(student.config.linconvert)
