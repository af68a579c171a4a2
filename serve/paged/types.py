"""What the torch path and the kernels of paged attention both take."""

from typing import NamedTuple

from torch import Tensor


class PagedCache(NamedTuple):
    """An engine's KV cache, for one layer's kept heads. Entries that no request has written may hold anything."""

    keys: Tensor
    """[pages, page size, H, D], after RoPE. Any strides will do."""
    values: Tensor
    """Of the same shape and strides."""
    table: Tensor
    """[rows, pages per row]: each row lists the pages of one request, in order."""


class Queries(NamedTuple):
    """The new tokens of some requests, packed."""

    q: Tensor
    """[T, Hq, D], after RoPE."""
    q_sinks: Tensor
    """The same queries as the sinks see them: rotated to no more than the teacher's longest distance."""
    positions: Tensor
    """[T]"""
    rows: Tensor
    """[T]: each token's row of the page table. A token whose row is negative is padding, and its output is 0."""
    offsets: Tensor | None
    """[requests + 1]: where each request's tokens begin. None if each has one token."""
    longest: int
    """At least the most tokens that one request has here."""
    sink_logits: Tensor | None = None
    """[Hq]: the teacher's learned sinks, each a term of the softmax whose value is 0."""
