"""The model card. Our part stands between two marks, and what the user writes around it is kept."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, replacing
from linconvert.common.terminal import plain, warn
from linconvert.convert.config import read_spec
from linconvert.convert.families import family_named
from linconvert.convert.folder import ADAPTER_WEIGHTS, ADAPTERS, CARD, CONFIG, RECIPE, damaged, teacher_record
from linconvert.convert.licence import licence_name, terms_of
from linconvert.convert.tables import PLOTS, REPORT_NAME, Report, Table, tables
from linconvert.convert.training_record import TrainingRun, read_runs
from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods import get_method
from linconvert.methods.engines import ENGINES, STOCK_ARCHITECTURES

_BEGIN = "<!-- linconvert rewrites this card from here to the next mark. -->"
_END = "<!-- End of linconvert's part. -->"
_BAD_REPORT = (LookupError, TypeError, AttributeError, ValueError)


def write_card(folder: Path, report: Report | None = None, *, stage: Path | None = None) -> None:
    """Rewrites our part of `folder`'s card. With `stage`, the card describes the new model there, and goes there."""
    try:
        content = card_text(folder, report, weights=stage).encode()
    except UnicodeDecodeError:
        warn(f"{folder / CARD} is not UTF-8, so it is left as it is, and may be out of date. Save it as UTF-8.")
        content = (folder / CARD).read_bytes()
    with replacing((stage or folder) / CARD) as temporary:
        temporary.write_bytes(content)


def published_card(folder: Path, repo_id: str) -> bytes:
    """The card with its examples naming `repo_id`."""
    report = _saved_report(folder)
    try:
        return card_text(folder, report, name=repo_id).encode()
    except UnicodeDecodeError:
        raise UserError(f"{folder / CARD} is not UTF-8, which the Hub needs. Save it as UTF-8.") from None
    except _BAD_REPORT as error:
        if report is None:
            raise
        raise damaged(folder / REPORT_NAME, repr(error)) from error


def card_text(
    folder: Path, report: Report | None = None, *, name: str | None = None, weights: Path | None = None
) -> str:
    """`folder`'s card, for the model in `weights`. Raises `UnicodeDecodeError` if the present one is not UTF-8."""
    weights = weights or folder
    record, spec = teacher_record(weights), read_spec(weights)
    # The name goes into Python and a shell command, so it keeps only what a Hub id may hold.
    name = re.sub(r"[^\w./-]", "_", name or f"{record['name'].rpartition('/')[2]}-{spec.kind}", flags=re.ASCII)
    distilled = (weights / ADAPTER_WEIGHTS).is_file()
    adapters = f"The LoRA adapters in `{ADAPTERS}/` are already merged: only `linconvert distill` needs them."
    sections = [
        _introduction(name, record, spec, distilled),
        _usage(name, (folder / "chat_template.jinja").is_file()),
        _attention(spec),
        *_training(weights),
        _quality(folder, report),
        _serving(name, read_json(weights / CONFIG)["model_type"].removeprefix(STUDENT_PREFIX), spec),
        _provenance(record, [*[adapters] * distilled, "The Python files are linconvert's, under the MIT licence."]),
    ]
    return _with_sections(folder, sections) or _new_card(sections, _metadata(record, spec))


def exported_card(folder: Path, name: str, usage: str, library: str) -> str:
    """The card of `folder`'s export to a stock architecture. It has what the user wrote, but for how to run it."""
    record, spec = teacher_record(folder), read_spec(folder)
    try:
        quality = _quality(folder, _saved_report(folder))
    except _BAD_REPORT as error:
        raise damaged(folder / REPORT_NAME, repr(error)) from error
    sections = [
        _introduction(name, record, spec, (folder / ADAPTER_WEIGHTS).is_file()),
        f"## Use\n\n{usage}",
        _attention(spec),
        *_training(folder),
        quality,
        _provenance(record, []),
    ]
    with suppress(UnicodeDecodeError):
        if _END in (card := _with_sections(folder, sections) or ""):
            return card.replace("library_name: transformers", f"library_name: {library}", 1)
    return _new_card(sections, _metadata(record, spec) | {"library_name": library})


def _saved_report(folder: Path) -> Report | None:
    return read_json(folder / REPORT_NAME) if (folder / REPORT_NAME).is_file() else None


def _new_card(sections: list[str], metadata: dict[str, Any]) -> str:
    return "\n\n".join([f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", _BEGIN, *sections, _END]) + "\n"


def _with_sections(folder: Path, sections: list[str]) -> str | None:
    """`folder`'s card with `sections` between our marks, if it has both. None if there is no card."""
    if not (folder / CARD).is_file():
        return None
    old = (folder / CARD).read_bytes().decode()
    if "\0" in old:
        raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "UTF-16 without a byte order mark")
    before, _, rest = old.partition(_BEGIN)
    _, marked, after = rest.partition(_END)
    ours = "\n\n".join([_BEGIN, *sections, _END]).replace("\n", "\r\n" if "\r\n" in before else "\n")
    return before + ours + after if marked else old


def escape(text: object) -> str:
    """`text` as Markdown that shows exactly it, on one line."""
    signs = re.sub(r"[\\`*_\[\]|~$#!]|:(?=//)|(?<=www)\.", lambda match: "\\" + match[0], plain(text))
    return signs.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _metadata(record: dict[str, Any], spec: Spec) -> dict[str, Any]:
    inherited = {key: _one_line(value) for key, value in record.get("card", {}).items()}
    base = {"base_model": record["id"]} if record["id"] else {}
    tags = ["linconvert", "linear-attention", spec.kind]
    return {"library_name": "transformers", "pipeline_tag": "text-generation", **inherited, **base, "tags": tags}


def _one_line(value: str | list[str]) -> str | list[str]:
    """Without line ends or tags, a value can neither close the front matter nor pass for one of our marks."""
    return plain(value).replace("<", "") if isinstance(value, str) else [str(_one_line(item)) for item in value]


def _teacher(record: dict[str, Any]) -> str:
    if re.fullmatch(r"[\w./-]+", record["id"] or ""):
        return f"[{escape(record['id'])}](https://huggingface.co/{record['id']})"
    return escape(record["name"])


def _introduction(name: str, record: dict[str, Any], spec: Spec, distilled: bool) -> str:
    parts = [f"# {escape(name.rpartition('/')[2])}"]
    if (terms := terms_of(record)) and terms.credit:
        parts.append(f"**{terms.credit}**")
    method = get_method(spec.kind)
    parts.append(f"{_teacher(record)}, converted to {method.title} by linconvert.")
    if not distilled:
        length = method.exact_length(spec)
        exact = f"It equals its teacher on up to {length:,} tokens, and is worse beyond."
        parts.append(f"**This model has not been distilled yet.** {exact if length else 'Expect nonsense.'}")
    return "\n\n".join(parts)


def pipeline_example(name: str, chat: bool, remote_code: bool) -> str:
    prompt = json.dumps([{"role": "user", "content": "Who are you?"}] if chat else "Once upon a time")
    return f"""```python
from transformers import pipeline

generate = pipeline("text-generation", model="{name}"{", trust_remote_code=True" * remote_code})
print(generate({prompt})[0]["generated_text"])
```"""


def _usage(name: str, chat: bool) -> str:
    return f"""## Use

{pipeline_example(name, chat, remote_code=True)}

It needs only torch and transformers 5.17 or later. On a GPU with Triton, it runs the kernels in this repository."""


def _attention(spec: Spec) -> str:
    kept = sum(len(layer.kept) for layer in spec.layers)
    summary, parts = get_method(spec.kind).describe(spec)
    rows = [*map(list, parts), ["KV heads that keep softmax", f"{kept:,} of {spec.kv_heads * len(spec.layers):,}"]]
    growing = any(layer.kept and layer.reach is None for layer in spec.layers)
    cache = "Only the kept heads' cache grows with the text." if growing else "The cache does not grow with the text."
    return "## Attention\n\n" + _table(Table(f"{summary} {cache}", ["Part", "Size"], rows))


def _training(weights: Path) -> list[str]:
    """A section, if the model was distilled."""
    if not (runs := read_runs(weights)):
        return []
    if not (tokens := sum(run.tokens for run in runs)):
        return ["## Training\n\nIts tokens and data were not recorded."]
    more = "" if all(run.tokens for run in runs) else "more than "
    title = f"Distilled from the teacher on {more}{tokens:,} tokens."
    return ["## Training\n\n" + _table(Table(title, ["Tokens", "Longest sequence", "Text"], [*map(_run_row, runs)]))]


def _run_row(run: TrainingRun) -> list[str]:
    if not run.tokens:
        return ["not recorded"] * 3
    local = [f"{run.local_sources:,} local source{'s' * (run.local_sources > 1)}"] * bool(run.local_sources)
    return [f"{run.tokens:,}", f"{run.seq_len:,}", ", ".join([*run.hub_data, *local]) or "the teacher's own"]


def _quality(folder: Path, report: Report | None) -> str:
    if report is None:
        return "## Quality\n\nNot measured. `linconvert eval` compares this model with its teacher."
    plots = [f"![{caption}]({path})" for path, caption in PLOTS.items() if (folder / path).is_file()]
    return "\n\n".join(["## Quality", *map(_table, tables(report)), *plots])


def _table(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join([escape(table.title), "", *(f"| {' | '.join(map(escape, row))} |" for row in rows)])


def _serving(name: str, family: str, spec: Spec) -> str:
    parts = ["## Serving", "With linconvert installed beside the engine, which finds it as a plugin:"]
    for engine in ENGINES:
        if reason := engine.refusal(family, spec):
            parts.append(f"{engine.name} cannot serve this model: {escape(reason)}.")
        else:
            parts.append(f"```sh\n{engine.command.format(model=name)}\n```")
    if family_named(family).text_config:
        parts.append("The engines serve its text alone. For images, use transformers.")
    if host := STOCK_ARCHITECTURES.get(spec.kind):
        parts.append(f"`linconvert export` writes a copy that needs no plugin, or GGUF, where {host} can hold it.")
    return "\n\n".join(parts)


def _provenance(record: dict[str, Any], about_files: list[str]) -> str:
    revision = f" at revision {escape(record['revision'])}" if record["revision"] else ""
    lines = [f"Made from {_teacher(record)}{revision}. `{RECIPE}` holds the settings, apart from local paths."]
    name = licence_name(record)
    lines.append(f"The teacher's licence{f', {escape(name)},' if name else ''} applies to the weights: see `NOTICE`.")
    lines += about_files
    if terms := terms_of(record):
        lines.append(f"\n{terms.notice}")
    return "## Origin and licence\n\n" + "\n".join(lines)
