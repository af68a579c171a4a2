"""`linconvert distill`: plan, train, export and report, from wherever an earlier attempt stopped."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from linconvert.common.devices import default_torch_modes, pick_device, release_memory
from linconvert.common.errors import UserError
from linconvert.common.files import require_disk
from linconvert.common.launcher import local_world_size
from linconvert.common.metrics import Metrics, check_trackers
from linconvert.common.terminal import say, short_count
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.commit import writing
from linconvert.convert.export import export, export_bytes
from linconvert.convert.folder import ADAPTERS, CORPUS, WORK, require_converted, update_state, work_dir
from linconvert.convert.integrity import require_unedited, weights_digest
from linconvert.convert.load import find_teacher, load_tokenizer, read_adapters, read_mixers, read_spec, teacher_config
from linconvert.convert.provenance import require_same_shape, save_recipe, training_text_is_recorded
from linconvert.convert.recipe import Recipe
from linconvert.convert.tables import Report
from linconvert.convert.training_record import TrainingRun
from linconvert.data import Corpus, check_sources, open_corpus
from linconvert.data.sampler import Sampler
from linconvert.data.sources import parse_source
from linconvert.data.teacher import teacher_writer
from linconvert.distill import resume
from linconvert.distill.batches import Batches
from linconvert.distill.calibration import calibrate, damp
from linconvert.distill.loop import Loop, advising
from linconvert.distill.memory import capacity, limit_memory
from linconvert.distill.parallel import Processes, joining
from linconvert.distill.plan import TrainingPlan, make_plan
from linconvert.distill.resume import Position
from linconvert.distill.stages import Job
from linconvert.distill.student import Student
from linconvert.evaluate import closing_report
from linconvert.evaluate.report import print_report

METRICS = "metrics.jsonl"


class Run(NamedTuple):
    """A run that has passed its checks and can take its next step."""

    job: Job
    position: Position
    teacher: Checkpoint
    corpus: Corpus


def distill(folder: Path, recipe: Recipe, teacher: str | None = None, *, report: bool = True) -> None:
    """`train_and_export`, with the closing report printed."""
    if closing := train_and_export(folder, replace(recipe, teacher=teacher or recipe.teacher), report=report):
        print_report(closing)


@default_torch_modes()
def train_and_export(folder: Path, recipe: Recipe, *, report: bool = True) -> Report | None:
    """Trains the model in `folder` and replaces it. Under a launcher all processes call this.

    Returns the closing report, in the main process only.
    """
    require_converted(folder)
    with ExitStack() as held:
        with joining(pick_device(recipe.device)) as processes:
            if processes.is_main:
                held.enter_context(writing(folder))
            run = prepare(folder, recipe, recipe.teacher, processes)
            train(folder, run)
        if not processes.is_main:
            return None
        student, history, corpus = run.job.student, run.position.history.after(run.position.schedule), run.corpus
        resume.check_model(run.position, folder, weights_digest(Checkpoint(folder)))
        say(f"Exporting to {folder}")
        longest, public = run.position.schedule.longest, _hub_data(recipe)
        record = TrainingRun(run.position.schedule.total_tokens, longest, public, len(recipe.data) - len(public))
        new = None if _holds_export_of(run.position, folder) else record
        export(folder, run.teacher, student.spec, student.mixers(), student.adapters(), recipe.max_shard_size, new)
        del run, student
        closing = None
        if report:
            release_memory()
            closing = closing_report(folder, recipe, corpus, longest)
        resume.record_finish(folder, history)
    return closing


def train(folder: Path, run: Run) -> None:
    """Runs the stages that are left."""
    recipe, is_main = run.job.recipe, run.job.processes.is_main
    metrics = Metrics(work_dir(folder) / METRICS, recipe.report_to, folder.resolve().name, enabled=is_main)
    with metrics, run.teacher.unchanged():
        Loop(run.job, folder, run.position, metrics).run()


def prepare(folder: Path, recipe: Recipe, teacher_name: str | None, processes: Processes) -> Run:
    """Checks everything, and only then records that the run has begun."""
    # Asked first, since setting up adds this run's text to the record.
    recorded = training_text_is_recorded(folder)
    with _dropping_new_corpus_on_error(folder) if processes.is_main else nullcontext():
        run, resumed = _set_up(folder, recipe, teacher_name, processes, rehearsal=False)
    if processes.is_main:
        _begin(folder, run, resumed, recorded)
    return run


@default_torch_modes()
def rehearse(folder: Path, recipe: Recipe) -> None:
    """Puts a new swap through every check of a run, up to the first step. Its tokenised data stays for the run."""
    with joining(pick_device(recipe.device)) as processes:
        _set_up(folder, recipe, recipe.teacher, processes, rehearsal=True)
    release_memory()


def _set_up(
    folder: Path, recipe: Recipe, teacher_name: str | None, processes: Processes, *, rehearsal: bool
) -> tuple[Run, bool]:
    """The run, and whether it resumes from a checkpoint. Only the corpus is written."""
    quiet = rehearsal or not processes.is_main
    limit_memory(processes.device, recipe.max_memory)
    room = -processes.all_reduce_max(-capacity(processes.device, recipe.max_memory, local_world_size()))
    with processes.main_first():
        require_same_shape(folder, recipe)
        stored = None if recipe.restart else resume.read_position(folder)
        if stored:
            resume.check_settings(stored, recipe)
        spec, history = read_spec(folder), stored.history if stored else resume.read_history(folder)
        schedule = stored.schedule if stored else None
        plan = make_plan(recipe, teacher_config(folder), spec, processes.device, room, history, schedule)
        check_trackers(recipe.report_to)
        check_sources(recipe)
        require_disk(folder, export_bytes(folder) + plan.working_bytes, "checkpoints and the new weights")
        teacher = find_teacher(folder, teacher_name)
        digest = None
        if processes.is_main and not rehearsal:
            require_unedited(folder, teacher)
            digest = weights_digest(Checkpoint(folder))
            if stored and not _holds_export_of(stored, folder):
                resume.check_model(stored, folder, digest)
        student = _student(folder, recipe, teacher, plan, stored)
        if not quiet:
            say("\n".join(plan.describe()))

        with teacher.unchanged():
            corpus, sampler = _open_data(folder, recipe, teacher, plan, history.after(plan.schedule).tokens, quiet)
        if stored:
            resume.check_data(stored, recipe, corpus.fingerprint)
    settings, kept = resume.decisive_settings(recipe), [list(layer.kept) for layer in spec.layers]
    position = stored or Position(
        settings, list(recipe.data), corpus.fingerprint, _hardware(plan), plan.schedule, history, kept
    )
    with teacher.unchanged():
        job = make_job(student, recipe, plan, sampler, processes, rehearsal=rehearsal)
    return Run(job, replace(position, model_digest=digest), teacher, corpus), stored is not None


@contextmanager
def _dropping_new_corpus_on_error(folder: Path) -> Iterator[None]:
    """Evaluation takes every corpus in the folder for text that the model was trained on."""
    root = folder / WORK / CORPUS
    before = set(root.iterdir()) if root.is_dir() else None
    try:
        yield
    except BaseException:
        for path in [root] if before is None else set(root.iterdir()) - before:
            shutil.rmtree(path, ignore_errors=True)
        raise


def _holds_export_of(position: Position, folder: Path) -> bool:
    """Whether the run was stopped after its export, during the closing report."""
    if position.stage < len(position.schedule.stages):
        return False
    trained = resume.read_tensors(folder, "weights")
    return all(name in trained and torch.equal(trained[name], found) for name, found in read_mixers(folder).items())


def _hub_data(recipe: Recipe) -> tuple[str, ...]:
    return tuple(name for name in recipe.data if parse_source(name).hub is not None)


def _hardware(plan: TrainingPlan) -> str:
    return f"{plan.device.type} in {str(plan.dtype).removeprefix('torch.')}"


def make_job(
    student: Student,
    recipe: Recipe,
    plan: TrainingPlan,
    sampler: Sampler,
    processes: Processes,
    *,
    rehearsal: bool = False,
) -> Job:
    """What the stages work with. The teacher's first passes calibrate the mixers and their learning rates."""
    with advising("first pass", plan):
        preconditioners = damp(student, sampler, plan)
        if not rehearsal:
            preconditioners |= calibrate(student, sampler, plan, processes)
    batches = Batches(sampler, plan.schedule, student.spec, recipe.seed, processes)
    return Job(student, recipe, plan, batches, processes, preconditioners)


def _student(folder: Path, recipe: Recipe, teacher: Checkpoint, plan: TrainingPlan, stored: Position | None) -> Student:
    """With the checkpoint's weights, or else the folder's."""
    spec = read_spec(folder)
    if stored:
        kept, holds = (dict(enumerate(map(tuple, layers))) for layers in (stored.kept, stored.holds))
        spec = spec.keeping(kept).holding(holds)
    student = Student(teacher, spec, recipe.lora_rank, recipe.seed, plan.device, plan.dtype)
    if stored:
        weights = resume.read_tensors(folder, "weights")
        if len(weights) < len(student.state()):
            raise resume.damaged_checkpoint(folder, "it lacks some weights")
        student.load(weights)
        return student
    student.load(read_mixers(folder))
    if adapters := read_adapters(folder):
        if adapters.config.r != recipe.lora_rank:
            raise UserError(f"The adapters in {folder} have rank {adapters.config.r}: pass that as --lora-rank.")
        student.load(adapters.weights)
    return student


def _open_data(
    folder: Path, recipe: Recipe, teacher: Checkpoint, plan: TrainingPlan, tokens: int, quiet: bool
) -> tuple[Corpus, Sampler]:
    tokenizer = load_tokenizer(folder)
    writer = teacher_writer(teacher, tokenizer, recipe.seed, plan.device, plan.dtype)
    length = min(length for _, length in plan.schedule.shapes)
    size = teacher.config.get_text_config().vocab_size
    corpus = open_corpus(
        recipe, tokenizer, work_dir(folder), tokens, writer, length=length, quiet=quiet, vocab_size=size
    )
    return corpus, Sampler.from_recipe(recipe, corpus, tokenizer, size)


def _begin(folder: Path, run: Run, resumed: bool, recorded: bool) -> None:
    """Says where the run starts, and records its recipe, its teacher, and whether earlier text is `recorded`."""
    recipe, position, hardware = run.job.recipe, run.position, _hardware(run.job.plan)
    stages = position.schedule.stages
    if not resumed:
        resume.discard(folder)
        if position.history.steps:
            say(f"Distilling further, after {short_count(position.history.tokens)} tokens.")
    elif position.stage == len(stages):
        say("Resuming at the export.")
    else:
        say(f"Resuming the {stages[position.stage].name} stage after step {position.step:,}.")
    if hardware != position.hardware:
        say(f"This run began on {position.hardware}, and goes on with the same steps on {hardware}.")
    save_recipe(folder, recipe, _hub_data(recipe))
    changes: dict[str, object] = {"finished": False}
    if run.teacher.source.id is None:
        changes["teacher"] = str(run.teacher.source.folder)
    if (folder / ADAPTERS).is_dir() and not (recorded and (resumed or position.history.steps)):
        changes["trained_elsewhere"] = True
    update_state(folder, **changes)
