"""The hybrid mixer of --to gated and --to loglinear: sparse softmax, plus a linear-attention state.

Sinks follow StreamingLLM, the feature maps Hedgehog, and the pairing of a window with a state LoLCATs.
"""

import torch
from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.common.backend import MAX_HEAD_SIZE, on_device, use_triton, without_autocast
from linconvert.linattn.common.streams import Branches
from linconvert.linattn.exact import (
    attend,
    build_view,
    choose_held,
    clamp_rope_distance,
    exact_step,
    gather_evicted,
    write_cache,
)
from linconvert.linattn.exact.eager import read_cache
from linconvert.linattn.exact.types import Attended, BlockTables, Evicted, Tokens
from linconvert.linattn.memory import CacheLayout, Memory
from linconvert.linattn.mixer.base import SequenceMixer, register_mixer
from linconvert.linattn.mixer.modules import Gates, GateValues, Merge, RetentionScore
from linconvert.linattn.mixer.quantizer import Quantizer
from linconvert.linattn.mixer.state import LinearBranch
from linconvert.linattn.mixer.step import StepWeights, launch_mixer_step
from linconvert.linattn.ragged import held_columns, ragged_prefill, ragged_step, read_ragged
from linconvert.linattn.ragged.types import Codes
from linconvert.linattn.rotary import rotate
from linconvert.linattn.spec import Spec

_FEATURE_STD = 0.06


@register_mixer("gated", "loglinear")
class Mixer(SequenceMixer):
    """Softmax over sinks, window and held tokens, merged with a state of all that has left the window.

    It covers the layer's KV heads that are not kept, and their query heads. Queries and keys come before RoPE.
    """

    shared_weights = ("priority.hidden_weight", "priority.hidden_bias")

    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__(spec, layer)
        self.use_state = spec.state
        if spec.head_size > MAX_HEAD_SIZE:  # Gemma 4's global layers. The kernels hold a whole head in one tile.
            self.backend = "torch"
        heads, sliding_window = len(spec.mixed_heads(layer)), self.settings.reach
        # Where the teacher slides, the state must have forgotten a token by the time that the teacher would.
        min_decay = spec.reach_decay / max(sliding_window - spec.window, 1) if sliding_window else 0.0
        if spec.state:
            self.gates = Gates(spec, heads, min_decay)
            self.state = LinearBranch(spec, heads, min_decay)
        if spec.state and spec.window:
            self.merge = Merge(spec, heads)
        if spec.hold:
            self.priority = RetentionScore(spec, heads)
        self.quantizer = Quantizer(spec, layer) if spec.hold and spec.hold_bits < 16 else None
        self.reset_parameters()

    def follow(self, spec: Spec) -> None:
        super().follow(spec)
        # `step` never reads the layer's index, so that one compiled block can serve all layers that are alike.
        self.settings = spec.layers[self.layer]
        self.ragged_holds = spec.holds(self.layer) if spec.is_ragged(self.layer) else None
        self.layer_spec = spec.layer_json(self.layer)

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """The untrained mixer: its held tokens extend the window, and its state has little weight."""
        if next(self.parameters()).is_meta:
            return
        for tensor in self.parameters():
            tensor.zero_()
        if self.spec.state:
            # One start for a key and its queries, so that their features begin alike.
            start = _FEATURE_STD * torch.randn(self.state.key_features.weight.shape, generator=generator)
            self.state.key_features.weight.copy_(start)
            self.state.query_features.weight.copy_(start)
        if self.spec.state and self.spec.window:
            self.merge.coefficients.copy_(torch.tensor(Merge.START))
        if self.spec.hold:
            hidden = self.priority.hidden_weight
            hidden.copy_(torch.randn(hidden.shape, generator=generator) * self.spec.hidden_size**-0.5)

    @classmethod
    def cache_layout(cls, spec: Spec, layer: int, dtype: torch.dtype) -> CacheLayout:
        return Memory.layout(spec, layer, dtype)

    @classmethod
    def cache_view(cls, tensors: dict[str, Tensor]) -> Memory:
        return Memory(**tensors)

    def copied_tokens(self, batch: Batch | None = None) -> int:
        """In that copy, every head of a ragged cache has the largest budget."""
        if batch is not None and batch.starts is None:
            return 0
        held = max(self.ragged_holds or (self.spec.hold,))
        if batch is not None and self.ragged_holds:
            held = held_columns(held, batch)
        return self.spec.sinks + held + self.spec.window

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        memory: Memory | None = None,
        extra: Attended | None = None,
    ) -> Tensor:
        """[T, Hq, D] from the layer's input x [T, hidden], q [T, Hq, D] and k, v [T, H, D].

        With `memory`, sequences continue from their slots, which are updated in place.
        """
        if batch.starts is not None and memory is None:
            raise ValueError("a batch with starts needs the cache that it continues from")
        if not batch.tokens:
            return v.new_empty(q.shape)
        batch = batch.to(q.device)
        with without_autocast(q), on_device(q):
            return self._prefill(x, q, k, v, batch, memory, extra)

    def _prefill(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch, memory: Memory | None, extra: Attended | None
    ) -> Tensor:
        x, q, k, positions = x.to(v.dtype), q.to(v.dtype).contiguous(), k.to(v.dtype), batch.positions
        gates = self.gates(x, positions, self.backend) if self.use_state else GateValues.unused(k)
        if not self.spec.window:
            if not self.use_state:
                return torch.zeros_like(q)
            linear = self._scan_state(q, Evicted(k, v, gates.token), gates, batch, memory)
            return self._merge_branches(q, None, linear, gates, positions)

        with torch.no_grad():
            priority = self._retention_scores(x, positions, gates)
        new = Tokens(k, v, gates.token, priority, positions[:, None].expand_as(priority))
        tables, tokens, cached = self._token_table(new, batch, memory)
        triton = use_triton(self.backend, q.device, q.dtype)
        _ = batch.places  # Made on first use, and both branches read it.

        def scan_state() -> tuple[Tensor, Tensor]:
            return self._scan_state(q, gather_evicted(tokens, tables, triton), gates, batch, memory)

        with Branches(q, enabled=not torch.is_grad_enabled() and self._overlaps(q)) as branches:
            state = branches.start(scan_state) if self.use_state else None
            exact = self._sparse_softmax(q, tokens, cached, batch, tables, memory, branches).merged(extra)
        return exact.output if state is None else self._merge_branches(q, exact, state.result, gates, positions)

    def _scan_state(
        self, q: Tensor, entering: Evicted, gates: GateValues, batch: Batch, memory: Memory | None
    ) -> tuple[Tensor, Tensor]:
        operands = self.state.operands(q, *entering, gates.levels, self.backend)
        return self.state.scan(operands, batch, memory, self.backend)

    def step(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        memory: Memory,
        slots: Tensor,
        positions: Tensor,
        extra: Attended | None = None,
    ) -> Tensor:
        """`forward` for one token at `positions` [N] of each of `slots` [N]; one with a negative slot is skipped.

        Shapes are fixed and nothing waits for the device, so it can be captured in a CUDA graph. It has no gradient.
        """
        # On a CPU, inference mode makes each call cheaper. Its tensors must not outlive the step, as the output would,
        # and the placeholders of offloaded weights, which are made anew after each use.
        inference = q.is_cpu and not torch.compiler.is_compiling() and not self._is_offloaded()
        with torch.inference_mode() if inference else torch.no_grad(), without_autocast(q):
            o = self._step(x.to(v.dtype), q.to(v.dtype).contiguous(), k.to(v.dtype), v, memory, slots, positions, extra)
        return o.clone() if inference else o

    def _is_offloaded(self) -> bool:
        return (self.gates if self.use_state else self.priority).weight.is_meta

    def _step(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, memory: Memory, slots: Tensor, positions: Tensor,
        extra: Attended | None,
    ) -> Tensor:  # fmt: skip
        if extra is None and self._overlaps(q):
            return launch_mixer_step(
                x, q, k, v, memory, slots, positions, self._step_weights(), self.layer_spec, self.gates.min_decay
            )
        gates = self.gates(x, positions, self.backend) if self.use_state else GateValues.unused(k)
        token_gates, exact = gates.token, None
        if self.spec.window:
            tokens = Tokens(k, v, token_gates, self._retention_scores(x, positions, gates), positions)
            exact, evicted = self._sparse_softmax_step(q, tokens, memory, slots)
            exact, (k, v, token_gates) = exact.merged(extra), evicted
        if not self.use_state:
            return exact.output if exact else torch.zeros_like(q)
        operands = self.state.operands(q, k, v, token_gates, gates.levels, self.backend)
        linear = self.state.step(operands, memory, slots, positions, self.backend)
        return self._merge_branches(q, exact, linear, gates, positions)

    def _overlaps(self, q: Tensor) -> bool:
        """Whether parts may run side by side: this has all that `launch_mixer_step` needs, and runs only kernels."""
        spec = self.spec
        usual = self.use_state and spec.hold and spec.decay in ("scalar", "constant") and q.dtype != torch.float16
        fits = spec.feature_size <= MAX_HEAD_SIZE and use_triton(self.backend, q.device, q.dtype)
        return bool(usual) and fits and not self._is_offloaded()

    def _step_weights(self) -> StepWeights:
        priority, queries, keys = self.priority, self.state.query_features, self.state.key_features
        return StepWeights(
            [self.gates.weight, self.gates.bias],
            [priority.hidden_weight, priority.hidden_bias, priority.weight, priority.ageing],
            [queries.weight, queries.bias],
            [keys.weight, keys.bias],
            [self.merge.coefficients, self.merge.query_weight],
            None if self.quantizer is None else self.quantizer().center,
        )

    def _retention_scores(self, x: Tensor, positions: Tensor, gates: GateValues) -> Tensor:
        return self.priority(x, positions, self.backend) if self.spec.hold else torch.zeros_like(gates.token[..., 0])

    def _token_table(
        self, new: Tokens, batch: Batch, memory: Memory | None
    ) -> tuple[BlockTables, Tokens, Codes | None]:
        """The cached tokens and the `new` ones. A ragged cache also gives its held tokens as they are stored."""
        spec, holds = self.spec, self.ragged_holds
        tables = BlockTables.of(batch, spec.window, spec.sinks, held_columns(max(holds), batch) if holds else spec.hold)
        if memory is None or not tables.cached_rows:
            return tables, new, None
        if holds:
            return tables, *read_ragged(memory, batch.places, tables, holds, new)
        return tables, read_cache(memory, batch.places, tables, new), None

    def _sparse_softmax(
        self, q: Tensor, tokens: Tokens, cached: Codes | None, batch: Batch, layout: BlockTables, memory: Memory | None,
        branches: Branches,
    ) -> Attended:  # fmt: skip
        spec, layer, triton = self.spec, self.settings, use_triton(self.backend, q.device, q.dtype)
        if self.ragged_holds is not None:
            quantization = None if self.quantizer is None else self.quantizer()
            return ragged_prefill(
                q, tokens, cached, batch, layout, memory, spec, self.layer, quantization, triton, branches
            )
        rotation = spec.rotations[layer.rotation]
        key_positions = tokens.position if layout.cached_rows else batch.positions
        held = choose_held(tokens.priority, layout, triton)
        if memory is not None:
            write_cache(memory, batch.places, layout, tokens, held, triton)

        view = build_view(layout, held, tokens.position, layer.reach, triton)
        k, v = rotate(tokens.keys, key_positions, rotation, self.backend), tokens.values
        if view.far and rotation.frequencies and batch.may_exceed((spec.max_age // spec.window + 1) * spec.window):
            k_far, v_far, view = clamp_rope_distance(tokens, view, layout.start - spec.max_age, rotation, self.backend)
            k, v = torch.cat([k, k_far]), torch.cat([v, v_far])
        q = rotate(q, batch.positions, rotation, self.backend)
        return attend(q, k, v, view, layer.scale, layer.softcap, triton)

    def _sparse_softmax_step(self, q: Tensor, new: Tokens, memory: Memory, slots: Tensor) -> tuple[Attended, Evicted]:
        if self.ragged_holds is None:
            return exact_step(q, new, memory, slots, self.spec, self.settings, self.backend)
        quantization = None if self.quantizer is None else self.quantizer()
        return ragged_step(
            q, new, memory, slots, self.spec, self.settings, self.ragged_holds, quantization, self.backend
        )

    def _merge_branches(
        self,
        q: Tensor,
        exact: Attended | None,
        linear: tuple[Tensor, Tensor],
        gates: GateValues,
        positions: Tensor,
    ) -> Tensor:
        numerator, normalizer = linear
        if exact is None:
            return (numerator / (normalizer + self.spec.mass_floor).unsqueeze(-1)).to(q.dtype)
        merged: Tensor = self.merge(
            q, exact.output, numerator, normalizer, exact.lse, gates.merge, positions, self.backend
        )
        return merged
