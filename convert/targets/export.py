"""Writes a conversion as its host, in safetensors or GGUF, and keeps the result only if its logits agree."""

import os
import re
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from linconvert.common.errors import Failure
from linconvert.common.files import read_json, require_disk, write_json
from linconvert.common.progress import notify
from linconvert.common.terminal import say, warn
from linconvert.convert.card import exported_card
from linconvert.convert.commit import writing
from linconvert.convert.config import read_spec, teacher_config
from linconvert.convert.contents import GENERATION_CONFIG, NOTICE
from linconvert.convert.export import SMALL_FILES
from linconvert.convert.folder import ADAPTER_WEIGHTS, CARD, CONFIG, RECIPE, teacher_record
from linconvert.convert.provenance import saved_recipe
from linconvert.convert.recipe import parse_size
from linconvert.convert.tables import PLOTS, REPORT_NAME
from linconvert.convert.targets import llama_cpp
from linconvert.convert.targets.fit import find_host
from linconvert.convert.targets.manifest import Manifest, check_output, staging
from linconvert.convert.targets.model import StockModel, require_close
from linconvert.convert.targets.usage import CHAT_TEMPLATE, gguf_usage, native_usage
from linconvert.convert.tokenizer import load_tokenizer, write_tokenizer

CHECK_TEXT = (
    "In 1887 the harbour master's clerk, Ada O'Neill, counted 1,240 barrels of herring.\n\n"
    "She wrote the total on a slate, and by noon it had rained. How many barrels had the clerk counted? She had counted"
)
# Relative to the logits' spread. llama.cpp rounds activations to the weights' precision.
_TRANSFORMERS_TOLERANCE = 2e-3
_LLAMA_CPP_TOLERANCES = {"F32": 1e-2, "F16": 0.15, "BF16": 0.15}


def export_stock(folder: Path, format: str, out: Path, overwrite: bool = False) -> None:
    """Writes the conversion in `folder` to `out`, in the format "native" or "gguf"."""
    is_gguf = format == "gguf"
    with writing(folder) if os.access(folder, os.W_OK) else nullcontext():
        host = find_host(teacher_config(folder), read_spec(folder), is_gguf)
        check_output(out, overwrite)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            warn(f"{folder} has not been distilled yet, so its export will write nonsense.")
        model, tokenizer = StockModel(folder, host), load_tokenizer(folder)
        size = sum(layout.nbytes for layout in model.layouts.values())
        require_disk(out, (2 if is_gguf else 1) * size + SMALL_FILES, "the export")

        name = _model_name(out)
        manifest = Manifest(format, f"OWNER/{name}{'-GGUF' * is_gguf}", teacher_record(folder), {})
        say(f"Exporting {folder} as {host.title}{', in GGUF' * is_gguf}.")
        notify("export", 0, 1, "models")
        with staging(out, manifest) as stage, model.student.unchanged():
            if is_gguf:
                usage = gguf_usage(manifest.name, host, _write_gguf(stage, folder, model, tokenizer, name))
            else:
                _write_native(stage, folder, model, tokenizer)
                usage = native_usage(manifest.name, host, bool(tokenizer.chat_template))
            _copy(folder, stage, [NOTICE, "LICENSE", *manifest.teacher.get("notices", ()), RECIPE, REPORT_NAME, *PLOTS])
            card = exported_card(folder, manifest.name, usage, "gguf" if is_gguf else "transformers")
            (stage / CARD).write_bytes(card.encode())
        notify("export", 1, 1, "models")
    for caveat in host.spacing_warnings() if is_gguf else host.caveats():
        warn(caveat)


def _model_name(out: Path) -> str:
    """For file names and examples. Docker Model Runner takes a file with "mmproj" in its name for a projector."""
    name = re.sub(r"[^\w.-]", "_", out.resolve().name, flags=re.ASCII)
    return re.sub(r"[-_.]?(gguf$|mmproj)", "", name, flags=re.IGNORECASE).strip("-.") or "model"


def _write_native(stage: Path, folder: Path, model: StockModel, tokenizer: PreTrainedTokenizerBase) -> None:
    # For MoE, some releases of transformers force a tokenizer class whatever is saved. The host's caveats say so.
    write_tokenizer(stage, tokenizer, PreTrainedConfig() if model.host.experts else model.config)
    _copy(folder, stage, [GENERATION_CONFIG])
    # Not through `save_pretrained`, which rewrites keys that other engines need.
    write_json(stage / CONFIG, model.fields)
    model.write_weights(stage, parse_size(saved_recipe(folder).max_shard_size))
    _check_in_transformers(model, _check_ids(model, tokenizer), stage)


def _write_gguf(
    stage: Path, folder: Path, model: StockModel, tokenizer: PreTrainedTokenizerBase, name: str
) -> list[Path]:
    """Returns the files, largest first."""
    # Only this format needs the gguf package.
    from linconvert.convert.targets.gguf import FULL_PRECISION, write_gguf
    from linconvert.convert.targets.gguf_vocabulary import chat_template, gguf_vocabulary

    generation = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).is_file() else model.fields
    ends: Any = generation.get("eos_token_id")
    vocabulary = gguf_vocabulary(tokenizer, model.fields["vocab_size"], ends if isinstance(ends, list) else [ends])
    ids = _check_ids(model, tokenizer)
    expected = _check_in_transformers(model, ids, None)

    full = FULL_PRECISION.get(model.student.model_dtype, "F32")
    files = {precision: stage / f"{name}-{precision}.gguf" for precision in (full, "Q8_0", "Q4_K_M")}
    write_gguf(files[full], model, vocabulary, name, full)
    _check_in_llama_cpp(files[full], model, ids, expected[-1], _LLAMA_CPP_TOLERANCES[full])
    write_gguf(files["Q8_0"], model, vocabulary, name, "Q8_0")
    _quantize(files[full], files["Q4_K_M"], model)
    if template := chat_template(tokenizer):
        (stage / CHAT_TEMPLATE).write_bytes(template.encode())
    return [path for path in files.values() if path.exists()]


def _quantize(full: Path, target: Path, model: StockModel) -> None:
    if not llama_cpp.is_installed(llama_cpp.QUANTIZE):
        say(f"There is no Q4_K_M file, since llama.cpp's {llama_cpp.QUANTIZE} is not on the PATH.")
        return
    try:
        llama_cpp.quantize(full, target, "Q4_K_M", model.host.gguf_unquantised())
    except Failure as error:
        target.unlink(missing_ok=True)
        warn(f"There is no Q4_K_M file: {error}")


def _check_ids(model: StockModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return [token for token in tokenizer.encode(CHECK_TEXT) if token < model.fields["vocab_size"]]


def _check_in_transformers(model: StockModel, ids: list[int], written: Path | None) -> Tensor:
    """Returns the conversion's own logits."""
    # Beyond its context, a conversion's softmax layers see less than the host's.
    ids = ids[: model.host.spec.context]
    expected = model.own_logits(ids)
    error = require_close(model.host_logits(ids, written), expected, _TRANSFORMERS_TOLERANCE, "transformers")
    say(f"Self-check passed: as {model.host.title}, the logits are within {error:.0e} of the conversion's.")
    return expected


def _check_in_llama_cpp(path: Path, model: StockModel, ids: list[int], expected: Tensor, tolerance: float) -> None:
    if not llama_cpp.is_installed(llama_cpp.DEBUG):
        say(f"The files were not run, since llama.cpp's {llama_cpp.DEBUG} is not on the PATH.")
        return
    try:
        own_ids, logits = llama_cpp.last_logits(path, CHECK_TEXT)
    except Failure as error:
        warn(f"The installed llama.cpp cannot run this model, and may be too old: {error}")
        return
    if own_ids != ids:
        raise Failure("llama.cpp gives other token ids than the model's tokenizer, so the export was not kept.")
    if len(ids) <= model.host.spec.context:
        difference = require_close(logits, expected, tolerance, "llama.cpp")
        say(f"In llama.cpp, the token ids are the same, and the logits within {difference:.0e}.")


def _copy(folder: Path, stage: Path, names: list[str]) -> None:
    for name in names:
        if (folder / name).is_file() and (name in PLOTS or Path(name).name == name):
            (stage / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, stage / name)
