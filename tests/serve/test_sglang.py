"""Tiny models in real SGLang servers, on a GPU if there is one, against transformers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file, save_file

from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from support.hub import running_hub
from support.students import RECURRENT_VARIANTS, make_student, random_ids, save_student
from support.tiny import FAMILIES, GEMMA4_EXPERTS, SHAPE, make_teacher, make_tokenizer, save_teacher

if not find_spec("sglang"):
    pytest.skip("needs SGLang: run `make test-sglang`", allow_module_level=True)

from support import serving
from support.sglang_server import PREEMPT, sglang_server

ON_GPU = torch.cuda.is_available()
SERVED = [family for family in FAMILIES if not family.startswith("llama4")]
# Prompts span several chunks, and replies pass a checkpoint of the prefix cache.
FLAGS = "--chunked-prefill-size 160 --mamba-track-interval 64 --max-mamba-cache-size 30 --max-total-tokens 4096"
FLAGS += f" --mem-fraction-static 0.9 --dtype {'float16' if ON_GPU else 'float32'}"
# SGLang's own models lack these options of the tiny teachers.
PLAIN = {
    "phi": {"num_key_value_heads": 4, "qk_layernorm": False, "intermediate_size": 256},
    "olmoe": {"num_key_value_heads": 4},
    # Its kernel for this cap does not run on a CPU.
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"} | ({} if ON_GPU else {"final_logit_softcapping": None}),
    **dict.fromkeys(("gemma4_text", "gemma4"), {} if ON_GPU else {"final_logit_softcapping": None}),
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "olmo": {"num_key_value_heads": 4},
}


def assert_matches(model, replies):
    found = torch.cat(serving.errors(model, replies))
    print(f"{len(found)} tokens: mean error {found.mean():.2g}, largest {found.max():.2g}")
    # In half precision, held tokens whose scores nearly tie can swap.
    assert found.mean() < 1e-2 if ON_GPU else found.max() < 1e-3


def check(model, server):
    """Requests at once, then one that continues a prompt and one that continues a reply, both from the prefix cache."""
    text = random_ids(1, 400)[0].tolist()
    requests = [(text[:200], 3), (text[300:360], 8), (text[399:], 10), (text[250:378], 2)]
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: serving.complete(server.ready(), *request), requests))
    replies.append(serving.complete(server, replies[1].prompt + replies[1].tokens + text[:5], 2))
    replies.append(serving.complete(server, text[250:390], 2))
    assert_matches(model, replies)
    assert replies[-2].cached_tokens == 64 and replies[-1].cached_tokens >= 64


def refusal(folder, flags=""):
    with sglang_server(folder, folder / "log", f"{FLAGS} {flags}") as server, pytest.raises(RuntimeError) as stopped:
        server.ready()
    return str(stopped.value)


@pytest.mark.parametrize(
    ("family", "variant"), list(zip(SERVED, cycle(["gated-kept", "loglinear", "gated", "loglinear-kept"])))
)
def test_every_family(family, variant, tmp_path):
    student = make_student(variant=variant, teacher=make_teacher(family, **PLAIN.get(family, {})))
    if family == "phi":  # SGLang leaves this bias out, for teachers too.
        student.lm_head.bias.data.zero_()
    with sglang_server(save_student(student, tmp_path), tmp_path / "log", FLAGS) as server:
        check(student, server)


@pytest.mark.parametrize("kind", ["gated", "loglinear", *RECURRENT_VARIANTS])
def test_every_kind_with_a_kept_layer_beyond_the_teachers_context(kind, tmp_path):
    teacher = make_teacher("llama", num_hidden_layers=3, max_position_embeddings=48)
    student = make_student(variant=kind, teacher=teacher, keep_layers=[1])
    folder, flags = save_student(student, tmp_path), f"{FLAGS} --context-length 512"
    (folder / "modeling_student.py").write_text("raise SystemExit('the remote code ran')\n")
    with sglang_server(folder, tmp_path / "log", flags, SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN="1") as server:
        check(student, server)


@pytest.mark.parametrize(
    ("family", "variant", "config", "fields"),
    [
        ("llama", "gated", {}, {"holds": {0: (30, 2), 1: (1, 5)}, "hold_bits": 4}),
        ("llama", "loglinear-kept", {}, {"holds": {0: (9, 2)}, "hold_bits": 8}),
        ("llama", "gated", {}, {"state": False}),
        ("qwen3_5_text", "mamba2", {}, {"keep_layers": [2]}),
        ("gemma4_text", "gated", PLAIN["gemma4_text"] | GEMMA4_EXPERTS, {}),
        ("gemma4_text", "gated", PLAIN["gemma4_text"] | {"global_head_dim": 512}, {}),
    ],
)
def test_budgets_and_other_shapes(family, variant, config, fields, tmp_path):
    student = make_student(variant=variant, teacher=make_teacher(family, **config), **fields)
    with sglang_server(save_student(student, tmp_path), tmp_path / "log", FLAGS) as server:
        check(student, server)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl_moe", "qwen3_5_moe"])
def test_the_weights_of_a_real_export_are_loaded(family, tmp_path):
    # `swap` and `save_pretrained` may name weights and lay out experts differently.
    recipe = Recipe(str(save_teacher(family, tmp_path / "teacher")), **SHAPE, hold_bits=16)
    folder = swap(recipe, tmp_path / "student")
    with sglang_server(folder, tmp_path / "log", FLAGS) as server:
        reply = serving.complete(server.ready(), random_ids(1, 60)[0].tolist(), 4)
    assert_matches(load_student(folder, torch.device("cpu"), torch.float32), [reply])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--disable-radix-cache --enable-mixed-chunk",
        "--mamba-radix-cache-strategy no_buffer --disable-overlap-schedule --disable-decode-cuda-graph",
        "--mamba-radix-cache-strategy extra_buffer_lazy --page-size 16 --enable-mixed-chunk",
    ],
)
def test_preempted_requests_and_shared_prefixes_under_each_scheduler(flags, tmp_path):
    student, text = make_student(variant="gated-kept"), random_ids(1, 400)[0].tolist()
    with sglang_server(save_student(student, tmp_path), tmp_path / "log", f"{FLAGS} {flags}", **PREEMPT) as server:
        server.ready()
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda i: serving.complete(server, text[i : i + 50], 45), range(200, 204)))
        # The second shows SGLang where the prompts part, and leaves a checkpoint there for the third.
        replies += [serving.complete(server, text[:140] + text[i : i + 70], 2) for i in range(300, 303)]
    assert_matches(student, replies)
    assert "#retracted_reqs" in server.log.read_text()
    assert replies[-1].cached_tokens == 128 or "--disable" in flags


def test_a_model_on_the_hub_chats_and_streams_as_in_transformers(tmp_path):
    student, tokenizer, messages = (
        make_student(),
        make_tokenizer(),
        [{"role": "user", "content": "Who are you, and why?"}],
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    with running_hub(tmp_path / "hub") as hub:
        hub.publish("someone/tiny", save_student(student, tmp_path / "model"))
        with sglang_server("someone/tiny", tmp_path / "log", f"{FLAGS} --trust-remote-code") as server:
            request = {"model": server.ready().model, "messages": messages, "temperature": 0, "max_tokens": 4}
            reply = server.client.chat.completions.create(**request)
            chunks = list(server.client.chat.completions.create(**request, stream=True))
    written = student.generate(**prompt, max_new_tokens=4, do_sample=False)[0, length:]
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert reply.usage.prompt_tokens == length
    assert reply.choices[0].message.content == streamed == tokenizer.decode(written, skip_special_tokens=True)


def test_other_models_are_served_as_before(tmp_path):
    teacher = make_teacher("llama")
    teacher.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    flags = f"{FLAGS} --disable-prefill-cuda-graph --attention-backend {'triton' if ON_GPU else 'torch_native'}"
    with sglang_server(tmp_path, tmp_path / "log", flags) as server:
        assert_matches(teacher, [serving.complete(server.ready(), random_ids(1, 30)[0].tolist(), 5)])


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("llama4_text", "", "Llama 4's router and experts."),
        ("llama", "--speculative-algorithm NGRAM", "--speculative-algorithm is not supported. Leave it out."),
        ("llama", "--tp-size 2", "--tp-size is not supported. Leave it out."),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(family, flags, reason, tmp_path):
    last = refusal(save_student(make_student(family), tmp_path), flags).splitlines()[-1]
    assert last.startswith("ValueError: SGLang cannot serve this converted model: ") and last.endswith(reason)


@pytest.mark.parametrize("missing", ["mixer.gates.bias", "o_proj.weight"])
def test_a_missing_weight_stops_the_server(missing, tmp_path):
    file = save_student(make_student(), tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    del weights[f"model.layers.1.self_attn.{missing}"]
    save_file(weights, file)
    assert f"{missing} in this converted model's checkpoint" in refusal(tmp_path)


def test_weights_can_arrive_after_the_start(tmp_path):
    student = make_student(variant="gated-kept")
    folder, flags = save_student(student, tmp_path), f"{FLAGS} --load-format dummy --admin-api-key test"
    with sglang_server(folder, tmp_path / "log", flags) as server:
        admin, body = (
            server.ready().client.with_options(api_key="test"),
            {"model_path": str(folder), "load_format": "auto"},
        )
        admin.post(f"{server.url}/update_weights_from_disk", body=body, cast_to=object)
        assert_matches(student, [serving.complete(server, random_ids(1, 60)[0].tolist(), 4)])


def test_an_old_release_refuses_converted_models_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "linconvert_llama"}))
    script = f"""
from transformers import AutoConfig
from linconvert.serve import sglang
sglang.version = lambda name: "0.5.23"
sglang.register()
print(AutoConfig.for_model("llama").model_type)
AutoConfig.from_pretrained({str(tmp_path)!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "llama\n"
    assert result.stderr.splitlines()[-1].startswith("ValueError: SGLang 0.5.23 is too old: converted models need")
