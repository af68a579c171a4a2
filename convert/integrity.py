"""An export is rebuilt from the teacher's weights. These checks refuse another teacher, and edits it would undo."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from linconvert.common.errors import UserError
from linconvert.convert.adapters import read_adapters
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.config import teacher_config
from linconvert.convert.families import family_of
from linconvert.convert.folder import ADAPTERS, SPEC_KEY, teacher_record

_CHUNK, _THREADS = 2**22, 4
# Saving a model again rewrites these, and they change no logits. The stored weights decide what is tied.
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "tie_word_embeddings")
# One command looks for its teacher several times, and reads it once.
_digests: dict[object, str] = {}


def weights_digest(teacher: Checkpoint) -> str:
    """A checksum of every value of every weight, however the files are sharded or encoded."""
    key = (*teacher.layouts, *teacher.stamps.items())
    if key not in _digests:
        digest = hashlib.sha256()
        with teacher.unchanged(), ThreadPoolExecutor(_THREADS) as threads:
            for name in sorted(teacher.layouts):
                digest.update(b"".join(threads.map(_checksum, teacher.read(name).flatten().split(_CHUNK))))
        _digests[key] = digest.hexdigest()
    return _digests[key]


def _checksum(values: Tensor) -> bytes:
    """CRC-32 keeps up with a fast disk, which SHA-256 does not."""
    return zlib.crc32(values.float().numpy().data).to_bytes(4)


def teacher_mismatch(folder: Path, teacher: Checkpoint) -> str | None:
    """How `teacher` differs from the model that `folder` was converted from, or None if it does not."""
    record = teacher_record(folder)
    other_weights = f"has other weights than {record['name']}, the teacher of {folder}"
    if hasattr(teacher.config, SPEC_KEY) or teacher.fingerprint != record["fingerprint"]:
        return other_weights
    if changed := _changed_fields(teacher.config.to_dict(), teacher_config(folder).to_dict()):
        return f"and {folder} differ in their configs' {', '.join(changed)}, so one was edited. Undo that if you can"
    # Format 1 has no digest. There, `require_unedited` finds an edit before it can reach an export.
    return other_weights if "digest" in record and weights_digest(teacher) != record["digest"] else None


def _changed_fields(found: dict[str, object], recorded: dict[str, object]) -> list[str]:
    changed = []
    for key in sorted(found.keys() | recorded.keys()):
        ours, theirs = found.get(key), recorded.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            changed += [f"{key}.{inner}" for inner in _changed_fields(ours, theirs)]
        elif (
            ours != theirs
            and key not in _INCIDENTAL
            and not key.endswith(("bos_token_id", "eos_token_id", "pad_token_id"))
        ):
            changed.append(key)
    return changed


def require_unedited(folder: Path, teacher: Checkpoint) -> None:
    """Refuses a student whose weights, mixers aside, are not the teacher's with the adapters merged in."""
    student, adapters = Checkpoint(folder), read_adapters(folder)
    factors, transposed = adapters.factors() if adapters else {}, family_of(teacher.config).transposed
    # A mixer that replaces the whole attention leaves the teacher's projections out of the student.
    for name in (name for name in student.layouts if name in teacher):
        found, expected = student.read(name), teacher.read(name)
        if adapters and name in factors:
            same = _equal_up_to_rounding(found, adapters.merge(expected, factors[name], transposed))
        else:
            same = torch.equal(found, expected.to(found.dtype))
        if not same:
            either = "" if "digest" in teacher_record(folder) else " If the teacher was edited instead, pass --teacher."
            raise UserError(
                f"{folder} was fine-tuned or has lost its {ADAPTERS}/, and distilling would undo its {name}. "
                f"Distil the folder that linconvert wrote, or swap again.{either}"
            )


def _equal_up_to_rounding(found: Tensor, merged: Tensor) -> bool:
    """Another machine sums the adapters' product in another order, and so rounds a few values the other way."""
    last_place = max(torch.finfo(found.dtype).eps, torch.finfo(merged.dtype).eps)
    expected = merged.to(found.dtype).float()
    excess = (found.float() - expected).abs() - 1e-6 * expected.abs().max()
    return bool((excess <= last_place * expected.abs()).all() and (excess > 0).float().mean() < 0.01)
