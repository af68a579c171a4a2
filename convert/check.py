"""The self-check: on a text that fits in its sinks and window, a swapped model must equal its teacher.

The teacher is transformers' own model with eager attention, which knows nothing of how we read its family.
Both run in float32 on the CPU, with one linear map's weights in memory at a time. Whatever the teacher changes only
after thousands of tokens (a sliding window, a chunk, a scale on queries) is brought forward into the text, in both.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, Cache, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from linconvert.common.errors import UserError
from linconvert.convert.blocks import Blocks
from linconvert.convert.checkpoint import Checkpoint, empty_model
from linconvert.convert.families import FAMILIES, family_of, trying_unlisted
from linconvert.convert.folder import CONFIG
from linconvert.convert.mixers import new_mixers
from linconvert.convert.stack import Stack
from linconvert.convert.stub import student_config
from linconvert.linattn.spec import Spec
from linconvert.methods import get_method

TOLERANCE = 1e-3
_NEVER_ROUNDING = 0.05
LENGTH = 64
TEXT = (
    "The ferry left at 6:40, ten minutes late, with 212 passengers and a crate of lemons. Halfway across, the pilot "
    "asked how many lemons there were. Nobody knew, so they counted: 212 as well, one for each of the passengers. "
)
# The size of the probe's queries and keys. Their logits reach the tens, where a softcap starts to matter.
_PROBE = 4.0
_EAGER: dict[str, Any] = {"attn_implementation": "eager"}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Trace:
    """What each layer's attention took and gave, [2, length, hidden], and the model's last hidden states."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    final: Tensor = field(default_factory=Tensor)


def check_swap(teacher: Checkpoint, spec: Spec, tokenizer: PreTrainedTokenizerBase, own_code: bool = False) -> float:
    """The largest relative error of any layer's attention; a UserError if rounding does not explain it.

    One sequence is a text. In the other, each attention gets random input that is large enough for any wrong rotation,
    scale or softcap to show, whatever the weights. With `own_code`, the teacher runs the code in its repository.
    """
    with trying_unlisted(teacher.config):
        return _check(teacher, spec, tokenizer, own_code)


def _check(teacher: Checkpoint, spec: Spec, tokenizer: PreTrainedTokenizerBase, own_code: bool) -> float:
    length = min(LENGTH, spec.context)
    config, spec = _shortened(teacher.config, spec, length)
    family = family_of(config)
    ids = torch.tensor([tokenizer.encode(TEXT * 2)[:length]] * 2) % family.text(config).vocab_size
    paths = [family.attention_path(layer) for layer in range(len(spec.layers))]

    reference = _own_model(teacher, config) if own_code else empty_model(config, torch.float32, **_EAGER)
    _shorten_query_scaling(family.text(reference.config), length)
    expected = _trace(teacher, reference, ids, paths, partial(_with_probe, teacher))
    if not expected.final.isfinite().all():
        raise UserError(f"{teacher.name} gives NaN or infinity on a short text: its weights are damaged.")

    student = empty_model(student_config(config, spec), torch.float32)
    student.load_state_dict(new_mixers(teacher, spec, seed=0), strict=False, assign=True)
    _shorten_query_scaling(family.text(student.config), length)
    found = _trace(teacher, student, ids, paths, lambda layer, _: expected.inputs[layer])

    blocks = family.attention_blocks(config)
    errors = _errors(found, expected, blocks)
    if max(errors.values()) > TOLERANCE:
        # Some teachers (Pythia) have logits so large that they magnify rounding. Measure by how much.
        for layer in range(len(paths)):
            for path in family.projection_paths(reference, layer)[:-1]:
                reference.get_submodule(path).register_forward_hook(lambda _, __, output: _jitter(output))
        jittered = _trace(teacher, reference, ids, paths, lambda layer, _: expected.inputs[layer])
        _refuse_beyond(errors, _errors(jittered, expected, blocks), teacher.name)
    if config.model_type not in FAMILIES:
        _refuse_beyond(_other_paths(teacher, reference, student, ids[:1]), defaultdict(float), teacher.name)
    return max(errors.values())


@torch.no_grad()
def _other_paths(
    teacher: Checkpoint, reference: PreTrainedModel, student: PreTrainedModel, ids: Tensor
) -> dict[str, float]:
    """The logits' errors in decoding, and block by block as in distillation. Tests cover these for listed families."""
    with Blocks(teacher, reference, "cpu").streaming():
        expected = reference(ids, use_cache=False).logits[0]
    with Blocks(teacher, student, "cpu").streaming():
        prompt = student(ids[:, :-1], use_cache=True)
        cache = {name: value for name, value in prompt.items() if isinstance(value, Cache)}
        decoded = student(ids[:, -1:], **cache).logits[0, 0]
        stack = Stack(student, family_of(teacher.config))
        hidden = stack.embed(ids)
        for block in stack.blocks:
            hidden = block(hidden, **stack.block_kwargs(hidden))
        blockwise = stack.logits(hidden)[0]
    return {
        "a decoding step": _error(decoded, expected[-1]),
        "the output of its blocks, run one at a time,": median(map(_error, blockwise, expected)),
    }


def looks_untrained(teacher: Checkpoint) -> bool:
    """Whether the final norm's weights are still all equal, as transformers leaves weights that it did not load."""
    name = f"{family_of(teacher.config).final_norm}.weight"
    return name in teacher and len(teacher.read(name).unique()) == 1


def _errors(found: _Trace, expected: _Trace, blocks: tuple[int, ...]) -> dict[str, float]:
    errors = {
        f"layer {block}'s attention": max(map(_error, got, want))
        for block, got, want in zip(blocks, found.outputs, expected.outputs, strict=True)
    }
    # The median, because rounding can send a single token to another expert.
    return errors | {"the last hidden state": median(map(_error, found.final[0], expected.final[0]))}


def _refuse_beyond(errors: dict[str, float], rounding: dict[str, float], name: str) -> None:
    for part, error in errors.items():
        if error > max(TOLERANCE, min(4 * rounding[part], _NEVER_ROUNDING)):
            raise UserError(
                f"{name} cannot be converted: after the swap, {part} is {error:.1%} off the teacher's. "
                "It does something that linconvert does not reproduce."
            )


def _jitter(x: Tensor) -> Tensor:
    """x, a few float32 roundings away."""
    return x * (1 + 2e-7 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)))


def _shortened(config: PreTrainedConfig, spec: Spec, length: int) -> tuple[PreTrainedConfig, Spec]:
    """A student that is exact on `length` tokens, and a teacher whose windows and chunks end inside them."""
    config, reach = deepcopy(config), 3 * length // 4
    text = family_of(config).text(config)
    for name in ("sliding_window", "attention_chunk_size"):
        if reach < (full := getattr(text, name, None) or 0) < spec.context:
            setattr(text, name, reach)
            layers = (replace(x, reach=reach, chunk=x.chunk and reach) if x.reach == full else x for x in spec.layers)
            spec = replace(spec, layers=tuple(layers))
    # Llama 4 scales queries up in steps of this many positions.
    if hasattr(text, "floor_scale"):
        text.floor_scale = length // 4
    return config, get_method(spec.kind).for_self_check(spec, length)


def _shorten_query_scaling(text: PreTrainedConfig, length: int) -> None:
    """Ministral 3's steps have YaRN's original length. Once a model is built, its frequencies no longer follow that."""
    if "llama_4_scaling_beta" in (getattr(text, "rope_parameters", None) or {}):
        text.rope_parameters = text.rope_parameters | {"original_max_position_embeddings": length // 4}


def _own_model(teacher: Checkpoint, config: PreTrainedConfig) -> PreTrainedModel:
    folder, entry = teacher.base.folder, teacher.base.json(CONFIG)["auto_map"]["AutoModelForCausalLM"]
    try:
        own = AutoConfig.from_pretrained(folder, trust_remote_code=True)
        own.sliding_window = getattr(config, "sliding_window", None)
        return empty_model(own, torch.float32, get_class_from_dynamic_module(entry, folder), **_EAGER)
    except Exception as error:
        raise UserError(
            f"The code of {teacher.name} fails with this transformers ({error!r}). "
            f"Leave out --trust-remote-code to convert it as transformers' own {config.model_type}."
        ) from error


@torch.no_grad()
def _trace(
    teacher: Checkpoint, model: PreTrainedModel, ids: Tensor, paths: list[str], feed: Callable[[int, Tensor], Tensor]
) -> _Trace:
    """Run `model`, with `feed(layer, x)` in place of each attention's input x, so that errors do not add up."""
    trace = _Trace()

    def before(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        x = feed(layer, args[0] if args else kwargs["hidden_states"])
        trace.inputs.append(x)
        return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})

    with ExitStack() as hooks:
        hooks.enter_context(Blocks(teacher, model, "cpu").streaming())
        for layer, attention in enumerate(map(model.get_submodule, paths)):
            hook = partial(before, layer)
            hooks.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            hooks.enter_context(attention.register_forward_hook(lambda _, __, out: trace.outputs.append(out[0])))
        trace.final = model.get_submodule(family_of(teacher.config).base)(input_ids=ids, use_cache=False)[0]
    return trace


def _with_probe(teacher: Checkpoint, layer: int, x: Tensor) -> Tensor:
    """x [2, length, hidden], with x[1] replaced by noise that the query projection makes `_PROBE` large."""
    weight = teacher.read(f"{family_of(teacher.config).projection_paths(teacher.skeleton, layer)[0]}.weight")
    gain = weight[:256].float().square().mean().mul(x.shape[-1]).sqrt().clamp_min(1e-6)
    noise = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(0))
    return torch.stack([x[0], noise * _PROBE / gain])


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm() / expected.norm().clamp_min(1e-30)).nan_to_num(nan=torch.inf))
