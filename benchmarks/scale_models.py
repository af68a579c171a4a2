"""Random teachers of real shapes, and text to train them on."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from linconvert.common.files import write_json
from linconvert.convert.checkpoint import Checkpoint
from linconvert.convert.folder import INDEX
from linconvert.convert.shards import Layout, write_shard

LLAMA_3 = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": 0,
    "eos_token_id": 0,
    "dtype": "bfloat16",
}
SHAPES: dict[str, dict[str, Any]] = {
    "1.7b": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 24}
    | {"num_key_value_heads": 32, "vocab_size": 49152, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80},
    "tiny": {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    | {"num_key_value_heads": 1, "vocab_size": 512, "max_position_embeddings": 1024},
}
_SHARDS = 8
_PERIOD = 4_194_301  # A prime, so that no two rows of a matrix are alike.


class RandomTeacher(Checkpoint):
    """A checkpoint whose weights are slices of one stretch of noise in memory. Only its config is in `folder`."""

    def __init__(self, folder: Path, shape: str, layers: int | None = None) -> None:
        fields = LLAMA_3 | SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})
        AutoConfig.for_model("llama", **fields).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        super().__init__(folder)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        tied = {"lm_head.weight"} if self.config.tie_word_embeddings else set()
        weights = self.skeleton.state_dict()
        return {name: Layout(tuple(x.shape), torch.bfloat16) for name, x in weights.items() if name not in tied}

    @cached_property
    def stamps(self) -> dict[Path, tuple[int, int] | None]:
        """There is no file of weights that could change."""
        return {}

    @cached_property
    def _noise(self) -> Tensor:
        period = 0.02 * torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0))
        return period.bfloat16().repeat(max(layout.nbytes for layout in self.layouts.values()) // 2 // _PERIOD + 2)

    def __contains__(self, name: str) -> bool:
        return name in self.layouts

    def read(self, name: str) -> Tensor:
        shape = torch.Size(self.layouts[name].shape)
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        first = zlib.crc32(name.encode()) % _PERIOD // 64 * 64
        return self._noise[first : first + shape.numel()].view(shape)

    def save(self) -> None:
        """Make the folder a real checkpoint."""
        files = {name: f"model-{i % _SHARDS + 1:05}-of-{_SHARDS:05}.safetensors" for i, name in enumerate(self.layouts)}
        self.read("model.embed_tokens.weight")  # Makes the noise once, before the threads ask for it.

        def write(file: str) -> None:
            layouts = {name: layout for name, layout in self.layouts.items() if files[name] == file}
            write_shard(self.source.folder / file, layouts, self.read)

        with ThreadPoolExecutor(_SHARDS) as writers:
            list(writers.map(write, set(files.values())))
        write_json(self.source.folder / INDEX, {"metadata": {}, "weight_map": files})


def make_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each byte."""
    tokens = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[0])


def write_text(path: Path, characters: int) -> str:
    chance = random.Random(0)
    with path.open("w") as file:
        for _ in range(characters // 4000):
            file.write(f'{{"text": "{chance.randbytes(1600).hex(" ", 2)}"}}\n')
    return str(path)
