"""`generate` and the cache. The reference is always decoding without a cache."""

import copy

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache, TextIteratorStreamer

from linconvert.linattn.modeling.attention import attention_modules
from linconvert.linattn.modeling.cache import cache_bytes
from support import bundled
from support.numerics import DEVICE
from support.students import VARIANTS, assert_same, cache_of, make_student, padded, random_ids, spec_of
from support.tiny import make_teacher, make_tokenizer

pytestmark = pytest.mark.usefixtures("no_grad")

NEW = {"max_new_tokens": 10, "min_new_tokens": 10}


@pytest.fixture(scope="module", params=VARIANTS)
def student(request):
    return make_student("llama", request.param)


@pytest.fixture(scope="module")
def prompts():
    ids, mask = padded([random_ids(1, length, seed=length)[0] for length in (21, 6)], "left")
    return {"input_ids": ids, "attention_mask": mask}


def generate(model, **options):
    torch.manual_seed(0)
    return model.generate(**NEW | options)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=["greedy", "sampling", "beams"],
)
def test_each_way_of_decoding(student, prompts, options):
    assert torch.equal(
        generate(student, **prompts, **options), generate(student, **prompts, **options, use_cache=False)
    )


def test_each_way_of_asking_for_a_cache(student, prompts):
    expected = generate(student, **prompts)
    for options in (
        {"past_key_values": DynamicCache(config=student.config)},
        {"past_key_values": StaticCache(student.config, max_cache_len=40)},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 8},
    ):
        assert torch.equal(generate(student, **prompts, **options), expected), options


def test_a_padded_row_says_what_it_says_alone(student, prompts):
    alone = generate(student, input_ids=prompts["input_ids"][1:, -6:])
    assert torch.equal(generate(student, **prompts)[1:, -16:], alone)


def test_inputs_embeds(student, prompts):
    embeds = student.get_input_embeddings()(prompts["input_ids"])
    new = generate(student, inputs_embeds=embeds, attention_mask=prompts["attention_mask"])
    assert torch.equal(new, generate(student, **prompts)[:, -10:])


def test_streaming(student):
    tokenizer, ids = make_tokenizer(), random_ids(1, 20)
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    generate(student, input_ids=ids, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(generate(student, input_ids=ids, use_cache=False)[0, 20:])


def test_a_copied_prompt_cache_serves_many_questions(student):
    prompt = random_ids(1, 25)
    cache = cache_of(student(prompt))
    for seed in (1, 2):
        ids = torch.cat([prompt, random_ids(1, 12, seed)], 1)
        answer = generate(student, input_ids=ids, past_key_values=copy.deepcopy(cache))
        assert torch.equal(answer, generate(student, input_ids=ids))
    assert cache.get_seq_length() == 25


def test_sequences_of_a_cache_can_be_repeated_chosen_and_reset(student):
    ids = random_ids(2, 30)
    expected = student(ids).logits
    cache = cache_of(student(ids[:, :20]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0]))
    assert_same(student(ids.flip(0)[:, 20:], past_key_values=cache).logits, expected.flip(0)[:, 20:])
    cache.reset()
    assert_same(student(ids, past_key_values=cache).logits, expected)


def test_a_cache_works_with_gradients_left_on(student):
    ids = random_ids(1, 21)
    with torch.enable_grad():
        last = student(ids[:, 20:], past_key_values=cache_of(student(ids[:, :20]))).logits
        torch.autograd.grad(last.sum(), student.get_input_embeddings().weight)
    assert_same(last, student(ids).logits[:, 20:])


def test_a_cache_made_in_inference_mode_is_continued_outside_it(student):
    ids = random_ids(2, 30)
    with torch.inference_mode():
        cache = cache_of(student(ids[:, :20]))
        twin, spare = copy.deepcopy(cache), copy.deepcopy(cache)
    assert torch.equal(generate(student, input_ids=ids, past_key_values=cache), generate(student, input_ids=ids))
    assert_same(student(ids[:, 20:21], past_key_values=twin).logits, student(ids).logits[:, 20:21])
    spare.reset()
    assert spare.get_seq_length() == 0


def test_cache_bytes_counts_what_is_held(student):
    spec = spec_of(student)
    cache = cache_of(student(random_ids(1, 600)))
    tensors = [t for layer in cache.layers for t in layer.tensors.values()]
    tensors += [layer.kept.store[:, :, :, :-1] for layer in cache.layers if layer.kept]
    assert sum(t.nbytes for t in tensors) == cache_bytes(spec, 600, torch.float32)


@pytest.mark.parametrize("variant", [pytest.param("gated", marks=pytest.mark.slow), "loglinear-kept"])
def test_decoding_compiles_to_one_graph(variant, prompts):
    student, graphs = make_student("llama", variant), []
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    config._compile_all_devices = True
    torch._dynamo.reset()
    assert torch.equal(generate(student, **prompts, compile_config=config), generate(student, **prompts))
    assert len(graphs) == 1


def test_the_step_that_a_gpu_would_capture(student, prompts, monkeypatch):
    """Kept heads get their room from outside and look at all of it, and the arguments never change their kind."""
    expected, fits = generate(student, **prompts), []

    def uncaptured(step, **inputs):
        fits.append(step._matches(inputs))
        step.inputs = inputs
        return step.forward(**inputs)

    monkeypatch.setattr(bundled.model, "_GROWTH", 8)
    monkeypatch.setattr(bundled.model.GraphedStep, "__call__", uncaptured)
    monkeypatch.setattr(student, "_can_capture", lambda: True)
    assert torch.equal(generate(student, **prompts), expected)
    grows = bool(spec_of(student).layers[0].kept)
    assert fits == [False, True, True, not grows, *[True] * 5]


def test_phi3_keeps_its_cache_where_its_rope_would_change():
    student, ids = make_student("phi3"), random_ids(1, 250)
    output = generate(student, input_ids=ids, output_logits=True, return_dict_in_generate=True)
    assert_same(torch.stack(output.logits, 1), student(output.sequences).logits[:, 249:-1])


def test_gpt2_ends_with_its_learned_positions():
    student = make_student(teacher=make_teacher("gpt2", max_position_embeddings=32))
    ids, mask = padded([random_ids(1, 32)[0], random_ids(1, 40)[0]], "left")
    cache = cache_of(student(ids[:1], attention_mask=mask[:1]))
    for beyond in (lambda: student(ids[:, :33]), lambda: student(ids[:1, :1], past_key_values=cache)):
        with pytest.raises(ValueError, match="32 positions and, like its teacher, cannot read 33 tokens"):
            beyond()
    assert cache.get_seq_length() == 40


def test_what_cannot_work_is_refused_by_name():
    student, teacher, ids = make_student(), make_teacher("llama"), random_ids(1, 20)
    cache = cache_of(student(ids))
    restarting = torch.arange(20)[None] % 10
    refusals = {
        "cannot be cropped": lambda: cache.crop(-1),
        "filled by another model": lambda: student(ids, past_key_values=cache_of(teacher(ids))),
        "belongs to a linear-attention model": lambda: teacher(ids, past_key_values=cache),
        "batch size of 1": lambda: student(random_ids(2, 1), past_key_values=cache),
        "packed documents": lambda: student(ids, position_ids=restarting, past_key_values=cache),
        "padding mask": lambda: student(ids, attention_mask=torch.ones(1, 1, 20, 20)),
        "has shape": lambda: student(ids, attention_mask=torch.ones(1, 19)),
        "its own attention": lambda: student.set_attn_implementation("eager"),
    }
    for message, attempt in refusals.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    assert cache.get_seq_length() == 20


@pytest.mark.parametrize(
    ("family", "variant"), [("gpt_neox", "gated"), pytest.param("phi3", "loglinear-kept", marks=pytest.mark.slow)]
)
def test_the_kernels_take_a_fused_projections_strided_heads(family, variant):
    student = make_student(teacher=make_teacher(family, num_hidden_layers=1), variant=variant).to(DEVICE)
    ids, mixer = random_ids(1, 22).to(DEVICE), attention_modules(student)[0].mixer
    mixer.backend = "torch"
    expected, cache = student(ids).logits, DynamicCache()
    mixer.backend = "triton"
    parts = [student(part, past_key_values=cache).logits for part in ids.split([17, 1, 4], 1)]
    assert_same(torch.cat(parts, 1), expected, 1e-4)
