"""Takes over the attention modules of a transformers model that an engine has built. Projections and norms stay."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from linconvert.linattn.modeling.attention import special_no_rotation
from linconvert.linattn.modeling.hooks import NoRotation

IMPLEMENTATION = "linconvert_served"
_INPUT = "linconvert_input"


def take_over(attention: nn.Module, served: nn.Module) -> None:
    """Makes `attention` call `served(attention, x, q, k, v, sinks, positions)` for its heads [T, Hq, D].

    x [T, hidden] is the module's input, and q, k and v [T, heads, D] come before RoPE. `sinks` [Hq] are gpt-oss's.
    """
    attention.served = served
    attention.register_forward_pre_hook(_before_attention, with_kwargs=True)


def switch_over(model: Any) -> None:
    """Turns off the RoPE of a text model whose attention modules have all been taken over or replaced."""
    if getattr(model, "rotary_emb", None) is not None:
        model.rotary_emb = NoRotation()
    model.config._attn_implementation = IMPLEMENTATION


class WholeModule(nn.Module):
    """Stands for an attention or recurrent module, when a mixer with its own projections takes its place."""

    def __init__(self, state: Callable[[Tensor], Tensor], recurrent: bool) -> None:
        super().__init__()
        self.state, self.recurrent = state, recurrent

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        out = self.state(hidden_states[0]).unsqueeze(0)
        return out if self.recurrent else (out, None)


def _before_attention(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Sends the module's input on to the attention function, since a mixer's gates read it."""
    x = args[0] if args else kwargs["hidden_states"]
    kwargs = {**kwargs, _INPUT: x[0]}
    if (embeddings := special_no_rotation(attention, x)) is not None:
        kwargs["position_embeddings"] = embeddings
    return args, kwargs


def _attention_function(attention: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """[1, T, Hq, D] from the family's q, k and v [1, heads, T, D]."""
    q, k, v = (heads[0].transpose(0, 1) for heads in (q, k, v))
    out = attention.served(attention, kwargs[_INPUT], q, k, v, kwargs.get("s_aux"), kwargs.get("position_ids"))
    return out.unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention_function)
