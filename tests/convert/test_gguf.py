"""`export --format gguf`. The tests that run llama.cpp need its programs on the PATH, as in `make test-gguf`."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import gguf
import httpx
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from linconvert import api
from linconvert.common.errors import Failure, UserError
from linconvert.convert.targets import llama_cpp
from linconvert.convert.targets.export import CHECK_TEXT
from linconvert.convert.targets.gguf_vocabulary import gguf_vocabulary
from linconvert.convert.targets.granitemoehybrid import GraniteMoeHybrid
from support.stock import CASES, LLAMA_3, Case, convert_case, trained_model
from support.tiny import SPECIAL_TOKENS, make_tokenizer

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="run `make test-gguf`")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "It's 12345 camelCase words,  I'LL say:\n\n\tif x == 10: # naïve 東京 🙂"


def export(case, root, dtype=torch.float32):
    folder = convert_case(case, root, dtype)
    return folder, api.export(folder, format="gguf", out=root / "tiny-GGUF")


def logits_error(folder, path):
    """llama.cpp's largest error over the logits' spread, after it has tokenised a text as the conversion does."""
    ids, found = llama_cpp.last_logits(path, CHECK_TEXT)
    assert ids == api.load_tokenizer(folder).encode(CHECK_TEXT)
    with torch.no_grad():
        expected = api.load(folder, dtype="float32")(torch.tensor([ids])).logits[0, -1]
    return float((found - expected).abs().max() / expected.std())


@pytest.fixture(scope="module", params=["llama 3.1 as granite", "llama as qwen3.5"])
def exported(request, tmp_path_factory):
    return export(CASES[request.param], tmp_path_factory.mktemp("gguf"), torch.bfloat16)


def test_the_folder_follows_docker_model_runners_rules(exported):
    """It takes weights by the tag in their name, and the first file like a template, tokenizer_config.json included."""
    names = sorted(path.name for path in exported[1].iterdir())
    weights = [name for name in names if name.endswith((".gguf", ".safetensors"))]
    assert weights == ["tiny-BF16.gguf", *["tiny-Q4_K_M.gguf"] * bool(shutil.which("llama-quantize")), "tiny-Q8_0.gguf"]
    assert [name for name in names if "template" in name or "config" in name] == ["chat_template.jinja"]
    assert (exported[1] / "chat_template.jinja").read_text() == make_tokenizer().chat_template
    card = (exported[1] / "README.md").read_text()
    assert "library_name: gguf" in card
    assert "docker model run hf.co/OWNER/tiny-GGUF" in card


def test_quantised_files_keep_what_quantising_would_destroy(exported):
    for path in exported[1].glob("*-Q*.gguf"):
        reader = gguf.GGUFReader(path)
        types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        assert types["blk.1.attn_v.weight"].startswith("Q")
        assert types["blk.0.ssm_conv1d.weight"] == "F32"
        is_qwen = reader.fields["general.architecture"].contents() == "qwen35"
        assert (types["blk.1.attn_q.weight"] == types["blk.1.attn_k.weight"] == "BF16") == is_qwen


def test_a_rope_that_llama_cpp_would_ignore_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"llama3 RoPE.*--to mamba2 would fit"):
        export(Case("llama", "delta", LLAMA_3), tmp_path)


def test_an_unknown_pre_tokenizer_is_refused():
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(UserError, match="splits words like none of"):
        gguf_vocabulary(tokenizer, 264, [])


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_conversions_logits(case, tmp_path):
    folder, out = export(CASES[case], tmp_path)
    assert logits_error(folder, out / "tiny-F32.gguf") < 1e-3


@needs_llama_cpp
def test_smaller_files_stay_close(exported):
    folder, out = exported
    assert logits_error(folder, out / "tiny-BF16.gguf") < 0.1
    assert logits_error(folder, out / "tiny-Q8_0.gguf") < 0.2


@needs_llama_cpp
def test_a_file_that_llama_cpp_computes_wrongly_is_not_kept(tmp_path, monkeypatch):
    metadata = GraniteMoeHybrid.gguf_metadata
    monkeypatch.setattr(GraniteMoeHybrid, "gguf_metadata", lambda x: metadata(x) | {"rope.scaling.finetuned": False})
    with pytest.raises(Failure, match=r"In llama\.cpp"):
        export(CASES["qwen2.5 as granite"], tmp_path)
    assert not (tmp_path / "tiny-GGUF").exists()


def _byte_level(*steps, ignore_merges=False):
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
    core.train_from_iterator([TEXT, CHECK_TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL_TOKENS[2])


def _llama_3():
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes, ignore_merges=True)


def _sentencepiece():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    core.train_from_iterator(
        [CHECK_TEXT.replace("\n", " ")], trainers.BpeTrainer(vocab_size=400, special_tokens=specials)
    )
    model = json.loads(core.to_str())["model"]
    return LlamaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])), add_bos_token=True)


TOKENIZERS = {
    "smollm": lambda: _byte_level(pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "qwen2": lambda: _byte_level(Qwen2Tokenizer().backend_tokenizer.pre_tokenizer),
    "llama-bpe": _llama_3,
    "default": _sentencepiece,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_is_told_the_right_tokenizer(name, tmp_path):
    tokenizer = TOKENIZERS[name]()
    assert gguf_vocabulary(tokenizer, 416, [])["tokenizer.ggml.pre"] == name
    if shutil.which("llama-server"):
        folder = convert_case(Case("llama", "mamba2", {"vocab_size": 416}), tmp_path)
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)
        out = api.export(folder, format="gguf", out=tmp_path / "tiny-GGUF")
        assert llama_cpp.last_logits(out / "tiny-F32.gguf", TEXT)[0] == tokenizer.encode(TEXT)


def ask_as_docker_does(folder, out, **request):
    """The answer to `QUESTION` from llama-server, started with Docker Model Runner's arguments."""
    (model,) = out.glob("*-Q4_K_M.gguf")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as scratch:
        socket, template = Path(scratch, "llama.sock"), out / "chat_template.jinja"
        command = ["llama-server", "-ngl", "999", "--metrics", "--model", model, "--host", socket]
        client = httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), base_url="http://localhost", timeout=120)
        with subprocess.Popen([*command, "--chat-template-file", template, "--jinja"]) as server, client:
            try:
                while not (socket.exists() and client.get("/health").is_success):
                    assert server.poll() is None
                    time.sleep(0.1)
                answer = (
                    client.post("/v1/chat/completions", json={"messages": QUESTION, **request})
                    .raise_for_status()
                    .json()
                )
            finally:
                server.kill()
    prompt = api.load_tokenizer(folder).apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert answer["usage"]["prompt_tokens"] == len(prompt)
    return answer["choices"][0]["message"]["content"]


@needs_llama_cpp
def test_docker_model_runners_command_answers_a_chat_request(exported):
    # The random model's own bytes would not be UTF-8.
    assert re.fullmatch("[a-z]{4}", ask_as_docker_does(*exported, max_tokens=4, grammar="root ::= [a-z]{9}"))


@needs_llama_cpp
@pytest.mark.skipif(
    not (torch.cuda.is_available() or os.environ.get("LINCONVERT_TEST_MODELS")),
    reason="needs a CUDA GPU to distil on, or distilled models in LINCONVERT_TEST_MODELS",
)
@pytest.mark.parametrize("kind", ["mamba2", "delta"])
def test_a_trained_model_answers_and_loses_under_a_percent_in_q8_0(kind, tmp_path):
    folder = trained_model(kind, tmp_path)
    out = api.export(folder, format="gguf", out=tmp_path / "smol-GGUF")
    answer = ask_as_docker_does(folder, out, max_tokens=40, temperature=0)
    manual = "\n\n".join(page.read_text() for page in sorted((Path(__file__).parents[2] / "docs").rglob("*.md")))
    (tmp_path / "text").write_text(manual)
    text, perplexity = os.environ.get("LINCONVERT_TEST_TEXT", tmp_path / "text"), {}
    for precision in ("BF16", "Q8_0", "Q4_K_M"):
        command = ["llama-perplexity", "-m", out / f"smol-{precision}.gguf", "-f", text, "-c", "1024", "--chunks", "3"]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        perplexity[precision] = float(re.search(r"Final estimate: PPL = (\S+)", log)[1])
    print(f"{kind}: {answer!r}, perplexity {perplexity}")
    assert len(answer.split()) > 3
    assert perplexity["Q8_0"] < 1.01 * perplexity["BF16"]
    assert perplexity["Q4_K_M"] < 1.2 * perplexity["BF16"]
