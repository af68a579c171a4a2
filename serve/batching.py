"""One pass over vLLM's running requests: those with a single new token come first, then the prompts."""

from dataclasses import dataclass

from torch import Tensor

from linconvert.linattn.batch import Batch
from linconvert.linattn.memory import Memory
from linconvert.linattn.mixer import Mixer


@dataclass(frozen=True)
class Requests:
    slots: Tensor
    """[decodes]: the slot of each request with one new token, and -1 in the rows that pad a CUDA graph."""
    positions: Tensor
    """[decodes]"""
    prompts: Batch | None

    def mix(self, mixer: Mixer, memory: Memory, x: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        """Writes the mixer's output to `out` [T, Hq, D], and updates the slots. Any tokens left over are padding."""
        done = len(self.slots)
        if done:
            out[:done] = mixer.step(x[:done], q[:done], k[:done], v[:done], memory, self.slots, self.positions)
        if self.prompts is not None:
            rows = slice(done, done + self.prompts.tokens)
            out[rows] = mixer(x[rows], q[rows], k[rows], v[rows], self.prompts, memory)
            done = rows.stop
        if done < len(out):
            out[done:] = 0
