"""The command line: parse, call, print. Commands import their work late, so that --help needs no torch."""

import errno
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from linconvert.common.errors import Failure, UserError

app = typer.Typer(
    help="Convert a Hugging Face language model to gated or log-linear attention with a fixed-size cache.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _value(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


def _switch(name: str, text: str) -> Any:
    return Option(name, help=text, show_default=False)


# Settings stay text here: the recipe parses them, so a flag and a recipe file accept the same spellings.
# None means "not given", which lets a saved recipe or a recipe file show through.
Text = str | None
Switch = bool | None
Model = Annotated[Text, Argument(metavar="MODEL", help="An id on the Hub, or a folder.", show_default=False)]
Folder = Annotated[Path, Argument(metavar="DIR", help="A converted model.", show_default=False)]
Out = Annotated[Text, _value("DIR", "Where to write.  [default: ./<model name>-<kind>]")]
To = Annotated[Text, _value("gated|loglinear", "The kind of attention.  [default: gated]")]
Window = Annotated[Text, _value("N", "Recent tokens under softmax; 0 is pure linear attention.  [default: 128]")]
Sinks = Annotated[Text, _value("N", "First tokens under softmax.  [default: 4]")]
Hold = Annotated[Text, _value("N", "Older tokens that each KV head holds under softmax.  [default: 384]")]
Keep = Annotated[Text, _value("SHARE", "Share of KV heads that keep full softmax.  [default: 0]")]
KeepLayers = Annotated[Text, _value("I,J", "Layers that keep full softmax, counted from 0.")]
Decay = Annotated[Text, _value("scalar|key|constant|none", "How the state forgets.  [default: scalar]")]
Revision = Annotated[Text, _value("REF", "The model's branch, tag or commit on the Hub.")]
Data = Annotated[list[str] | None, _value("SRC", "A file, folder, glob or Hub data set, as SRC[:WEIGHT]. Repeatable.")]
TextField = Annotated[Text, _value("NAME", "The field of each row that holds its text.")]
Tokens = Annotated[Text, _value("N", "Tokens to train on, such as 64k or 20M.  [default: suits the device]")]
SeqLen = Annotated[Text, _value("N", "Tokens in a row of text.")]
StepTokens = Annotated[Text, _value("N", "Tokens in an optimiser step.")]
LayerwiseShare = Annotated[Text, _value("SHARE", "Share of the tokens that the layerwise stage gets.")]
Placement = Annotated[Text, _value("auto|resident|streamed|sharded", "Where the weights are while training.")]
MaxMemory = Annotated[Text, _value("SIZE", "A cap on the device's memory, such as 24GB.")]
ActivationMemory = Annotated[Text, _value("SIZE", "Host memory for activations when streamed.  [default: 4GB]")]
ReportTo = Annotated[list[str] | None, _value("tensorboard|wandb", "Also send metrics there. Repeatable.")]
Restart = Annotated[Switch, _switch("--restart", "Discard an unfinished run instead of resuming it.")]
Teacher = Annotated[Text, _value("MODEL", "Where the teacher is, if it has moved.")]
Device = Annotated[Text, _value("NAME", "cpu, mps, cuda or cuda:N.  [default: the best here]")]
Dtype = Annotated[Text, _value("NAME", "float32, bfloat16 or float16, to compute in.  [default: suits the device]")]
Seed = Annotated[Text, _value("N", "The seed of every random choice.  [default: 0]")]
ShardSize = Annotated[Text, _value("SIZE", "The largest weight file.  [default: 5GB]")]
RecipeFile = Annotated[Path | None, _value("FILE", "A YAML, JSON or TOML file of settings. Flags override it.")]
Trust = Annotated[Switch, _switch("--trust-remote-code", "Let swap run the teacher's own tokenizer and model code.")]
Overwrite = Annotated[Switch, _switch("--overwrite", "Replace a conversion that is in the output folder.")]
DryRun = Annotated[Switch, _switch("--dry-run", "Print the plan, from the config alone, and write nothing.")]
PushToHub = Annotated[Text, _value("REPO_ID", "Push the result to this repository.")]
Private = Annotated[Switch, _switch("--private", "Make the repository private.")]
Json = Annotated[bool, _switch("--json", "Print one JSON object on stdout, and nothing else.")]


def _command(name: str) -> Callable[[Callable[..., None]], None]:
    """Register a command whose foreseen errors take one line: status 2 for the user's mistakes, 1 for others."""

    def register(command: Callable[..., None]) -> None:
        @app.command(name)
        @wraps(command)
        def reporting(**arguments: Any) -> None:
            try:
                command(**arguments)
            except Exception as error:
                if (verdict := _verdict(error)) is None:
                    raise
                from linconvert.common.terminal import plain, say

                say(f"Error: {plain(verdict[1], limit=2000)}", style="red")
                raise typer.Exit(verdict[0]) from None

    return register


def _verdict(error: Exception) -> tuple[int, str] | None:
    if isinstance(error, UserError | Failure):
        return 2 if isinstance(error, UserError) else 1, str(error)
    code = error.errno if isinstance(error, OSError) else None
    # safetensors and torch report a full disk in their own errors' text.
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left on device" in str(error):
        return 1, f"The disk is full ({error}). Nothing is lost: free some space and repeat the command."
    if isinstance(error, OSError) and code in (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
        return 2, f"{error.filename}: {error.strerror}."
    if type(error).__name__ == "OutOfMemoryError":
        return 1, "The GPU is out of memory. Use shorter text (--seq-len), or --device cpu."
    return None


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"linconvert {version('linconvert')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    # The libraries' bars would fill a log file with carriage returns.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@_command("convert")
def convert(
    context: Context,
    model: Model = None,
    to: To = None,
    out: Out = None,
    data: Data = None,
    tokens: Tokens = None,
    window: Window = None,
    sinks: Sinks = None,
    hold: Hold = None,
    keep: Keep = None,
    keep_layers: KeepLayers = None,
    decay: Decay = None,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    step_tokens: StepTokens = None,
    layerwise_share: LayerwiseShare = None,
    placement: Placement = None,
    max_memory: MaxMemory = None,
    activation_memory: ActivationMemory = None,
    report_to: ReportTo = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    revision: Revision = None,
    max_shard_size: ShardSize = None,
    recipe: RecipeFile = None,
    trust_remote_code: Trust = None,
    overwrite: Overwrite = None,
    restart: Restart = None,
    dry_run: DryRun = None,
    push_to_hub: PushToHub = None,
    private: Private = None,
) -> None:
    """Swap, distil and evaluate. The same command resumes a stopped run."""
    from linconvert.api import run_convert

    run_convert(context.params)


@_command("swap")
def swap(
    context: Context,
    model: Model = None,
    to: To = None,
    out: Out = None,
    window: Window = None,
    sinks: Sinks = None,
    hold: Hold = None,
    keep: Keep = None,
    keep_layers: KeepLayers = None,
    decay: Decay = None,
    seq_len: SeqLen = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    revision: Revision = None,
    max_shard_size: ShardSize = None,
    recipe: RecipeFile = None,
    trust_remote_code: Trust = None,
    overwrite: Overwrite = None,
    dry_run: DryRun = None,
    push_to_hub: PushToHub = None,
    private: Private = None,
) -> None:
    """Replace a model's attention with untrained mixers.

    This runs on the CPU. --seq-len, --device and --dtype are recorded for `distill`.
    """
    from linconvert.api import run_swap

    run_swap(context.params)


@_command("distill")
def distill(
    context: Context,
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="[default: here, or the only unfinished conversion here]")
    ] = None,
    data: Data = None,
    tokens: Tokens = None,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    step_tokens: StepTokens = None,
    layerwise_share: LayerwiseShare = None,
    placement: Placement = None,
    max_memory: MaxMemory = None,
    activation_memory: ActivationMemory = None,
    report_to: ReportTo = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    teacher: Teacher = None,
    max_shard_size: ShardSize = None,
    recipe: RecipeFile = None,
    trust_remote_code: Trust = None,
    restart: Restart = None,
    dry_run: DryRun = None,
    push_to_hub: PushToHub = None,
    private: Private = None,
) -> None:
    """Train a swapped model to match its teacher. The same command resumes a stopped run."""
    from linconvert.api import run_distill

    run_distill(folder, context.params)


@_command("eval")
def evaluate(
    context: Context,
    folder: Folder,
    data: Data = None,
    as_json: Json = False,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    texts: Annotated[int | None, _value("N", "Recall texts for each length; 0 leaves recall out.")] = None,
    tasks: Annotated[str, _value("A,B", "Also run these lm-eval tasks.")] = "",
    include_path: Annotated[Path | None, _value("DIR", "A folder of lm-eval task files.")] = None,
    limit: Annotated[int | None, _value("N", "Examples of each lm-eval task.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    teacher: Teacher = None,
    recipe: RecipeFile = None,
    trust_remote_code: Trust = None,
) -> None:
    """Compare a model's quality and cache size with its teacher's."""
    from linconvert.api import evaluation_recipe

    settings = evaluation_recipe(folder, context.params)
    with redirect_stdout(sys.stderr):
        from linconvert.evaluate import evaluate
        from linconvert.evaluate.report import print_report

        names = tasks.replace(",", " ").split()
        options: dict[str, Any] = {"texts": texts, "tasks": names, "include_path": include_path, "limit": limit}
        report = evaluate(folder, settings, teacher=settings.teacher, length=settings.seq_len, **options)
    (_print_json if as_json else print_report)(report)


@_command("chat")
def chat(
    context: Context,
    folder: Folder,
    prompt: Annotated[Text, _value("TEXT", "Answer this and stop, instead of reading lines from stdin.")] = None,
    system: Annotated[Text, _value("TEXT", "A system message.")] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", min=1, help="The longest answer.")] = 512,
    temperature: Annotated[
        float | None, Option(metavar="T", min=0, help="0 is greedy.  [default: the model's]")
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    trust_remote_code: Trust = None,
) -> None:
    """Talk to a converted model."""
    from linconvert.api import make_recipe
    from linconvert.convert.folder import require_converted

    require_converted(folder)
    recipe = make_recipe(context.params)
    from linconvert.chat import chat

    chat(folder, recipe, prompt, system, max_new_tokens, temperature)


@_command("push")
def push(
    folder: Folder,
    repo_id: Annotated[str, Argument(metavar="REPO_ID", help="owner/name on the Hub.", show_default=False)],
    private: Private = None,
    overwrite: Annotated[
        bool, _switch("--overwrite", "Push even if the repository holds another kind of model.")
    ] = False,
) -> None:
    """Upload a model to the Hub. Its working files stay here."""
    from linconvert.convert.hub import push

    print(push(folder, repo_id, bool(private), overwrite))


@_command("bench")
def bench(
    model: Annotated[str, Argument(metavar="DIR", help="A converted model, or a shape such as llama-3-8b.")],
    lengths: Annotated[Text, _value("N,N", "Text lengths, such as 2k,32k.")] = None,
    as_json: Json = False,
    compile: Annotated[bool, _switch("--compile", "Also try torch.compile on both models.")] = False,
    out: Annotated[Path | None, _value("DIR", "Where to write the plot and the figures.")] = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Time a model against its teacher. Shows prefill, decoding and peak memory, by length."""
    with redirect_stdout(sys.stderr):
        from linconvert.evaluate.bench import bench, parse_lengths, print_results

        results = bench(model, parse_lengths(lengths) if lengths else (), device, dtype, compile, out)
    (_print_json if as_json else print_results)(results)


def _print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    app(prog_name="linconvert")
