"""The student under the libraries that people put around a Llama."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import BitsAndBytesConfig, DataCollatorWithFlattening, Trainer, TrainingArguments

from support.numerics import assert_close
from support.students import CASES, VARIANTS, assert_same, make_student, padded, random_ids, save_student

EITHER = pytest.mark.parametrize("variant", ["gated", "loglinear-kept"])


def mixer_weights(model):
    weights = {name: weight for name, weight in model.named_parameters() if ".mixer." in name}
    assert weights
    return weights


@pytest.mark.parametrize(("family", "variant"), CASES)
def test_gradient_checkpointing_gives_the_same_gradients(family, variant):
    student = make_student(family, variant).train()
    ids, mask = padded([random_ids(1, length)[0] for length in (30, 17)], "right")

    def gradients():
        torch.manual_seed(0)
        student.zero_grad()
        student(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        return {name: weight.grad.clone() for name, weight in student.named_parameters() if weight.grad is not None}

    plain = gradients()
    student.gradient_checkpointing_enable()
    assert_same(gradients(), plain)
    assert any(".mixer." in name and gradient.any() for name, gradient in plain.items())


@pytest.mark.parametrize(("variant", "lora"), [(variant, i in (0, 3)) for i, variant in enumerate(VARIANTS)])
def test_the_trainer_lowers_the_loss_on_packed_documents(variant, lora, tmp_path):
    model = make_student("llama", variant)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=32))
    ids = random_ids(2, 24)
    before = model(ids, labels=ids).loss.item()
    arguments = TrainingArguments(
        tmp_path, max_steps=4, learning_rate=5e-3, gradient_checkpointing=True, use_cpu=True, save_strategy="no"
    )
    documents = [{"input_ids": row} for row in ids.tolist()]
    Trainer(model, arguments, DataCollatorWithFlattening(), documents).train()

    assert model.eval()(ids, labels=ids).loss.item() < before - 0.1
    if lora:
        written = model.generate(ids, max_new_tokens=4)
        assert torch.equal(model.merge_and_unload().generate(ids, max_new_tokens=4), written)


@pytest.mark.parametrize("family", ["llama", "olmo2"], ids=["known to peft", "unknown to peft"])
def test_ia3_has_default_targets(family):
    model, ids = get_peft_model(make_student(family), IA3Config(task_type="CAUSAL_LM")), random_ids(1, 20)
    model(ids, labels=ids).loss.backward()
    trained = {name.split(".")[-3] for name, w in model.named_parameters() if w.requires_grad and w.grad.any()}
    assert trained == {"k_proj", "v_proj", "down_proj"}


def test_lora_finds_the_projections_of_a_mixer_that_has_its_own():
    model, ids = get_peft_model(make_student("llama", "delta"), LoraConfig()), random_ids(1, 20)
    model(ids, labels=ids).loss.backward()
    assert model.base_model.model.model.layers[0].self_attn.mixer.out_proj.lora_B.default.weight.grad.any()


def test_lora_leaves_a_vision_tower_alone():
    model = get_peft_model(make_student("gemma3"), LoraConfig())
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert len(trained) == 2 * 4 * 2
    assert all(".language_model." in name for name in trained)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fsdp_fine_tunes_a_bfloat16_load(mesh, tmp_path):
    student, ids = make_student("llama", "gated-kept"), random_ids(1, 30)
    folder = save_student(student, tmp_path)
    model = type(student).from_pretrained(folder, dtype=torch.bfloat16).train()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0] - 0.05
    assert any(w.grad is not None and w.grad.full_tensor().any() for w in mixer_weights(model).values())

    exact = type(student).from_pretrained(folder, dtype=torch.bfloat16, float32_mixers=True)
    assert_same(mixer_weights(exact), mixer_weights(student), tolerance=0)


@pytest.mark.parametrize("variant", ["gated", "loglinear-kept", "gated-4bit"])
@torch.no_grad()
def test_offloaded_weights_give_the_same_text(variant, tmp_path):
    student, ids = make_student("llama", variant), random_ids(2, 20)
    folder = save_student(student, tmp_path / "model")
    limit = sum(weight.nbytes for weight in student.parameters()) * 3 // 4
    options = {"device_map": "auto", "max_memory": {"cpu": limit}, "offload_folder": tmp_path / "offloaded"}
    loaded = type(student).from_pretrained(folder, **options)
    assert any(weight.is_meta for weight in mixer_weights(loaded).values())
    assert_same(loaded(ids).logits, student(ids).logits)
    assert torch.equal(loaded.generate(ids, max_new_tokens=5), student.generate(ids, max_new_tokens=5))
    assert not any(weight.is_inference() for weight in loaded.parameters())


@EITHER
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_mixers_load_in_float32_whatever_the_models_dtype(variant, dtype, tmp_path):
    student, ids = make_student("llama", variant, hold=0), random_ids(1, 24)
    narrow = type(student).from_pretrained(save_student(student, tmp_path / "wide"), dtype=dtype)
    narrow.save_pretrained(tmp_path / "narrow")
    loaded = type(student).from_pretrained(tmp_path / "narrow", dtype="auto")
    assert loaded.dtype == dtype
    assert_same(mixer_weights(loaded), mixer_weights(student), tolerance=0)

    expected = student(ids).logits
    with torch.autocast("cpu", dtype):
        assert_close("autocast", student(ids).logits, expected, 0.05)
    for model in (loaded, student.to(dtype)):
        assert_close("logits", model(ids).logits, expected, 0.05)
        assert model.generate(ids, min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


@EITHER
@torch.no_grad()
def test_8_bit_quantisation_leaves_the_mixers_alone(variant, tmp_path):
    pytest.importorskip("bitsandbytes")
    student, ids = make_student("llama", variant, hold=0), random_ids(1, 24)
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    loaded = type(student).from_pretrained(save_student(student, tmp_path), **options)
    assert loaded.model.layers[0].self_attn.q_proj.weight.dtype == torch.int8
    assert_same(mixer_weights(loaded), mixer_weights(student), tolerance=0)
    assert_close("logits", loaded(ids).logits, student(ids).logits, 0.1)
    assert loaded.generate(ids, min_new_tokens=3, max_new_tokens=3).shape == (1, 27)


def test_a_missing_mixer_weight_is_an_error(tmp_path):
    student = make_student()
    weights = load_file(save_student(student, tmp_path) / "model.safetensors")
    del weights[name := next(iter(mixer_weights(student)))]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        type(student).from_pretrained(tmp_path)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_runs_on_its_own_weights(clone):
    student, ids = make_student("llama", "gated-kept"), random_ids(1, 24)
    expected, twin = student(ids).logits, clone(student)
    for weight in student.parameters():
        weight.zero_()
    assert_same(twin(ids).logits, expected)


def test_experts_run_as_they_do_in_the_teacher(tmp_path):
    student = make_student("mixtral")
    loaded = type(student).from_pretrained(save_student(student, tmp_path))
    assert loaded.config._experts_implementation != "eager"
