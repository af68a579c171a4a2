"""Quantised checkpoints and peft adapters as teachers. Each must read as the model that its own library computes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from linconvert.common.errors import UserError
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.load import load_student, load_teacher
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.distill.run import distill
from support.hub import running_hub
from support.runs import write_text
from support.students import assert_same, random_ids
from support.tiny import SHAPE, VOCABULARY, make_teacher, make_tokenizer, save_teacher

CPU = torch.device("cpu")
GROUP = 32


def requantise(folder, settings, encode):
    """Stores each projection as `encode` says, with the parts in two files. Returns the weights that they stand for."""
    weights, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            parts, weights[name] = encode(weight)
            stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        else:
            stored[name] = weight
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    declare(folder, settings)
    return weights


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def words(values, bits, order=slice(None)):
    """Packs the last dimension's unsigned values into int32 words, lowest bits first."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def grouped(weight, bits, shuffled=False):
    """Unsigned values [out, in], zero points and scales [out, groups], each column's group, and what they decode to."""
    columns = torch.arange(weight.shape[1])
    groups = (columns * 7 % len(columns) if shuffled else columns) // GROUP
    scales = (0.5 + torch.rand(len(weight), len(columns) // GROUP)).div(2**bits).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape)
    values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return values, zeros, scales, groups, (values - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits, offset):
    def encode(weight):
        values, zeros, scales, groups, decoded = grouped(weight, bits, shuffled=True)
        packed = {"qweight": words(values, bits).T, "qzeros": words(zeros.T - offset, bits)}
        return packed | {"scales": scales.T, "g_idx": groups.int()}, decoded

    return encode


def awq(weight):
    (values, zeros, scales, _, decoded), order = grouped(weight, 4), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(values.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, decoded


def reordered_groups(weight):
    values, zeros, scales, groups, decoded = grouped(weight, 4, shuffled=True)
    parts = {"packed": words(values, 4), "zero_point": words(zeros.T, 4).T, "scale": scales, "g_idx": groups.int()}
    return {f"weight_{name}": part for name, part in (parts | {"shape": torch.tensor(weight.shape)}).items()}, decoded


def fp8(scale_name, block):
    def encode(weight):
        rows, columns = (torch.arange(n) // (size or n) for n, size in zip(weight.shape, block, strict=True))
        scales = 0.01 + 0.01 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1)
        values = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        parts = {"weight": values, scale_name: scales if any(block) else scales[0, 0], "input_scale": torch.ones(())}
        return parts, values.float() * scales[rows][:, columns]

    return encode


FORMATS = {
    "gptq": ({"quant_method": "gptq", "bits": 4, "desc_act": True}, gptq(4, 1)),
    "gptq v2": ({"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"}, gptq(8, 0)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "groups out of order": ({"quant_method": "compressed-tensors"}, reordered_groups),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [64, 64]}, fp8("weight_scale_inv", (64, 64))),
    "fp8 tensors": ({"quant_method": "fp8"}, fp8("weight_scale", (0, 0))),
    "fp8 rows": ({"quant_method": "fbgemm_fp8"}, fp8("weight_scale", (1, 0))),
}


def assert_reads_as(folder, expected, tolerance=1e-6):
    teacher = Checkpoint(folder)
    assert teacher.layouts
    for name in teacher.layouts:
        assert_same(teacher.read(name), expected[name].float(), tolerance)


def assert_converts(teacher, model, out, train=False):
    """The teacher gives `model`'s logits, and so does its student until a token leaves the window."""
    ids = random_ids(1, SHAPE["sinks"] + SHAPE["window"])
    recipe = Recipe(str(teacher), **SHAPE, tokens=128, step_tokens=64, seq_len=64, device="cpu")
    student = swap(recipe, out)
    assert "quantization_config" not in (student / "config.json").read_text()
    for loaded in (load_teacher(Checkpoint(teacher), CPU, torch.float32), load_student(student, CPU, torch.float32)):
        assert_same(loaded(ids).logits, model(ids).logits, 1e-4)
    if train:
        distill(student, Recipe(**vars(recipe) | {"data": (str(write_text(out.parent / "text.jsonl")),)}), report=False)
        assert (student / "adapters").is_dir()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_reads_as_the_weights_that_it_encodes(name, tmp_path):
    if "fp8" not in name:
        pytest.importorskip("compressed_tensors")
    folder = save_teacher("llama", tmp_path / "teacher")
    assert_reads_as(folder, requantise(folder, *FORMATS[name]))


def test_quantised_experts_are_fused_and_converted(tmp_path):
    folder = save_teacher("qwen3_moe", tmp_path / "teacher")
    plain = save_teacher("qwen3_moe", tmp_path / "plain")
    save_file(requantise(folder, *FORMATS["fp8 blocks"]), plain / "model.safetensors")
    assert_converts(folder, AutoModelForCausalLM.from_pretrained(plain), tmp_path / "student", train=True)


@pytest.mark.parametrize(
    ("family", "name", "scale", "block"),
    [("qwen3_vl_moe", "fp8 blocks", "scale_inv", (64, 64)), ("llama4", "fp8 rows", "scale", (0, 1))],
)
def test_experts_that_are_stacked_in_one_fp8_weight(family, name, scale, block, tmp_path):
    folder = save_teacher(family, tmp_path / "teacher")
    plain = save_teacher(family, tmp_path / "plain")
    weights, stored, encode = load_file(plain / "model.safetensors"), {}, fp8("scale", block)
    for key in [key for key, weight in weights.items() if ".experts." in key and weight.dim() == 3]:
        parts, decoded = zip(*map(encode, weights[key]), strict=True)
        weights[key] = torch.stack(decoded)
        stored[key], stored[f"{key}_{scale}"] = (torch.stack([x[part] for x in parts]) for part in ("weight", "scale"))
    assert stored
    save_file(weights, plain / "model.safetensors")
    save_file(weights | stored, folder / "model.safetensors")
    declare(folder, FORMATS[name][0])
    assert_reads_as(folder, AutoModelForImageTextToText.from_pretrained(plain).state_dict())


@pytest.mark.parametrize("text_only", [False, True])
def test_llama_4s_experts_stored_one_by_one(text_only, tmp_path):
    folder = save_teacher("llama4", tmp_path / "teacher")
    weights, plain = load_file(folder / "model.safetensors"), Checkpoint(folder, text_only=text_only)
    expected = {name: plain.read(name).clone() for name in plain.layouts}
    for key in [key for key in weights if ".experts." in key]:
        stem, _, name = key.rpartition(".")
        names = ("down",) if name == "down_proj" else ("gate", "up")
        for i, expert in enumerate(weights.pop(key)):
            for name, weight in zip(names, expert.T.chunk(len(names)), strict=True):
                weights[f"{stem}.{i}.{name}_proj.weight"] = weight.contiguous() / 2
                weights[f"{stem}.{i}.{name}_proj.weight_scale"] = torch.tensor(2.0)
    save_file({key: weight.clone() for key, weight in weights.items()}, folder / "model.safetensors")
    declare(folder, {"quant_method": "fp8"})
    teacher = Checkpoint(folder, text_only=text_only)
    assert all(torch.equal(teacher.read(name), weight) for name, weight in expected.items())


def test_gpt_oss_in_mxfp4_converts_as_transformers_dequantises_it(tmp_path):
    from transformers import Mxfp4Config

    folder = save_teacher("gpt_oss", tmp_path / "teacher")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    declare(folder, {"quant_method": "mxfp4"})
    plain = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True))
    assert_converts(folder, plain.float(), tmp_path / "student")


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "FP8_DYNAMIC", "W8A8"])
def test_compressed_tensors_reads_as_transformers_decompresses_it(preset, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import CompressedTensorsConfig

    model = make_teacher("llama", hidden_size=128, intermediate_size=128)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, tensor in model.state_dict().items():
        if name.endswith(("weight_scale", "weight_zero_point")):
            tensor.copy_(0.02 + 0.01 * torch.rand(tensor.shape) if "scale" in name else "ASYM" in preset)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True))
    assert_reads_as(tmp_path, plain.state_dict())


@pytest.mark.parametrize(
    "settings",
    [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}],
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bitsandbytes_reads_as_the_original_to_its_precision(family, settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(**settings), "device_map": "cpu", "dtype": torch.float32}
    original = save_teacher(family, tmp_path / "original")
    AutoModelForCausalLM.from_pretrained(original, **options).save_pretrained(tmp_path / "teacher")
    assert_reads_as(
        tmp_path / "teacher", make_teacher(family).state_dict(), 0.005 if "load_in_8bit" in settings else 0.1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq"}, "quantised with hqq, and linconvert reads fp8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotates its weights"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "laid out for one kernel"),
        ({"quant_method": "gptq", "bits": 8}, r"has shape|cannot be dequantised"),
    ],
)
def test_what_cannot_be_decoded_is_refused(settings, message, tmp_path):
    pytest.importorskip("compressed_tensors")
    requantise(folder := save_teacher("llama", tmp_path / "teacher"), settings, gptq(4, 1))
    with pytest.raises(UserError, match=message):
        swap(Recipe(str(folder), **SHAPE), tmp_path / "student")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    declare(save_teacher("llama", tmp_path), {"quant_method": "bitsandbytes"})
    monkeypatch.setattr("linconvert.convert.quantized.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        Checkpoint(tmp_path)


def save_adapter(base, folder, kind="LoraConfig", added_tokens=0, **settings):
    """Returns the base model with the adapter on it."""
    import peft

    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(VOCABULARY + added_tokens, mean_resizing=False)
    model = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=bool(added_tokens))
    return model.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_dora": True, "use_rslora": True},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [40, 41]},
        {"added_tokens": 8},
        {"kind": "IA3Config"},
    ],
    ids=str,
)
def test_an_adapter_is_merged_onto_its_base(settings, tmp_path):
    model = save_adapter(save_teacher("llama", tmp_path / "base"), tmp_path / "adapter", **settings)
    assert_converts(tmp_path / "adapter", model, tmp_path / "student", train="use_dora" in settings)


def test_an_adapter_on_the_hub_brings_its_own_chat_template(tmp_path):
    with running_hub(tmp_path / "home") as hub:
        hub.publish("someone/base", save_teacher("llama", tmp_path / "base"))
        model, tokenizer = save_adapter("someone/base", tmp_path / "adapter"), make_tokenizer()
        tokenizer.chat_template = "{{ messages[0].content }}!"
        tokenizer.save_pretrained(tmp_path / "adapter")
        hub.publish("someone/adapter", tmp_path / "adapter")
        assert_converts("someone/adapter", model, tmp_path / "student")
    assert (tmp_path / "student/chat_template.jinja").read_text() == tokenizer.chat_template


def test_an_adapter_that_does_not_fit_its_base_is_refused(tmp_path):
    save_adapter(base := save_teacher("llama", tmp_path / "base"), adapter := tmp_path / "adapter")
    save_teacher("llama", base, num_hidden_layers=1)
    with pytest.raises(UserError, match=r"cannot be merged onto base.*layers\.1"):
        swap(Recipe(str(adapter), **SHAPE), tmp_path / "student")
    base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="whose base cannot be read"):
        Checkpoint(adapter)


def test_gguf_is_named_as_such(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with running_hub(tmp_path / "home") as hub:
        hub.publish("someone/model-GGUF", folder)
        for name in (folder, folder / "model-Q4_K_M.gguf", "someone/model-GGUF"):
            with pytest.raises(UserError, match="GGUF format"):
                Checkpoint(name)
    make_teacher("llama").config.save_pretrained(folder)
    with pytest.raises(UserError, match="GGUF format"):
        swap(Recipe(str(folder), **SHAPE), tmp_path / "student")
