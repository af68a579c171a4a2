"""The part of an exported model's card that says how to run it."""

from pathlib import Path

from linconvert.common.terminal import short_bytes
from linconvert.convert.card import pipeline_example
from linconvert.convert.targets.host import Host
from linconvert.methods.engines import ENGINES

CHAT_TEMPLATE = "chat_template.jinja"


def native_usage(name: str, host: Host, chat: bool) -> str:
    flags = host.serving_flags()
    commands = [f"{x.command.format(model=name)} {flags[x.name]}".strip() for x in ENGINES if x.name in flags]
    return "\n\n".join(
        [
            f"This is a stock {host.title} model. It needs no remote code and no plugin.",
            _bullets(host.caveats()),
            pipeline_example(name, chat, remote_code=False),
            _shell(commands),
            "For llama.cpp, use `linconvert export --format gguf` on the conversion. Other converters get it wrong.",
        ]
    )


def gguf_usage(name: str, host: Host, files: list[Path]) -> str:
    rows = [f"| `{path.name}` | {short_bytes(path.stat().st_size)} |" for path in files]
    caveats = host.spacing_warnings()
    if fragile := host.gguf_unquantised():
        caveats.append(f"When you quantise these files again, keep {' and '.join(f'`{x}`' for x in fragile)} in BF16.")
    parts = [
        f"These files are of llama.cpp's `{host.gguf_architecture()}` architecture, and carry the tokenizer.",
        _bullets(caveats),
        _shell([f"docker model run hf.co/{name}:Q8_0", f"llama-server -hf {name}:Q8_0 --jinja"]),
        "\n".join(["| File | Size |", "| --- | --- |", *rows]),
    ]
    return "\n\n".join(filter(None, parts))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _shell(commands: list[str]) -> str:
    return "\n".join(["```sh", *commands, "```"])
