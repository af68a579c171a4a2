"""The released path of these names."""

from linconvert.common.errors import Failure, UserError

__all__ = ["Failure", "UserError"]
