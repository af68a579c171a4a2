"""`linconvert chat`: answers stream to stdout, and the cache carries over from turn to turn."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from linconvert.common.devices import pick_device, pick_dtype
from linconvert.common.errors import UserError
from linconvert.common.terminal import console, plain, say
from linconvert.convert.families import student_family
from linconvert.convert.load import load_student, load_tokenizer
from linconvert.convert.recipe import Recipe


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        # A model can write terminal escapes too.
        print(plain(text, lines=True), end="\n" if stream_end else "", flush=True)


class Conversation:
    """A model without a chat template continues each prompt on its own."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, system: str | None, **generation: Any
    ) -> None:
        self.model: Any = model
        self.tokenizer: Any = tokenizer
        self.generation = generation
        self.messages = [{"role": "system", "content": system}] if system else []
        self.cache: Any = None
        self.cached: list[int] = []

    def answer(self, prompt: str) -> str:
        _require_text(prompt)
        self.messages.append({"role": "user", "content": prompt})
        ids = self._encode(prompt)
        # A template may rewrite earlier turns, and a state cannot be wound back, so then it starts again.
        continues = len(ids) > len(self.cached) and ids[: len(self.cached)] == self.cached
        # Offloaded weights stand on the meta device, and their hooks fetch the input from wherever it is.
        inputs = torch.tensor([ids], device="cpu" if self.model.device.type == "meta" else self.model.device)
        result = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            past_key_values=self.cache if continues else None,
            streamer=_Printer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
            return_dict_in_generate=True,
            **self.generation | {"max_new_tokens": self._room(len(ids))},
        )
        sequence = result.sequences[0].tolist()
        self.cache, self.cached = result.past_key_values, sequence[:-1]
        text: str = self.tokenizer.decode(sequence[len(ids) :], skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": text})
        return text

    def _room(self, used: int) -> int:
        """The longest answer. A model with learned positions must stop where they end."""
        wanted: int = self.generation["max_new_tokens"]
        if not student_family(self.model.config).positions:
            return wanted
        context: int = self.model.config.max_position_embeddings
        if used >= context:
            raise UserError(f"This model reads at most {context:,} tokens, and the text already has {used:,}.")
        return min(wanted, context - used)

    def _encode(self, prompt: str) -> list[int]:
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode(prompt))
        try:
            return list(self.tokenizer.apply_chat_template(self.messages, add_generation_prompt=True)["input_ids"])
        except TemplateError as error:
            raise UserError(f"The model's chat template refuses this conversation: {error}.") from error


def chat(
    folder: Path, recipe: Recipe, prompt: str | None, system: str | None, max_new_tokens: int, temperature: float | None
) -> None:
    """Answer `prompt`, or else every line of stdin. Without a `temperature`, the model's own settings hold."""
    if prompt is not None and not prompt.strip():
        raise UserError("--prompt is empty.")
    _require_text(f"{system}{prompt}")
    device, tokenizer = pick_device(recipe.device), load_tokenizer(folder)
    if system and not tokenizer.chat_template:
        raise UserError(f"{folder} has no chat template, so it takes no --system.")
    if not tokenizer.chat_template:
        say("This model has no chat template, so it continues your text.")
    generation: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1}
    if temperature is not None:
        generation |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    model = load_student(folder, device, pick_dtype(recipe.dtype, device))
    conversation = Conversation(model, tokenizer, system, **generation)
    torch.manual_seed(recipe.seed)
    for line in _prompts() if prompt is None else [prompt]:
        conversation.answer(line)


def _require_text(typed: str) -> None:
    """Python turns bytes that it cannot decode into surrogates, which a tokenizer rejects."""
    if re.search("[\ud800-\udfff]", typed):
        raise UserError("The message is not valid UTF-8. Check the terminal's encoding.")


def _prompts() -> Iterator[str]:
    if sys.stdin.isatty():
        say("Type a message. Ctrl-D ends the chat.")
    while True:
        if sys.stdin.isatty():
            console.print("> ", end="", style="bold")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
