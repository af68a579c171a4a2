"""The command line: parse, call the API, print. Commands import it late, so that --help needs no torch."""

import io
import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Context, Option

from linconvert.common.errors import Failure, UserError, translating_errors
from linconvert.common.launcher import is_main_process
from linconvert.common.terminal import plain, say
from linconvert.common.version import __version__

if TYPE_CHECKING:
    from linconvert.api import Result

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
Folder = Annotated[str, Argument(metavar="DIR", help="A converted model.", show_default=False)]
Conversion = Annotated[str, Argument(metavar="DIR", help="A converted model: its folder, or its id on the Hub.")]
Out = Annotated[Text, _value("DIR", "Where to write.  [default: ./<model name>-<kind>]")]
To = Annotated[Text, _value("KIND", "gated, loglinear, mamba2, loglinear-mamba2 or delta.  [default: gated]")]
Window = Annotated[Text, _value("N", "Recent tokens under softmax; 0 is pure linear attention.  [default: 128]")]
Sinks = Annotated[Text, _value("N", "First tokens under softmax.  [default: 4]")]
Hold = Annotated[Text, _value("N", "Older tokens that a KV head holds, on average.  [default: 704]")]
HoldBits = Annotated[Text, _value("16|8|4", "The bits in which held tokens are stored.  [default: 8]")]
Cache = Annotated[Text, _value("SIZE", "The fixed cache of one sequence, such as 100MB, in place of --hold.")]
Budgets = Annotated[Text, _value("equal|learned", "Whether each head gets its own --hold.  [default: learned]")]
Keep = Annotated[Text, _value("FRACTION", "Fraction of KV heads that keep full softmax.  [default: 0]")]
KeepLayers = Annotated[Text, _value("I,J|I::N|N%", "Layers that keep softmax.  [default: 25% for mamba2 and delta]")]
Decay = Annotated[Text, _value("scalar|key|constant|none", "How the state forgets.  [default: scalar]")]
State = Annotated[Switch, _switch("--state/--no-state", "Sum up the tokens that leave the window.  [default: on]")]
Revision = Annotated[Text, _value("REF", "The model's branch, tag or commit on the Hub.")]
Data = Annotated[list[str] | None, _value("SRC", "A file, folder, glob or Hub data set, as SRC[:WEIGHT]. Repeatable.")]
TextField = Annotated[Text, _value("NAME", "The field of each row that holds its text.")]
Tokens = Annotated[Text, _value("N", "Tokens to train on, such as 64k or 20M.  [default: suits the device]")]
SeqLen = Annotated[Text, _value("N", "Tokens in a sequence.")]
StepTokens = Annotated[Text, _value("N", "Tokens in an optimiser step.")]
LayerwiseShare = Annotated[Text, _value("FRACTION", "Fraction of the tokens that the layerwise stage gets.")]
LoraRank = Annotated[Text, _value("N", "The rank of the adapters.  [default: 16]")]
LayerwiseLr = Annotated[Text, _value("RATE", "The mixers' peak learning rate in the layerwise stage.")]
LayerwiseLoraLr = Annotated[Text, _value("RATE", "The adapters' peak learning rate in the layerwise stage.")]
EndToEndLr = Annotated[Text, _value("RATE", "The mixers' peak learning rate in the end-to-end stage.")]
EndToEndLoraLr = Annotated[Text, _value("RATE", "The adapters' peak learning rate in the end-to-end stage.")]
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
TextOnly = Annotated[Switch, _switch("--text-only", "Convert a multimodal model's language model, and drop the rest.")]
Unlisted = Annotated[Switch, _switch("--unlisted-family", "Try a model type that is not listed as supported.")]
Overwrite = Annotated[Switch, _switch("--overwrite", "Replace a conversion that is in the output folder.")]
DryRun = Annotated[Switch, _switch("--dry-run", "Print the plan and its time, also for a GPU that is not here.")]
PushToHub = Annotated[Text, _value("REPO_ID", "Push the result to this repository.")]
Private = Annotated[Switch, _switch("--private", "Make the repository private.")]
Json = Annotated[bool, _switch("--json", "Print one JSON object on stdout, and nothing else.")]


def _command(name: str) -> Callable[[Callable[..., None]], None]:
    """Registers a command whose foreseen errors take one line: status 2 for the user's mistakes, 1 for others."""

    def register(command: Callable[..., None]) -> None:
        @app.command(name)
        @wraps(command)
        def reporting(**arguments: Any) -> None:
            try:
                with translating_errors():
                    command(**arguments)
                    sys.stdout.flush()
            except (UserError, Failure) as error:
                say(f"Error: {plain(error, limit=2000)}", style="red")
                raise typer.Exit(2 if isinstance(error, UserError) else 1) from None

    return register


def _keywords(context: Context) -> dict[str, Any]:
    """The flags that were given, as the API's keywords."""
    from linconvert.api import Sources

    given = {name: value for name, value in context.params.items() if value not in (None, (), []) and name != "as_json"}
    return given | ({"data": Sources(given["data"])} if "data" in given else {})


def _show(result: "Result", next_step: str) -> None:
    """Prints a result on stdout, and on stderr `next_step`, in which {} is the folder."""
    if not is_main_process():
        return
    if result.plan is not None:
        print("\n".join(map(plain, result.plan.lines)))
        return
    if result.report is not None:
        from linconvert.evaluate.report import print_report

        print_report(result.report)
    say(next_step.replace("{}", shlex.quote(str(result.folder))))
    if result.url is not None:
        print(result.url)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"linconvert {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    # A model can write what the encoding of a pipe lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
    hold_bits: HoldBits = None,
    cache: Cache = None,
    budgets: Budgets = None,
    keep: Keep = None,
    keep_layers: KeepLayers = None,
    decay: Decay = None,
    state: State = None,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    step_tokens: StepTokens = None,
    layerwise_share: LayerwiseShare = None,
    lora_rank: LoraRank = None,
    layerwise_lr: LayerwiseLr = None,
    layerwise_lora_lr: LayerwiseLoraLr = None,
    end_to_end_lr: EndToEndLr = None,
    end_to_end_lora_lr: EndToEndLoraLr = None,
    placement: Placement = None,
    max_memory: MaxMemory = None,
    activation_memory: ActivationMemory = None,
    report_to: ReportTo = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    revision: Revision = None,
    teacher: Teacher = None,
    max_shard_size: ShardSize = None,
    recipe: RecipeFile = None,
    text_only: TextOnly = None,
    unlisted_family: Unlisted = None,
    trust_remote_code: Trust = None,
    overwrite: Overwrite = None,
    restart: Restart = None,
    dry_run: DryRun = None,
    push_to_hub: PushToHub = None,
    private: Private = None,
) -> None:
    """Swap, distil and evaluate. The same command resumes a stopped run."""
    from linconvert import api

    _show(api.convert(**_keywords(context)), "Try it: linconvert chat {}")


@_command("swap")
def swap(
    context: Context,
    model: Model = None,
    to: To = None,
    out: Out = None,
    window: Window = None,
    sinks: Sinks = None,
    hold: Hold = None,
    hold_bits: HoldBits = None,
    cache: Cache = None,
    budgets: Budgets = None,
    keep: Keep = None,
    keep_layers: KeepLayers = None,
    decay: Decay = None,
    state: State = None,
    seq_len: SeqLen = None,
    max_memory: MaxMemory = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    revision: Revision = None,
    max_shard_size: ShardSize = None,
    recipe: RecipeFile = None,
    text_only: TextOnly = None,
    unlisted_family: Unlisted = None,
    trust_remote_code: Trust = None,
    overwrite: Overwrite = None,
    dry_run: DryRun = None,
    push_to_hub: PushToHub = None,
    private: Private = None,
) -> None:
    """Replace a model's attention with untrained mixers.

    This runs on the CPU. --seq-len, --max-memory, --device and --dtype are recorded for `distill`.
    """
    from linconvert import api

    _show(api.swap(**_keywords(context)), "Wrote {}. Next: linconvert distill {}")


@_command("distill")
def distill(
    context: Context,
    folder: Annotated[
        Text, Argument(metavar="[DIR]", help="A folder or a Hub id.  [default: here, or the only unfinished one here]")
    ] = None,
    out: Annotated[Text, _value("DIR", "Where to copy a conversion from the Hub.  [default: ./<its name>]")] = None,
    revision: Revision = None,
    data: Data = None,
    tokens: Tokens = None,
    budgets: Budgets = None,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    step_tokens: StepTokens = None,
    layerwise_share: LayerwiseShare = None,
    lora_rank: LoraRank = None,
    layerwise_lr: LayerwiseLr = None,
    layerwise_lora_lr: LayerwiseLoraLr = None,
    end_to_end_lr: EndToEndLr = None,
    end_to_end_lora_lr: EndToEndLoraLr = None,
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
    from linconvert import api

    _show(api.distill(**_keywords(context)), "Try it: linconvert chat {}")


@_command("eval")
def evaluate(
    context: Context,
    folder: Conversion,
    data: Data = None,
    as_json: Json = False,
    text_field: TextField = None,
    seq_len: SeqLen = None,
    texts: Annotated[int | None, _value("N", "Recall texts for each length; 0 leaves recall out.")] = None,
    tasks: Annotated[str, _value("A,B", "Also run these lm-eval tasks.")] = "",
    include_path: Annotated[Path | None, _value("DIR", "A folder of lm-eval task files.")] = None,
    limit: Annotated[int | None, _value("N", "Examples of each lm-eval task.")] = None,
    keep_card: Annotated[bool, _switch("--keep-card", "Only print the results: leave the card's as they are.")] = False,
    revision: Revision = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    teacher: Teacher = None,
    recipe: RecipeFile = None,
    trust_remote_code: Trust = None,
) -> None:
    """Compare a model's quality and cache size with its teacher's."""
    from linconvert import api

    with redirect_stdout(sys.stderr):
        report = api.evaluate(**_keywords(context))
        from linconvert.evaluate.report import print_report
    (_print_json if as_json else print_report)(report)


@_command("chat")
def chat(
    folder: Conversion,
    prompt: Annotated[Text, _value("TEXT", "Answer this and stop, instead of reading lines from stdin.")] = None,
    system: Annotated[Text, _value("TEXT", "A system message.")] = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = 512,
    temperature: Annotated[float | None, Option(metavar="T", help="0 is greedy.  [default: the model's]")] = None,
    device: Device = None,
    dtype: Dtype = None,
    seed: Seed = None,
    revision: Revision = None,
    trust_remote_code: Trust = None,
) -> None:
    """Talk to a converted model."""
    from linconvert import api
    from linconvert.chat import Conversation, check_input, generation_settings, run
    from linconvert.workflow import make_recipe

    recipe, generation = make_recipe({"seed": seed}), generation_settings(max_new_tokens, temperature)
    tokenizer = api.load_tokenizer(folder, revision=revision)
    check_input(tokenizer, prompt, system)
    model = api.load(folder, device=device, dtype=dtype, revision=revision)
    run(Conversation(model, tokenizer, system, **generation), prompt, recipe.seed)


@_command("export")
def export(
    context: Context,
    folder: Conversion,
    format: Annotated[
        Text, _value("native|gguf", "For transformers, vLLM and SGLang, or for llama.cpp.  [default: native]")
    ] = None,
    out: Annotated[Text, _value("OUT", "Where to write.  [default: ./<DIR's name>-native or -GGUF]")] = None,
    overwrite: Annotated[bool, _switch("--overwrite", "Replace an earlier export in OUT.")] = False,
    revision: Revision = None,
) -> None:
    """Write a mamba2 or delta model for engines that run it without linconvert."""
    from linconvert import api

    written = api.export(**_keywords(context))
    say(f"Wrote {written}. To publish it: linconvert push {shlex.quote(str(written))} OWNER/NAME")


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
    from linconvert import api

    print(api.push(folder, repo_id, private=bool(private), overwrite=overwrite))


@_command("bench")
def bench(
    context: Context,
    model: Annotated[str, Argument(metavar="DIR", help="A conversion's folder or Hub id, or a shape: llama-3-8b.")],
    lengths: Annotated[Text, _value("N,N", "Text lengths, such as 2k,32k.")] = None,
    as_json: Json = False,
    compile: Annotated[bool, _switch("--compile", "Also try torch.compile on both models.")] = False,
    out: Annotated[Path | None, _value("DIR", "Where to write the plot and the figures.")] = None,
    to: To = None,
    hold: Hold = None,
    hold_bits: HoldBits = None,
    cache: Cache = None,
    budgets: Budgets = None,
    device: Device = None,
    dtype: Dtype = None,
    revision: Revision = None,
) -> None:
    """Time a model against its teacher. Shows prefill, decoding and peak memory, by length.

    --to, --hold, --hold-bits, --cache and --budgets are for a named shape.
    """
    from linconvert import api

    with redirect_stdout(sys.stderr):
        results = api.bench(**_keywords(context))
        from linconvert.evaluate.bench import print_results
    (_print_json if as_json else print_results)(results)


def _print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    app(prog_name="linconvert")
