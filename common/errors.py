"""The two errors that the API raises and the command line reports in one line."""

import errno
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP),
    *(errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR),
)


class UserError(Exception):
    """Bad input. The message is one line: what was wrong, where, and what to do. The exit status is 2."""


class Failure(Exception):
    """Something outside failed, such as the network. The message is one line, and the exit status is 1."""


@contextmanager
def translating_errors() -> Iterator[None]:
    """Re-raises failures of the disk and of memory as our errors. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except (UserError, Failure, BrokenPipeError):
        raise
    except Exception as error:
        if (ours := _translated(error)) is None:
            raise
        raise ours from error


def _translated(error: Exception) -> UserError | Failure | None:
    code, path = _errno(error), getattr(error, "filename2", None) or getattr(error, "filename", None)
    if code in _DISK_FULL:
        return Failure(f"The disk is full ({error}). Nothing is lost: free some space and repeat the command.")
    if code in _BAD_PATH and path is not None:
        return UserError(f"{path}: {os.strerror(code)}.")
    if code is not None:
        return Failure(f"Reading or writing failed ({error}). Repeat the command once that is mended.")
    # By name, so that this module needs no torch.
    if type(error).__name__ == "OutOfMemoryError":
        return Failure("The GPU is out of memory. Use shorter text (--seq-len), or --device cpu.")
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error)):
        return Failure("The host is out of memory. Use shorter text (--seq-len), or a smaller --window and --hold.")
    return None


def _errno(error: Exception) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    if isinstance(error, sqlite3.OperationalError):
        codes = {sqlite3.SQLITE_FULL: errno.ENOSPC, sqlite3.SQLITE_IOERR: errno.EIO, sqlite3.SQLITE_CANTOPEN: errno.EIO}
        # The low byte is the primary result code.
        return codes.get(error.sqlite_errorcode & 0xFF)
    # safetensors and tokenizers are written in Rust, and give the number only in their text.
    match = re.search(r"\(os error (\d+)\)", str(error))
    return int(match[1]) if match else None
