"""Benchmarks through lm-eval, which is an optional dependency."""

import contextlib
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from linconvert.common.errors import UserError


class Tasks:
    """Named lm-eval tasks. Their data is loaded at once, so that a bad name or file is found before any work."""

    def __init__(self, names: Sequence[str], include_path: Path | None = None, limit: int | None = None) -> None:
        if find_spec("lm_eval") is None:
            raise UserError('--tasks needs lm-eval. Install it with: pip install "lm-eval>=0.4.13"')
        if include_path is not None and not include_path.is_dir():
            raise UserError(f"--include-path {include_path} is not a folder. Pass the folder of your task files.")
        if limit is not None and limit < 1:
            raise UserError(f"--limit must be at least 1, not {limit}.")
        from lm_eval.tasks import TaskManager

        # Indexing the thousands of built-in tasks takes a while, so do without them if we can.
        manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(names) <= set(manager.all_tasks):
            manager = TaskManager(include_path=include_path)
        if unknown := [name for name in names if name not in manager.all_tasks]:
            raise UserError(f"lm-eval has no task {unknown[0]!r}. See `lm_eval ls tasks`, or pass --include-path.")
        try:
            with contextlib.redirect_stdout(sys.stderr):
                manager.load(list(names))
        except OSError as error:
            raise UserError(f"The data of --tasks {','.join(names)} cannot be read: {error}") from error
        self.names, self.manager, self.limit = list(names), manager, limit

    def run(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device: torch.device
    ) -> dict[str, dict[str, float]]:
        """Each task's metrics, such as {"piqa": {"acc": 0.68, "acc_norm": 0.69}}."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        # Stdout is kept for the report. Scoring would fill a cache for nothing, and generating asks for its own.
        with contextlib.redirect_stdout(sys.stderr), patch.object(model.config, "use_cache", False):
            scorer = HFLM(
                model, backend="causal", tokenizer=tokenizer, batch_size="auto" if device.type == "cuda" else 8
            )
            # The scorer takes the first parameter's device, which is "meta" in an offloaded model.
            scorer._device = device
            outcome = simple_evaluate(
                scorer,
                tasks=self.names,
                task_manager=self.manager,
                limit=self.limit,
                bootstrap_iters=0,
                log_samples=False,
            )
        return {task: _metrics(row) for task, row in outcome["results"].items()}


def _metrics(row: dict[str, object]) -> dict[str, float]:
    """lm-eval's keys are "metric,filter"; those without a comma describe the task."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in row.items()
        if "," in key and "_stderr" not in key and isinstance(value, int | float)
    }
