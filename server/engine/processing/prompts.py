"""Turns prompts into valid token ids that fit the context."""

import bisect
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headway.engine.processing.chat import Chat
from headway.engine.processing.submission import Abridgements, Prompt, Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.params import SamplingParams
from headway.text import well_formed

MAX_TEXT_CHARACTERS = 2**22  # tokenizing takes about a hundred bytes for each character
TOO_LONG = "context_length_exceeded"


class Tokenized(NamedTuple):
    token_ids: list[int]
    text: str | None  # what they are the tokens of, if that is known


class PromptReader:
    """Safe to call from several threads."""

    def __init__(self, tokenizer: Tokenizer, context: int, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._vocab_size = vocab_size

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None) -> list[int]:
        """Whether or not it fits the context."""
        if (text := self._text_of(prompt)) and len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidRequestError(
                f"At most {MAX_TEXT_CHARACTERS} characters are tokenized at once, not {len(text)}."
            )
        return self._encode(text, prompt, add_special_tokens)

    def fit_all(self, submission: Submission) -> list[Tokenized]:
        prompts, params, add_special_tokens = submission.prompts, submission.params, submission.add_special_tokens
        if submission.abridgements:
            return [self._abridge(submission.abridgements, self._room_beside_output(params), add_special_tokens)]
        fitted = []
        for place, prompt in enumerate(prompts):
            try:
                fitted.append(self._fit(prompt, self._tokens_to_keep(params), add_special_tokens))
            except InvalidRequestError as error:
                if len(prompts) == 1:
                    raise
                raise InvalidRequestError(f"{error} This is about prompt[{place}].", error.param, error.code) from None
        return fitted

    def check_token_ids(self, param: str, token_ids: Collection[int]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{param} holds {token_id!r:.40}, but this model's token ids are ints from 0 to "
                    f"{self._vocab_size - 1}.",
                    param,
                )

    def _fit(self, prompt: Prompt, keep: int | None, add_special_tokens: bool | None) -> Tokenized:
        param, text = "messages" if isinstance(prompt, Chat) else "prompt", self._text_of(prompt)
        longest = self._context * self._tokenizer.longest_token  # tokenizing much more could take minutes
        if text and len(text) > longest and not keep:
            raise self._too_long(f"{len(text)} characters", param)
        token_ids = self._encode(text and text[-2 * longest :], prompt, add_special_tokens) if text != "" else []
        if keep and len(token_ids) > keep:
            token_ids, text = token_ids[-keep:], None
        if not token_ids:
            raise InvalidRequestError("The prompt is empty: it has no tokens.", param)
        if len(token_ids) >= self._context:
            raise self._too_long(f"{len(token_ids)} tokens", param)
        self.check_token_ids(param, token_ids)
        return Tokenized(token_ids, text and well_formed(text))

    def _abridge(self, versions: Abridgements, room: int, add_special_tokens: bool | None) -> Tokenized:
        """The longest version that fits the room. Failing that the shortest, which may still fit the context."""

        def fitted(steps: int) -> Tokenized | None:
            try:
                prompt = self._fit(versions.chat_after(steps), None, add_special_tokens)
            except InvalidRequestError as error:
                if error.code != TOO_LONG:
                    raise
                return None
            return prompt if len(prompt.token_ids) <= room else None

        if whole := fitted(0):
            return whole
        steps = bisect.bisect_left(range(versions.steps), True, key=lambda steps: bool(steps and fitted(steps)))
        return self._fit(versions.chat_after(steps), None, add_special_tokens)

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens and min(params.truncate_prompt_tokens, self._context - 1)
        return self._room_beside_output(params)

    def _room_beside_output(self, params: SamplingParams) -> int:
        """The output gets half the context at most: clients send a max_tokens as large as the context."""
        wanted = self._context // 8 if params.max_tokens is None else min(params.max_tokens, self._context // 2)
        return self._context - max(wanted, 1)

    def _text_of(self, prompt: Prompt) -> str | None:
        if isinstance(prompt, Chat):
            return self._tokenizer.render_chat(prompt)
        return prompt if isinstance(prompt, str) else None

    def _encode(self, text: str | None, prompt: Prompt, add_special_tokens: bool | None) -> list[int]:
        if text is not None:
            is_added = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
            return self._tokenizer.encode(text, add_special_tokens=is_added)
        if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
            return list(prompt)
        raise InvalidRequestError(f"A prompt is text, a list of token ids or a Chat, not {prompt!r:.80}.", "prompt")

    def _too_long(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self._context} tokens, for the prompt and at least "
            f"one token of output. However, the prompt has {size}.",
            param,
            TOO_LONG,
        )
