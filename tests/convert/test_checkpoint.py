import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from linconvert.common.errors import UserError
from linconvert.convert import load
from linconvert.convert.blocks import Blocks
from linconvert.convert.checkpoint import Checkpoint, empty_model
from linconvert.convert.integrity import teacher_mismatch
from linconvert.convert.recipe import parse_size
from linconvert.convert.shards import Layout, write_weights
from support.converting import CPU, edit_json, linconvert, logits, swap_tiny
from support.tiny import make_teacher, save_teacher


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def to_pickles(folder, shards=1, **options):
    weights = make_teacher("llama").state_dict()
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{i % shards}.bin" if shards > 1 else "pytorch_model.bin" for i, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(
    ("family", "stored_key"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.2.w3.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.10.up_proj.weight"),
        ("gpt_neox", "embed_out.weight"),
    ],
)
def test_renamed_and_fused_weights_are_exported_under_the_models_own_names(family, stored_key, tmp_path):
    # With more than ten experts, alphabetical order is the wrong one.
    config = {"num_experts": 11} if family == "qwen3_moe" else {}
    folder = save_teacher(family, tmp_path / "teacher", max_shard_size="100KB", **config)
    assert stored_key in json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]

    exported = load_file(swap_tiny(folder, tmp_path / "out") / "model.safetensors")

    expected = make_teacher(family, **config).state_dict()
    torch.testing.assert_close({n: t for n, t in exported.items() if ".mixer." not in n}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"shards": 3}, {"_use_new_zipfile_serialization": False}])
def test_pickles_give_the_same_export_as_safetensors(options, teacher, student, tmp_path):
    to_pickles(teacher, **options)
    out = swap_tiny(teacher, tmp_path / "out")
    assert (out / "model.safetensors").read_bytes() == (student / "model.safetensors").read_bytes()
    assert "lm_head.weight" not in load_file(out / "model.safetensors")
    loaded = load.load_teacher(load.find_teacher(student, str(teacher)), CPU, torch.float32)
    torch.testing.assert_close(logits(loaded), logits(out))


def test_weights_without_the_base_prefix_and_with_old_buffers(tmp_path):
    folder = save_teacher("gpt2", tmp_path / "teacher")
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.1.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool)}
    rewrite(folder, lambda weights: {n.removeprefix("transformer."): t for n, t in weights.items()} | buffers)
    torch.testing.assert_close(logits(swap_tiny(folder, tmp_path / "out")), logits(make_teacher("gpt2")))


def test_a_tied_weight_stored_as_the_head(teacher, llama):
    rewrite(teacher, lambda weights: {n.replace("model.embed_tokens", "lm_head"): t for n, t in weights.items()})
    assert Checkpoint(teacher).fingerprint == Checkpoint(llama).fingerprint


def test_a_head_that_differs_stays_untied_as_in_transformers(teacher, llama, tmp_path):
    rewrite(teacher, lambda weights: weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]})
    out = swap_tiny(teacher, tmp_path / "out")
    torch.testing.assert_close(logits(out), -logits(make_teacher("llama")))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert teacher_mismatch(out, Checkpoint(teacher)) is None


def test_the_export_keeps_the_stored_dtype_and_the_shard_size(tmp_path):
    folder = save_teacher("llama", tmp_path / "teacher", dtype=torch.bfloat16)
    out = swap_tiny(folder, tmp_path / "out", max_shard_size="80KB")
    shards = [load_file(path) for path in out.glob("model-*-of-*.safetensors")]
    assert len(shards) > 2
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 80_000 for shard in shards)
    dtypes = {(".mixer." in name, tensor.dtype) for shard in shards for name, tensor in shard.items()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    torch.testing.assert_close(logits(out), logits(make_teacher("llama").bfloat16().float()), atol=1e-2, rtol=0)


def test_safetensors_reads_what_our_writer_wrote(tmp_path):
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(4, 5).T,
        "scalar": torch.tensor(2.0, dtype=torch.float64),
        "empty": torch.empty(0, 4),
        'na"me\u00e9': torch.randn(7).half(),
    }
    write_weights(tmp_path, {name: Layout.of(tensor) for name, tensor in tensors.items()}, tensors.get, 10**6)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("text", "size"), [("5GB", 5 * 10**9), ("1.5 mib", 3 * 2**19), ("2G", 2 * 10**9)])
def test_sizes(text, size):
    assert parse_size(text) == size


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_cannot_run_code(teacher, tmp_path):
    (teacher / "model.safetensors").unlink()
    torch.save({"weight": _Touch(tmp_path / "ran")}, teacher / "pytorch_model.bin")
    with pytest.raises(UserError, match="not a pickle of weights alone"):
        swap_tiny(teacher, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["../w.safetensors", "a/../../w.safetensors", "..\\w.safetensors", "{}/w.safetensors"])
@pytest.mark.parametrize("named_in", ["index", "config"])
def test_shard_names_cannot_leave_their_folder(name, named_in, teacher, tmp_path):
    (teacher / "model.safetensors").rename(tmp_path / "w.safetensors")
    if named_in == "index":
        index = {"weight_map": {"lm_head.weight": name.format(tmp_path)}}
        (teacher / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        edit_json(teacher / "config.json", transformers_weights=name.format(tmp_path))
    with pytest.raises(UserError, match="outside its folder"):
        swap_tiny(teacher, tmp_path / "out")


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


NORM = "model.norm.weight"
DAMAGE = {
    "damaged or incomplete": lambda folder: _truncate(folder / "model.safetensors"),
    r"\.bin is damaged": lambda folder: (to_pickles(folder), _truncate(folder / "pytorch_model.bin")),
    "lacks part-1.bin": lambda folder: (to_pickles(folder, 2), (folder / "part-1.bin").unlink()),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/"),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    f"no floating-point {NORM}": lambda folder: rewrite(folder, lambda w: w | {NORM: w[NORM].to(torch.int8)}),
    r"has shape \(96, 64\)": lambda folder: edit_json(folder / "config.json", intermediate_size=100),
    "NaN or infinity": lambda folder: rewrite(folder, lambda w: w | {NORM: w[NORM] * torch.nan}),
    "not valid JSON": lambda folder: _truncate(folder / "config.json"),
    "transformers rejects": lambda folder: edit_json(folder / "config.json", hidden_size="wide"),
    "no tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "peft adapter": lambda folder: (folder / "adapter_config.json").write_text("{}"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_teacher_is_refused_and_leaves_nothing(message, teacher, tmp_path):
    DAMAGE[message](teacher)
    with pytest.raises(UserError, match=message):
        swap_tiny(teacher, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_expert_is_refused(tmp_path):
    folder = save_teacher("mixtral", tmp_path / "teacher")
    rewrite(folder, lambda weights: {name: t for name, t in weights.items() if "1.w1" not in name})
    with pytest.raises(UserError, match=r"pieces of .*gate_up_proj"):
        swap_tiny(folder, tmp_path / "out")


def _resident(model):
    return [name for name, weight in model.named_parameters() if not weight.is_meta]


def test_blocks_hold_only_what_is_filled(llama):
    checkpoint = Checkpoint(llama)
    blocks = Blocks(checkpoint, empty_model(checkpoint.config, torch.float32), CPU)
    with blocks.filled(blocks.model.model.layers[1]):
        assert _resident(blocks.model) == [name for name in checkpoint.layouts if ".layers.1." in name]
    assert not _resident(blocks.model)
    with blocks.filled(blocks.model):
        assert blocks.model.lm_head.weight is blocks.model.model.embed_tokens.weight
        torch.testing.assert_close(logits(blocks.model), logits(make_teacher("llama")))


def test_streaming_holds_one_map_at_a_time(llama):
    checkpoint = Checkpoint(llama)
    model, ids, seen = empty_model(checkpoint.config, torch.float32), torch.tensor([[5, 9, 5, 0]]), []
    with Blocks(checkpoint, model, CPU).streaming():
        up = model.model.layers[1].mlp.up_proj
        up.register_forward_pre_hook(lambda *_: seen.extend(map(model.get_parameter, _resident(model))))
        torch.testing.assert_close(model(ids).logits, make_teacher("llama")(ids).logits)
    assert [tuple(weight.shape) for weight in seen] == [(3, 64), (96, 64)]
    assert not _resident(model)


def test_what_does_not_fit_is_offloaded(student, monkeypatch):
    chat = ("chat", student, "--prompt", "Hello", "--max-new-tokens", 4, "--device", "cpu")
    expected, answer = logits(student, 40), linconvert(*chat).stdout
    monkeypatch.setattr(load, "free_memory", lambda device: 300_000)
    model = load.load_student(student, CPU, torch.float32)
    assert "disk" in model.hf_device_map.values()
    torch.testing.assert_close(logits(model, 40), expected)
    assert linconvert(*chat).stdout == answer


def test_a_teacher_must_be_the_same_model(teacher, tmp_path):
    out = swap_tiny(teacher, tmp_path / "out")
    moved = teacher.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="is not here"):
        load.find_teacher(out)
    assert load.find_teacher(out, str(moved)).source.folder == moved
    for other in (save_teacher("llama", tmp_path / "other", seed=1), out):
        with pytest.raises(UserError, match="has other weights"):
            load.find_teacher(out, str(other))
    edit_json(moved / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    with pytest.raises(UserError, match="rope_parameters"):
        load.find_teacher(out, str(moved))


def test_a_model_is_loaded_without_the_hubs_kernels(tmp_path):
    """The newest transformers, which `make test-newest` runs, takes them by default."""
    assert not Checkpoint(save_teacher("llama", tmp_path / "teacher")).load(torch.float32).use_kernels
