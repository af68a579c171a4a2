"""lm-eval tasks made from local JSON Lines files.

Rows have "context" and "continuation" (LAMBADA), or "query", "choices" and "gold" (PIQA, ARC).
"""

import atexit
import gzip
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from linconvert.evaluate.tasks import Tasks

_COMPLETION = {"output_type": "loglikelihood", "doc_to_text": "{{context}}", "doc_to_target": "{{' ' + continuation}}"}
_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query.strip()}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}


def rows_of(file: Path) -> list[dict[str, Any]]:
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return [json.loads(line) for line in content.splitlines() if line.strip()]


def short_tasks(files: Sequence[Path], limit: int) -> Tasks:
    names = [f"local_{file.name.partition('.')[0]}" for file in files]
    # lm-eval reads the task files again for each model.
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    for name, file in zip(names, files, strict=True):
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(file.resolve())}},
            "test_split": "test",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
            **(_CHOICE if "choices" in rows_of(file)[0] else _COMPLETION),
        }
        Path(folder, f"{name}.yaml").write_text(json.dumps(task))
    return Tasks(names, Path(folder), limit)
