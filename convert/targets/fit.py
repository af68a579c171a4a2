"""Which stock architecture holds a conversion, and what `swap` tells a teacher that does not fit."""

from transformers import PreTrainedConfig

from linconvert.common.errors import UserError
from linconvert.convert.targets.granitemoehybrid import GraniteMoeHybrid
from linconvert.convert.targets.host import Host
from linconvert.convert.targets.qwen3_5 import Qwen3_5
from linconvert.linattn.spec import Spec
from linconvert.methods.engines import STOCK_ARCHITECTURES

_HOSTS = {host.title: host for host in (GraniteMoeHybrid, Qwen3_5)}


def find_host(teacher: PreTrainedConfig, spec: Spec, for_gguf: bool) -> Host:
    """The host of a conversion. Raises `UserError`, with the kind that would fit, if there is none."""
    if spec.kind not in STOCK_ARCHITECTURES:
        kinds = " or ".join(f"--to {kind}" for kind in STOCK_ARCHITECTURES)
        raise UserError(f"No stock architecture has {spec.kind} layers. Convert with {kinds} to export.")
    host = _host(spec.kind, teacher, spec)
    if reason := _refusal(host, for_gguf):
        raise UserError(f"{host.title} cannot hold this model: {reason}.{_alternative(host, for_gguf)}")
    return host


def export_warnings(teacher: PreTrainedConfig, spec: Spec, undecided: bool) -> list[str]:
    """What will stand in the way of an export. With `undecided`, `distill` may yet choose any layers to keep."""
    if spec.kind not in STOCK_ARCHITECTURES:
        return []
    if undecided:
        spec = spec.keeping(dict.fromkeys(range(len(spec.layers)), tuple(range(spec.kv_heads))))
    host = _host(spec.kind, teacher, spec)
    spacing = host.spacing_warnings(undecided)
    for for_gguf, command in ((False, "export"), (True, "export --format gguf")):
        if reason := _refusal(host, for_gguf):
            cause = f"{host.title} cannot hold it, since {reason}"
            return [
                f"`linconvert {command}` will refuse this model: {cause}.{_alternative(host, for_gguf)}",
                *spacing * for_gguf,
            ]
    return spacing


def _host(kind: str, teacher: PreTrainedConfig, spec: Spec) -> Host:
    return _HOSTS[STOCK_ARCHITECTURES[kind]](teacher, spec)


def _refusal(host: Host, for_gguf: bool) -> str | None:
    return host.refusal() or (host.gguf_refusal() if for_gguf else None)


def _alternative(host: Host, for_gguf: bool) -> str:
    """A refusal reads only the teacher and the kept layers, which are the same for every kind."""
    for kind in STOCK_ARCHITECTURES:
        if not _refusal(_host(kind, host.teacher, host.spec), for_gguf):
            return f" --to {kind} would fit."
    none_kept = host.spec.keeping(dict.fromkeys(range(len(host.spec.layers)), ()))
    if not _refusal(type(host)(host.teacher, none_kept), for_gguf):
        return " It would fit with no softmax layer kept."
    return " No kind would fit, so it runs only with its own code or the plugins."
