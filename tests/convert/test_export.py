"""Merging adapters, and replacing a model so that no kill and no full disk can break its folder."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

from linconvert.common.errors import UserError
from linconvert.convert.adapters import Adapters, read_adapters
from linconvert.convert.bundle import MODEL
from linconvert.convert.commit import writing
from linconvert.convert.export import export
from linconvert.convert.families import family_of
from linconvert.convert.load import find_teacher, load_student, read_mixers, read_spec
from linconvert.convert.mixers import new_mixers
from support.converting import CPU, contents, logits, swap_tiny
from support.tiny import save_teacher

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def adapted(folder):
    """The student with random adapters, and those adapters."""
    family = family_of(find_teacher(folder).config)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=list(family.projections), fan_in_fan_out=family.transposed)
    config.init_lora_weights = False
    torch.manual_seed(0)
    model = get_peft_model(load_student(folder, CPU, torch.float32), config)
    return model, Adapters(config, get_peft_model_state_dict(model))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merged_weights_and_shipped_adapters_give_what_peft_gives(family, tmp_path):
    # The merge rounds otherwise than peft does, which could flip a quantised token's code.
    folder = swap_tiny(save_teacher(family, tmp_path / "teacher"), tmp_path / "out", hold_bits=16)
    plain = load_student(shutil.copytree(folder, tmp_path / "plain"), CPU, torch.float32)
    model, adapters = adapted(folder)
    expected = logits(model, 40)
    assert not torch.allclose(expected, logits(plain, 40), atol=1e-2)

    # The second export must start from the teacher again, not add the adapters twice.
    export(folder, find_teacher(folder), read_spec(folder), read_mixers(folder), adapters)
    export(folder, find_teacher(folder), read_spec(folder), read_mixers(folder), read_adapters(folder))

    assert len({path.stat().st_mode for path in folder.rglob("*.[jsp]*")}) == 1
    torch.testing.assert_close(logits(folder, 40), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(plain, folder / "adapters"), 40), expected)


def test_wrong_mixers_never_reach_the_folder(student):
    teacher, spec, mixers, before = find_teacher(student), read_spec(student), read_mixers(student), contents(student)
    name = next(iter(mixers))
    with pytest.raises(FloatingPointError, match=name):
        export(student, teacher, spec, mixers | {name: mixers[name] * torch.nan}, None)
    with pytest.raises(ValueError, match="the spec needs"):
        export(student, teacher, spec.keeping({1: (0,)}), mixers, None)
    assert contents(student) == before


def test_too_little_disk_is_found_first(student, llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="KB free"):
        export(student, find_teacher(student), read_spec(student), read_mixers(student), None)
    with pytest.raises(UserError, match="KB free"):
        swap_tiny(llama, tmp_path / "out")


def in_child(work):
    """The exit status of a forked process that runs `work`: 0, an errno, or minus a signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 255
    try:
        torch.set_num_threads(1)
        work()
        status = 0
    except OSError as error:
        status = error.errno
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def strike_at(moment, folder, strike):
    """Call `strike` before the given change to `folder`. Of the Python files, one stands for all."""
    changes = itertools.count()

    def audit(event, arguments):
        changing = event in ("os.rename", "os.link", "os.remove") or (event == "open" and "w" in str(arguments[1]))
        if changing and str(arguments[0]).startswith(str(folder)):
            name = Path(arguments[0]).name
            noop = event == "os.remove" and not os.path.lexists(arguments[0])
            if not noop and (".py" not in name or f"{MODEL}.py" in name) and next(changes) == moment:
                strike()

    sys.addaudithook(audit)


class Replacement:
    """An export that changes the weights, the adapters, the config and the weight files' names all at once."""

    def __init__(self, folder, shard_size):
        self.original, self.shard_size = folder, shard_size
        self.teacher, self.spec = find_teacher(folder), read_spec(folder).keeping({1: (0,)})
        self.mixers, self.adapters = new_mixers(self.teacher, self.spec, seed=1), adapted(folder)[1]
        (folder / "evaluation.json").write_text("{}")
        (folder / "notes.txt").write_text("mine")
        done = self.copy("done")
        self(done)
        self.models = {"old": (logits(folder, 40), contents(folder)), "new": (logits(done, 40), contents(done))}

    def __call__(self, folder):
        export(folder, self.teacher, self.spec, self.mixers, self.adapters, self.shard_size)

    def copy(self, name):
        return shutil.copytree(self.original, self.original.with_name(name))

    def survivor(self, folder):
        """Which model the folder loads as. The next command must leave exactly that model's files."""
        found = logits(folder, 40)
        (name,) = [name for name, (expected, _) in self.models.items() if torch.equal(found, expected)]
        pointing = b"transformers_weights" in (folder / "config.json").read_bytes()
        with writing(folder):
            pass
        # Just before the switch the new model is already whole, and the next command moves it in.
        files = contents(folder)
        expected = self.models["new" if "adapters/adapter_config.json" in files else name][1]
        assert not {path for path, _ in files.items() ^ expected.items()}
        return f"{name}, moving in" if pointing else name


@pytest.mark.parametrize(
    ("strike", "sizes", "stride"),
    [
        (kill, ("1GB", "300KB"), 3),
        (fill_disk, ("300KB", "1GB"), 7),
        *(
            pytest.param(strike, sizes, 1, marks=pytest.mark.slow)
            for strike in (kill, fill_disk)
            for sizes in itertools.product(("1GB", "300KB"), repeat=2)
        ),
    ],
)
def test_the_folder_loads_as_the_old_model_or_the_new_at_every_moment(strike, sizes, stride, llama, tmp_path):
    replacement = Replacement(swap_tiny(llama, tmp_path / "old", max_shard_size=sizes[0]), sizes[1])
    assert "evaluation.json" not in replacement.models["new"][1]
    assert "notes.txt" in replacement.models["new"][1]
    survivors = []
    for moment in itertools.count(0, stride):
        folder = replacement.copy(f"struck-{moment}")
        status = in_child(lambda: (strike_at(moment, folder, strike), replacement(folder)))  # noqa: B023
        assert status in (0, -signal.SIGKILL if strike is kill else errno.ENOSPC)
        survivors.append(replacement.survivor(folder))
        if status == 0 and moment > 40:
            break
    assert survivors[0] == "old"
    assert set(survivors) == {"old", "new, moving in", "new"}


def test_a_write_that_the_system_cuts_short_leaves_the_old_model(student):
    replacement = Replacement(student, "1GB")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        replacement(student)

    assert in_child(limited) == errno.EFBIG
    assert contents(student) == replacement.models["old"][1]


def test_a_file_system_without_hard_links(student, monkeypatch):
    replacement = Replacement(student, "300KB")

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    replacement(student)
    assert contents(student) == replacement.models["new"][1]


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_swap_is_repeated_by_the_same_command(stride, llama, student, tmp_path):
    for moment in itertools.count(stride // 2, stride):
        folder = tmp_path / f"struck-{moment}"
        if in_child(lambda: (strike_at(moment, folder, kill), swap_tiny(llama, folder))) == 0:  # noqa: B023
            break
        assert contents(swap_tiny(llama, folder)) == contents(student)
    assert moment > 30


def test_a_killed_overwrite_leaves_the_old_model_or_the_new(llama, student, tmp_path):
    expected = [logits(student, 40), logits(swap_tiny(llama, tmp_path / "new", to="loglinear"), 40)]
    survivors = []
    for moment in (10, 35):
        folder = shutil.copytree(student, tmp_path / f"struck-{moment}")
        struck = lambda: (strike_at(moment, folder, kill), swap_tiny(llama, folder, to="loglinear", overwrite=True))  # noqa: B023, E731
        assert in_child(struck) == -signal.SIGKILL
        survivors.append(logits(folder, 40))
    torch.testing.assert_close(survivors, expected, rtol=0, atol=0)
