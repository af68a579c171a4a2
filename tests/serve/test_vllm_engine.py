"""vLLM's real scheduler and model runner, in this process, against transformers."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from linconvert.convert.load import load_student
from linconvert.convert.recipe import Recipe
from linconvert.convert.swap import swap
from linconvert.methods.engines import VLLM
from linconvert.serve.configs import spec_of
from linconvert.serve.runtime import prefill_bytes
from support.students import make_student, random_ids, save_student
from support.tiny import FAMILIES, GEMMA4_EXPERTS, MEDIA_TOKENS, SHAPE, make_teacher, save_teacher

vllm = pytest.importorskip("vllm")

LENGTHS = [1, 2, 9, 10, 11, 17, 31, 32, 33, 64, 77, 127, 128, 129, 200, 300]
NEW_TOKENS = 40
OPTIONS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**25}
# Checkpoints close enough together for short prompts to cross several.
OPTIONS["block_size"] = 128
BUDGETS = {0: (3, 1), 1: (40, 25), 2: (2, 9)}


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    # On a CPU, vLLM would want a NUMA node for each rank.
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # vLLM would change transformers' classes for good, and the models that we compare with are made of them too.
    monkeypatch.setattr("vllm.model_executor.models.transformers.base.Base._decorate_for_torch_compile", lambda _: None)
    # An engine collects garbage a dozen times, which would be most of a test's time.
    monkeypatch.setattr("gc.collect", lambda *generation: 0)
    # Even an eager vLLM compiles its sampler, which takes longer than all of these tests.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def start():
    engines = []

    def start(folder, **options):
        engines.append(vllm.LLM(str(folder), **OPTIONS | {"disable_log_stats": False} | options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    engines.clear()
    vllm.distributed.cleanup_dist_env_and_memory()


def converted(folder, family, kind="gated", config=None, **fields):
    # vLLM's attention on CPU takes no heads narrower than 32.
    teacher = make_teacher(family, **{"hidden_size": 128, "num_hidden_layers": 3} | (config or {}))
    student = make_student(variant=kind, teacher=teacher, **fields)
    return student, save_student(student, folder)


def complete(engine, prompts):
    # Read back as a prompt, a sampled media token would be a placeholder to transformers.
    text_only = dict.fromkeys(MEDIA_TOKENS, -100.0)
    parameters = vllm.SamplingParams(
        max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=-1, detokenize=False, logit_bias=text_only
    )
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], parameters, use_tqdm=False)


@torch.no_grad()
def assert_agree(student, outputs, tolerance=1e-3):
    """Over the whole vocabulary, at every token that was generated."""
    errors = []
    for output in outputs:
        (reply,) = output.outputs
        ids = torch.tensor([[*output.prompt_token_ids, *reply.token_ids]])
        expected = student(ids).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(-1)
        served = [[step[token].logprob for token in range(expected.shape[1])] for step in reply.logprobs]
        errors.append((torch.tensor(served) - expected).abs())
    error = torch.cat(errors)
    assert (error <= tolerance).float().mean() >= 0.999, f"largest error by request: {[float(e.max()) for e in errors]}"


def layers_of(engine):
    return list(engine.llm_engine.vllm_config.compilation_config.static_forward_context.values())


def counter(engine, name):
    return sum(metric.value for metric in engine.get_metrics() if metric.name == f"vllm:{name}")


def prompts(seed=0):
    return [random_ids(1, length, seed + length)[0].tolist() for length in LENGTHS]


@pytest.mark.parametrize(
    ("family", "variant", "fields", "options"),
    [
        ("llama", "gated", {}, {}),
        ("llama", "loglinear", {}, {"enable_prefix_caching": False}),
        ("llama", "gated", {"window": 0}, {}),
        ("llama", "toy-attention", {"keep_layers": [1]}, {}),
        ("llama", "toy-kept", {}, {}),
        ("llama", "gated", {"state": False}, {}),
        ("llama", "gated", {"holds": BUDGETS, "hold_bits": 4}, {}),
        ("qwen3_5_text", "mamba2", {"keep_layers": [2]}, {"max_model_len": 1024}),
        ("llama", "mamba2", {"keep_layers": [1]}, {}),
        ("gpt2", "loglinear-mamba2", {}, {}),
        ("qwen3", "delta", {"keep_layers": [2]}, {}),
        ("mistral", "gated", {"keep_layers": [1]}, {}),
        ("qwen2", "loglinear-kept", {"keep_layers": [2]}, {}),
        ("qwen3", "gated", {"keep_layers": [0, 2]}, {"enable_prefix_caching": False}),
    ],
)
def test_concurrent_chunked_requests_match_transformers(start, tmp_path, family, variant, fields, options):
    student, folder = converted(tmp_path, family, variant, **fields)
    engine = start(folder, max_num_batched_tokens=100, max_num_seqs=16, max_logprobs=-1, **options)
    assert_agree(student, complete(engine, prompts()))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_transformers_or_is_refused(start, tmp_path, family):
    student = make_student(family, "gated-kept")
    folder = save_student(student, tmp_path)
    if VLLM.refusal(family, spec_of(student.config)):
        with pytest.raises(ValueError, match="vLLM cannot serve this converted model"):
            start(folder)
    else:
        # vLLM's own attention on CPU takes no heads as narrow as these, and is not used beyond the context.
        engine = start(folder, max_logprobs=-1, max_model_len=512 if family == "gpt2" else 1024)
        assert_agree(student, complete(engine, prompts()[10:12]))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3", "qwen3_vl_moe"])
def test_the_weights_of_a_real_export_are_loaded(start, tmp_path, family):
    # `swap` and `save_pretrained` may name weights and lay out experts differently.
    recipe = Recipe(str(save_teacher(family, tmp_path / "teacher")), **SHAPE, hold_bits=16)
    folder = swap(recipe, tmp_path / "student")
    student = load_student(folder, torch.device("cpu"), torch.float32)
    assert_agree(student, complete(start(folder, max_logprobs=-1), prompts()[10:12]))


@pytest.mark.parametrize(("head_size", "support"), [(32, "UNIFORM_SINGLE_TOKEN_DECODE"), (512, "NEVER")])
def test_heads_too_wide_for_the_kernels_stay_out_of_cuda_graphs(start, tmp_path, monkeypatch, head_size, support):
    from linconvert.serve.vllm import metadata

    _, folder = converted(tmp_path, "gemma3", config={"head_dim": head_size, "num_hidden_layers": 2})
    config = start(folder, kv_cache_memory_bytes=2**28).llm_engine.vllm_config
    monkeypatch.setattr(metadata, "use_triton", lambda *_: True)
    assert metadata.MetadataBuilder.get_cudagraph_support(config, None).name == support


def test_experts_that_vllm_would_give_the_wrong_activation_run_as_in_transformers(start, tmp_path):
    student = make_student(teacher=make_teacher("gemma4_text", **GEMMA4_EXPERTS))
    engine = start(save_student(student, tmp_path), max_logprobs=-1, max_model_len=1024)
    assert_agree(student, complete(engine, prompts()[10:12]))


@pytest.mark.parametrize(
    ("family", "config"), [("gemma3", {"head_dim": 32}), ("deepseek_v3", {"qk_nope_head_dim": 24})]
)
def test_kept_layers_in_vllms_own_attention(start, tmp_path, monkeypatch, family, config):
    # As on a GPU. No page is reused here.
    monkeypatch.setattr("linconvert.serve.vllm.attention.current_platform", SimpleNamespace(is_cpu=lambda: False))
    student = make_student(teacher=make_teacher(family, **config), keep_layers=[0])
    engine = start(save_student(student, tmp_path), max_logprobs=-1)
    assert [type(layer).__name__ for layer in layers_of(engine)].count("Attention") == 1
    assert_agree(student, complete(engine, prompts()[10:12]))


def test_beyond_the_context_kept_layers_and_heads_match_transformers(start, tmp_path):
    student, folder = converted(tmp_path, "llama", "gated-kept", {"max_position_embeddings": 96}, keep_layers=[1])
    assert_agree(student, complete(start(folder, max_num_batched_tokens=128, max_logprobs=-1), prompts()[9:]))


@pytest.mark.parametrize(
    ("family", "variant", "fields"),
    [
        # In layers 0 and 2 one rank has only kept heads, and the other only mixed ones.
        ("llama", "loglinear-kept", {"keep_layers": [1]}),
        ("llama", "gated", {"holds": BUDGETS, "hold_bits": 8}),
        ("qwen3_5_text", "gated", {}),
    ],
)
def test_tensor_parallel_ranks_match_transformers(start, tmp_path, family, variant, fields):
    student, folder = converted(tmp_path, family, variant, **fields)
    outputs = complete(start(folder, tensor_parallel_size=2, max_logprobs=-1), prompts()[8:])
    # A value halfway between two codes may be rounded either way.
    assert_agree(student, outputs, 1e-2 if "hold_bits" in fields else 1e-3)


@pytest.mark.parametrize("caching", [False, True])
@pytest.mark.parametrize(("family", "kind", "kept"), [("llama", "gated", []), ("qwen3", "loglinear", [1])])
def test_preempted_requests_and_reused_slots_match_transformers(start, tmp_path, family, kind, kept, caching):
    student, folder = converted(tmp_path, family, kind, keep_layers=kept)
    blocks = 14 if kept else 5
    engine = start(folder, num_gpu_blocks_override=blocks, max_logprobs=-1, enable_prefix_caching=caching)
    # Each crosses into a new page as it decodes, and there is none to spare.
    crossing = [random_ids(1, 100 + seed, seed)[0].tolist() for seed in range(16)]
    assert_agree(student, complete(engine, crossing + prompts()))
    # With neither kept layers nor prefix caching, a running request never needs another page.
    assert (counter(engine, "num_preemptions") > 0) == bool(kept or caching)


@pytest.mark.parametrize(("kind", "kept"), [("gated", []), ("loglinear", []), ("gated", [1])])
def test_the_next_turn_starts_from_the_cached_prefix(start, tmp_path, kind, kept):
    student, folder = converted(tmp_path, "llama", kind, keep_layers=kept)
    engine = start(folder, max_logprobs=-1)
    (first,) = complete(engine, prompts()[-1:])
    history = [*first.prompt_token_ids, *first.outputs[0].token_ids]
    turns = complete(engine, [history + prompt for prompt in prompts(1)[:8]])
    assert first.num_cached_tokens == 0 and all(turn.num_cached_tokens >= 256 for turn in turns)
    assert_agree(student, turns)


def test_layers_with_small_budgets_share_a_page_and_its_checkpoints(start, tmp_path):
    student, folder = converted(tmp_path, "llama", holds=BUDGETS, state=False)
    engine = start(folder, max_logprobs=-1)
    assert sorted(len(layer.tenants) for layer in layers_of(engine) if hasattr(layer, "tenants")) != [1, 1, 1]
    (first,) = complete(engine, prompts()[-1:])
    turns = complete(engine, [first.prompt_token_ids + prompt for prompt in prompts(1)[:3]])
    assert all(turn.num_cached_tokens == 256 for turn in turns)
    assert_agree(student, [first, *turns])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 4}, "does not divide its 2 KV heads"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "--speculative-config"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
    ],
)
def test_unsupported_options_are_refused_at_startup(tmp_path, options, message):
    _, folder = converted(tmp_path, "llama")
    with pytest.raises(ValueError, match=message):
        vllm.EngineArgs(str(folder), **OPTIONS | options).create_engine_config()


def test_the_number_of_sequences_is_lowered_to_what_fits(tmp_path):
    from linconvert.serve.vllm.startup import limit_sequences, pages_of

    student, folder = converted(tmp_path, "llama")
    options = OPTIONS | {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5, "max_num_seqs": 256}
    config = vllm.EngineArgs(str(folder), max_num_active_seqs=200, **options).create_engine_config()
    weights = 4 * sum(weight.numel() for name, weight in student.named_parameters() if ".mixer." not in name)
    scratch = 2**30 + prefill_bytes(
        spec_of(student.config), config.scheduler_config.max_num_batched_tokens, torch.float32
    )
    limit_sequences(config, 2 * (weights + scratch + 100 * 3 * pages_of(config).size))
    assert config.scheduler_config.max_num_seqs == config.scheduler_config.max_num_active_seqs == 85


def test_a_cache_that_vllm_drops_is_freed(start, tmp_path):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    engine = start(converted(tmp_path, "llama")[1])
    layer = layers_of(engine)[0]
    memory = weakref.ref(layer.kv_cache.memories[layer.layer_name])
    clear_layer_kv_caches([layer])
    assert memory() is None
