"""The model card. Our part stands between two marks, and what the user writes around it is kept."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from linconvert.common.errors import UserError
from linconvert.common.files import read_json, replacing
from linconvert.common.terminal import plain, warn
from linconvert.convert.config import read_spec
from linconvert.convert.folder import ADAPTER_WEIGHTS, ADAPTERS, CARD, CONFIG, RECIPE, damaged, teacher_record
from linconvert.convert.licence import licence_name, terms_of
from linconvert.convert.tables import PLOTS, REPORT_NAME, Report, Table, tables
from linconvert.linattn.spec import STUDENT_PREFIX, Spec
from linconvert.methods import get_method
from linconvert.methods.engines import ENGINES

_BEGIN = "<!-- linconvert rewrites this card from here to the next mark. -->"
_END = "<!-- End of linconvert's part. -->"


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
    report = read_json(folder / REPORT_NAME) if (folder / REPORT_NAME).is_file() else None
    try:
        return card_text(folder, report, name=repo_id).encode()
    except UnicodeDecodeError:
        raise UserError(f"{folder / CARD} is not UTF-8, which the Hub needs. Save it as UTF-8.") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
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
    sections = [
        _introduction(name, record, spec, distilled),
        _usage(name, (folder / "chat_template.jinja").is_file()),
        _attention(spec),
        _quality(folder, report),
        _serving(name, read_json(weights / CONFIG)["model_type"].removeprefix(STUDENT_PREFIX), spec),
        _provenance(record, distilled),
    ]
    ours = "\n\n".join([_BEGIN, *sections, _END])
    if not (folder / CARD).is_file():
        return f"---\n{yaml.safe_dump(_metadata(record, spec), sort_keys=False)}---\n\n{ours}\n"
    old = (folder / CARD).read_bytes().decode()
    if "\0" in old:
        raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "UTF-16 without a byte order mark")
    before, _, rest = old.partition(_BEGIN)
    _, marked, after = rest.partition(_END)
    line_end = "\r\n" if "\r\n" in before else "\n"
    return before + ours.replace("\n", line_end) + after if marked else old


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


def _usage(name: str, chat: bool) -> str:
    prompt = json.dumps([{"role": "user", "content": "Who are you?"}] if chat else "Once upon a time")
    return f"""## Use

```python
from transformers import pipeline

generate = pipeline("text-generation", model="{name}", trust_remote_code=True)
print(generate({prompt})[0]["generated_text"])
```

It needs only torch and transformers 5.17 or later. On a GPU with Triton, it runs the kernels in this repository."""


def _attention(spec: Spec) -> str:
    kept = sum(len(layer.kept) for layer in spec.layers)
    summary, parts = get_method(spec.kind).describe(spec)
    rows = [*map(list, parts), ["KV heads that keep softmax", f"{kept:,} of {spec.kv_heads * len(spec.layers):,}"]]
    growing = any(layer.kept and layer.reach is None for layer in spec.layers)
    cache = "Only the kept heads' cache grows with the text." if growing else "The cache does not grow with the text."
    return "## Attention\n\n" + _table(Table(f"{summary} {cache}", ["Part", "Size"], rows))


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
    return "\n\n".join(parts)


def _provenance(record: dict[str, Any], distilled: bool) -> str:
    revision = f" at revision {escape(record['revision'])}" if record["revision"] else ""
    lines = [f"Made from {_teacher(record)}{revision}. `{RECIPE}` holds the settings, apart from local paths."]
    if distilled:
        lines.append(f"The LoRA adapters in `{ADAPTERS}/` are already merged: only `linconvert distill` needs them.")
    name = licence_name(record)
    lines.append(f"The teacher's licence{f', {escape(name)},' if name else ''} applies to the weights: see `NOTICE`.")
    lines.append("The Python files are linconvert's, under the MIT licence.")
    if terms := terms_of(record):
        lines.append(f"\n{terms.notice}")
    return "## Origin and licence\n\n" + "\n".join(lines)
