"""From a prompt to tokens, and from tokens to text, with a checkpoint's own tokenizer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import graphdsl as dml
from models.checkpoint import Checkpoint
from models.extras import from_extra


class Chat:
    def __init__(self, checkpoint: Checkpoint) -> None:
        with from_extra("samples"):
            import tokenizers
        path = checkpoint.folder / "tokenizer.json"
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise dml.ArgumentError(f"{path} cannot be read as a tokenizer: {error}") from None
        # A file may keep these from training, and they would change a prompt without a word.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self._settings = checkpoint.read("tokenizer_config.json")
        path = checkpoint.folder / "chat_template.jinja"
        self._template = (
            path.read_text("utf-8") if path.is_file() else self._settings.get("chat_template")
        )

    def encode(self, text: str) -> list[int]:
        """Return the tokens of a text that the model is to continue."""
        return self._tokens(text, add_special_tokens=True)

    def ask(self, question: str, system: str | None = None) -> list[int]:
        """Return the tokens of a conversation, up to the start of the model's answer."""
        with from_extra("samples"):
            import jinja2.sandbox
        if not isinstance(self._template, str):
            raise dml.ArgumentError("this model has no chat format: give --raw to continue a text")
        turns = [("system", system), ("user", question)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        markers = {x: _text(self._settings.get(x, "")) for x in ("bos_token", "eos_token")}
        # The template comes with the model, so it is not trusted.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            text = sandbox.from_string(self._template).render(
                messages=messages, add_generation_prompt=True, raise_exception=_refuse, **markers
            )
        except jinja2.TemplateError as error:
            _refuse(str(error))
        return self._tokens(text, add_special_tokens=False)

    def stream(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text that follows a prompt. A character of several tokens comes whole."""
        from tokenizers.decoders import DecodeStream

        decoder = DecodeStream(list(prompt), skip_special_tokens=True)
        for token in tokens:
            if text := decoder.step(self.tokenizer, token):
                yield text

    def _tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise dml.ArgumentError("the prompt has bytes that are not valid text") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def _text(token: Any) -> Any:
    """A special token is stored as its text, or as a record that holds that."""
    return token["content"] if isinstance(token, dict) else token


def _refuse(reason: str) -> NoReturn:
    raise dml.ArgumentError(f"the model's chat format fails ({reason}): try --raw") from None
