"""Tiny students, made in memory from the tiny teachers."""

from pathlib import Path

import torch

from linconvert.convert.families import make_spec
from linconvert.convert.stub import student_class, student_config, write_remote_code
from support.tiny import SHAPE, VOCABULARY, make_teacher, make_tokenizer

# The variants that every contract covers: a kind, and whether a head is kept.
VARIANTS = {"gated": ("gated", False), "loglinear": ("loglinear", False)}
VARIANTS |= {f"{name}-kept": (name, True) for name in VARIANTS}


def make_student(family="llama", variant="gated", *, teacher=None, seed=0, **fields):
    """A student whose state matters and whose priorities are too far apart for rounding to reorder them."""
    teacher = teacher or make_teacher(family)
    kind, keeps = VARIANTS[variant]
    spec = make_spec(teacher.config, kind, **SHAPE | {"block": 8, "levels": 4} | fields)
    if keeps:
        spec = spec.keeping({i: layer.kept or (i % spec.kv_heads,) for i, layer in enumerate(spec.layers)})
    config = student_config(teacher.config, spec)
    student = student_class(config)(config)
    student.load_state_dict(teacher.state_dict(), strict=False)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in student.named_parameters():
            if ".mixer." in name:
                parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return student.eval()


def save_student(student, folder) -> Path:
    student.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    write_remote_code(Path(folder), student.config)
    return Path(folder)


def random_ids(rows, length, seed=0):
    return torch.randint(3, VOCABULARY - 5, (rows, length), generator=torch.Generator().manual_seed(seed))


def cache_of(output):
    """Releases of transformers differ in its name."""
    return output["cache"] if "cache" in output else output["past_key_values"]
