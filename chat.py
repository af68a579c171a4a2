"""`linconvert chat`: answers stream to stdout, and the cache carries over from turn to turn."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from linconvert.common.errors import UserError
from linconvert.common.terminal import console, plain, say
from linconvert.convert.families import student_family
from linconvert.convert.recipe import LONGEST_SEQUENCE

# Below the first, dividing the logits can overflow, and sampling is greedy anyway.
_COLDEST, _HOTTEST = 1e-4, 100
_NOT_TEXT = "The message is not valid UTF-8. Check the terminal's encoding."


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
        """Streams the answer to stdout, and returns it."""
        _require_text(prompt)
        self.messages.append({"role": "user", "content": prompt})
        ids = self._encode(prompt)
        if max(ids, default=0) >= self.model.get_input_embeddings().weight.shape[0]:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise UserError(f"The message or the chat template has the token {token}, which the model cannot embed.")
        # A template may rewrite earlier turns, and a state cannot be wound back, so then it starts again.
        continues = len(ids) > len(self.cached) and ids[: len(self.cached)] == self.cached
        # Offloaded weights stand on the meta device, and their hooks fetch the input from wherever it is.
        inputs = torch.tensor([ids], device="cpu" if self.model.device.type == "meta" else self.model.device)
        try:
            result = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                past_key_values=self.cache if continues else None,
                streamer=_Printer(self.tokenizer, skip_prompt=True, skip_special_tokens=True),
                tokenizer=self.tokenizer,  # For the model's stop strings.
                return_dict_in_generate=True,
                **self.generation | {"max_new_tokens": self._room(len(ids))},
            )
        except (ValueError, RuntimeError) as error:
            # transformers checks the model's own sampling settings only here, and torch their result.
            if isinstance(error, RuntimeError) and "probability tensor" not in str(error):
                raise
            raise UserError(
                f"Sampling failed: {' '.join(str(error).split())}. Check the model's generation_config.json, or pass "
                "--temperature 0 or --dtype float32."
            ) from error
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


def generation_settings(max_new_tokens: int, temperature: float | None) -> dict[str, Any]:
    """Keywords for `generate`. Without a `temperature`, the model's own sampling settings hold."""
    if not 1 <= max_new_tokens <= LONGEST_SEQUENCE:
        raise UserError(f"--max-new-tokens must be between 1 and {LONGEST_SEQUENCE:,}, not {max_new_tokens}.")
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1, "num_return_sequences": 1}
    if temperature is None:
        return settings
    if not 0 <= temperature <= _HOTTEST:
        raise UserError(f"--temperature must be between 0 and {_HOTTEST}, not {temperature}.")
    return settings | (
        {"do_sample": False} if temperature < _COLDEST else {"do_sample": True, "temperature": temperature}
    )


def check_input(tokenizer: PreTrainedTokenizerBase, prompt: str | None, system: str | None) -> None:
    """Refuses what the model could not be asked, before it is loaded."""
    if prompt is not None and not prompt.strip():
        raise UserError("--prompt is empty.")
    _require_text(f"{system}{prompt}")
    if system and not tokenizer.chat_template:
        raise UserError("This model has no chat template, so it takes no --system.")


def run(conversation: Conversation, prompt: str | None, seed: int) -> None:
    """Answers `prompt`, or else every line of stdin."""
    if not conversation.tokenizer.chat_template:
        say("This model has no chat template, so it continues your text.")
    torch.manual_seed(seed)
    for line in _prompts() if prompt is None else [prompt]:
        conversation.answer(line)


def _require_text(typed: str) -> None:
    """Python turns bytes that it cannot decode into surrogates, which a tokenizer rejects."""
    if re.search("[\ud800-\udfff]", typed):
        raise UserError(_NOT_TEXT)


def _prompts() -> Iterator[str]:
    if sys.stdin.isatty():
        say("Type a message. Ctrl-D ends the chat.")
    while True:
        if sys.stdin.isatty():
            console.print("> ", end="", style="bold")
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise UserError(_NOT_TEXT) from error
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
