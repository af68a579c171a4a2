"""Makes the toy mixers values of --to."""

from linconvert.methods import register
from linconvert.methods.base import Method
from support import toy_mixers

MODULE = toy_mixers.__name__
KINDS = ("toy", "toy-attention")

for kind in KINDS:
    register(Method(kind, "a running mean"))
