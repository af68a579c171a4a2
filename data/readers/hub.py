"""Data sets on the Hub, streamed through `datasets`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from linconvert.common.errors import UserError
from linconvert.data.readers.fields import Row

_SHARDS_AT_ONCE = 4


class HubData(NamedTuple):
    id: str
    revision: str | None
    config: str | None
    split: str | None


def read_hub(data: HubData, seed: int) -> Iterator[Row]:
    """The rows of a data set, streamed. `seed` chooses the shard that comes first."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"--data {data.id}: no such file, and the Hub's data needs `pip install datasets`.") from None
    try:
        splits = datasets.load_dataset(data.id, data.config, revision=data.revision, streaming=True)
        stream = _pick_split(splits, data)
        # Images and sounds beside the text would need libraries of their own to decode.
        stream = stream.decode(False) if stream.features else stream
        for number, value in enumerate(_interleaved(stream, seed), 1):
            yield Row(value, f"{data.id}, row {number}")
    except (UserError, MemoryError):
        raise
    except Exception as error:
        # datasets raises built-in errors of half a dozen kinds, and passes on those of httpx, fsspec and Arrow.
        raise UserError(f"--data {data.id}: {_explain(error, data)}") from error


def _pick_split(splits: Any, data: HubData) -> Any:
    split = data.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        example = f"{data.id}:{data.config or ''}:{next(iter(splits))}"
        raise UserError(f'--data {data.id}: no split "{split}" (found {", ".join(splits)}). Name one, as in {example}.')
    return splits[split]


def _interleaved(stream: Any, seed: int) -> Iterator[Any]:
    """Runs of rows from several shards in turn: a data set is often sorted, and we read only its beginning."""
    count = min(stream.num_shards, _SHARDS_AT_ONCE)
    parts = [iter(stream.shard(count, (seed + index) % count)) for index in range(count)]
    while parts:
        part = parts.pop(0)
        run = list(itertools.islice(part, 64))
        yield from run
        if run:
            parts.append(part)


def _explain(error: Exception, data: HubData) -> str:
    cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
    local = "no such file or folder here, and " if Path(data.id).parent.is_dir() else ""
    if "gated" in cause:
        return f"{cause}. Accept its terms on the Hub, then run `hf auth login`."
    if "Config name is missing" in cause or "BuilderConfig" in cause:
        return f"{cause.partition(' Example of usage')[0].rstrip('.')}. Name one, as in {data.id}:CONFIG."
    if isinstance(error, ConnectionError):
        return f"{local}the Hub cannot be reached ({cause}). Download the files and pass their folder."
    return f"{local}the Hub's data set cannot be read ({cause})."
