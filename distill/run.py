"""`linconvert distill`: plan, train, export and report, from wherever an earlier attempt stopped."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from linconvert.common.devices import pick_device, release_memory
from linconvert.common.errors import UserError
from linconvert.common.files import require_disk
from linconvert.common.launcher import local_world_size
from linconvert.common.metrics import Metrics, check_trackers
from linconvert.common.terminal import say, short_count
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.commit import writing
from linconvert.convert.export import export, export_bytes, require_unedited
from linconvert.convert.folder import mark_finished, require_converted, work_dir
from linconvert.convert.load import find_teacher, load_tokenizer, read_adapters, read_mixers, read_spec, teacher_config
from linconvert.convert.provenance import require_same_shape, save_recipe
from linconvert.convert.recipe import Recipe
from linconvert.data import Corpus, check_sources, open_corpus
from linconvert.data.sampler import Sampler
from linconvert.data.sources import parse_source
from linconvert.data.teacher import teacher_writer
from linconvert.distill import damping, resume
from linconvert.distill.batches import Batches
from linconvert.distill.loop import Loop, advising
from linconvert.distill.memory import capacity, limit_memory
from linconvert.distill.parallel import Processes, joining
from linconvert.distill.plan import TrainingPlan, make_plan
from linconvert.distill.resume import Position
from linconvert.distill.stages import Job
from linconvert.distill.student import Student
from linconvert.evaluate import evaluate
from linconvert.evaluate.report import print_report

METRICS = "metrics.jsonl"


class Run(NamedTuple):
    job: Job
    position: Position
    teacher: Checkpoint
    corpus: Corpus


def distill(folder: Path, recipe: Recipe, teacher: str | None = None, *, report: bool = True) -> None:
    """Train the model in `folder` and replace it. Under a launcher all processes call this, and one writes."""
    require_converted(folder)
    with ExitStack() as held:
        with joining(pick_device(recipe.device)) as processes:
            if processes.is_main:
                held.enter_context(writing(folder))
            run = prepare(folder, recipe, teacher or recipe.teacher, processes)
            train(folder, run)
        if not processes.is_main:
            return
        student, history, corpus = run.job.student, run.position.history.after(run.position.schedule), run.corpus
        say(f"Exporting to {folder}")
        export(folder, run.teacher, student.spec, student.mixers(), student.adapters(), recipe.max_shard_size)
        del run, student
        if report:
            release_memory()
            print_report(evaluate(folder, recipe, teacher=teacher or recipe.teacher, corpus=corpus, quick=True))
        resume.record_finish(folder, history)


def train(folder: Path, run: Run) -> None:
    """The stages that are left."""
    recipe, writes = run.job.recipe, run.job.processes.is_main
    with Metrics(work_dir(folder) / METRICS, recipe.report_to, folder.resolve().name, enabled=writes) as metrics:
        Loop(run.job, folder, run.position, metrics).run()


def prepare(folder: Path, recipe: Recipe, teacher_name: str | None, processes: Processes) -> Run:
    """Check everything, and only then record that the run has begun."""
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
        require_unedited(folder, teacher)
        student = _student(folder, recipe, teacher, plan, stored)
        if processes.is_main:
            say("\n".join(plan.describe()))

        corpus, rows = _open_data(folder, recipe, teacher, plan, history.after(plan.schedule).tokens, processes)
        if stored:
            resume.check_data(stored, recipe, corpus.fingerprint)
        hardware = f"{plan.device.type} in {str(plan.dtype).removeprefix('torch.')}"
        settings, kept = resume.decisive_settings(recipe), [list(layer.kept) for layer in spec.layers]
        position = stored or Position(
            settings, list(recipe.data), corpus.fingerprint, hardware, plan.schedule, history, kept
        )
        if processes.is_main:
            _begin(folder, recipe, position, stored is not None, hardware)
    return Run(make_job(student, recipe, plan, rows, processes), position, teacher, corpus)


def make_job(student: Student, recipe: Recipe, plan: TrainingPlan, rows: Sampler, processes: Processes) -> Job:
    ids, _ = rows.batch(0, plan.schedule.longest, 1)
    with advising("first pass", plan):
        factors = damping.measure_damping(student, ids[:, : damping.TOKENS], plan.streamed)
    batches = Batches(rows, plan.schedule, student.spec, recipe.seed, processes)
    return Job(student, recipe, plan, batches, processes, factors)


def _student(folder: Path, recipe: Recipe, teacher: Checkpoint, plan: TrainingPlan, stored: Position | None) -> Student:
    """With the checkpoint's weights, or else the folder's."""
    spec = read_spec(folder).keeping(dict(enumerate(map(tuple, stored.kept))) if stored else {})
    student = Student(teacher, spec, recipe.lora_rank, recipe.seed, plan.device, plan.dtype)
    if stored:
        student.load(resume.read_tensors(folder, "weights"))
        return student
    student.load(read_mixers(folder))
    if adapters := read_adapters(folder):
        if adapters.config.r != recipe.lora_rank:
            raise UserError(f"The adapters in {folder} have rank {adapters.config.r}: set lora_rank to that.")
        student.load(adapters.weights)
    return student


def _open_data(
    folder: Path, recipe: Recipe, teacher: Checkpoint, plan: TrainingPlan, tokens: int, processes: Processes
) -> tuple[Corpus, Sampler]:
    tokenizer = load_tokenizer(folder)
    writer = teacher_writer(teacher, tokenizer, recipe.seed, plan.device, plan.dtype)
    length, quiet = min(length for _, length in plan.schedule.shapes), not processes.is_main
    corpus = open_corpus(recipe, tokenizer, work_dir(folder), tokens, writer, length=length, quiet=quiet)
    return corpus, Sampler(
        corpus, tokenizer, recipe.seed, fact_share=recipe.fact_share, repeat_share=recipe.repeat_share
    )


def _begin(folder: Path, recipe: Recipe, position: Position, resumed: bool, hardware: str) -> None:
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
    save_recipe(folder, recipe, [name for name in recipe.data if parse_source(name).hub is not None])
    mark_finished(folder, False)
