"""The way in: checks a submission, tokenizes its prompts, and makes the requests that go to the engine core."""

import bisect
import contextlib
import hashlib
import random
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from headway.engine.config import EngineConfig
from headway.engine.images import sources
from headway.engine.process.messages import EngineCoreRequest, EngineInfo, PromptImage, Vocabulary
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.detokenizer import Stops
from headway.engine.processing.image_prompts import CheckedImage, ImagePrompts
from headway.engine.processing.loras import LoraRegistry
from headway.engine.processing.output_processor import OutputProcessor
from headway.engine.processing.submission import Abridgements, Prompt, Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.grammar import Grammar, blaming, to_lark
from headway.sampling.matchers import check_grammar
from headway.sampling.params import SamplingParams
from headway.turns import give_way, in_turns

MAX_TEXT_CHARACTERS = 2**22  # tokenizing takes about a hundred bytes for each character
TOO_LONG = "context_length_exceeded"
RANDOM_SEED = -1  # as in vLLM and llama.cpp
USUAL_GENERATION_PROMPT_TOKENS = 8  # for a prompt that its client may have rendered from a chat
MAX_PROMPT_LOGPROBS = 2**20  # in a request, alternatives included: each takes a few hundred bytes on its way out


class Tokenized(NamedTuple):
    token_ids: list[int]
    text: str | None  # what they are the tokens of, if that is known
    generation_prompt_tokens: int
    images: tuple[PromptImage, ...] = ()


class InputProcessor:
    """Turns a `Submission` into valid requests for the core. It is safe to call from several threads."""

    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.loras = LoraRegistry(config, info.lora_targets)
        self._max_model_len = info.max_model_len
        self._vocab_size = info.vocab_size
        every_eos = info.eos_token_ids | tokenizer.eos_token_ids
        self._eos_token_ids = frozenset(token_id for token_id in every_eos if 0 <= token_id < info.vocab_size)
        self._seeds = random.Random(config.seed)
        self._is_caching = config.enable_prefix_caching
        self._needs_checkpoints = self._is_caching and info.limits.cache.needs_checkpoints
        self.why_no_images = info.why_no_images
        if not self.why_no_images:
            self._images = ImagePrompts(config, Path(info.folder), tokenizer)
            if token := self._images.missing_token:
                self.why_no_images = f"The tokenizer lacks the token {token}, which images need."

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.to_json(), self._vocab_size, sorted(self._eos_token_ids))

    async def with_downloads(self, prompt: Prompt, on_bytes: Callable[[int], None] = lambda _: None) -> Prompt:
        """The prompt with files in place of its images' URLs. `on_bytes` gets the size of each piece that arrives."""
        if not (isinstance(prompt, Chat) and self._images_in(prompt)):
            return prompt
        chat = replace(prompt, messages=sources.with_inputs(prompt.messages))
        await self._images.download(self._images_in(chat), on_bytes)
        return chat

    def create(self, request_id: int, submission: Submission) -> list[OutputProcessor]:
        """A processor for each choice, with its request. The core knows it by the request's id plus its index."""
        params, context = submission.params, self._max_model_len
        self.check_token_ids("logit_bias", params.logit_bias)
        self.check_token_ids("stop_token_ids", params.stop_token_ids)
        prompts = self._fit_all(submission)
        _check_number_of_logprobs(prompts, params)
        stops = Stops(params.stop, self.tokenizer)
        every_eos = self._eos_token_ids.union(each for each in submission.end_token_ids if each < self._vocab_size)
        # A grammar that is complete allows nothing but EOS.
        eos_token_ids = () if params.ignore_eos and not submission.is_guided else every_eos
        stop_token_ids = frozenset(params.stop_token_ids).union(eos_token_ids)
        for_sampler = replace(params, stop=(), stop_token_ids=(), structured_outputs=None)
        shared_scope = _shared_scope(submission)
        processors: list[OutputProcessor] = []
        for prompt in prompts:
            output_tokens = context if params.max_tokens is None else max(params.max_tokens, 1)
            request = EngineCoreRequest(
                request_id=request_id,
                token_ids=prompt.token_ids,
                prompt_length=len(prompt.token_ids),
                max_length=min(context, len(prompt.token_ids) + output_tokens),
                stop_token_ids=stop_token_ids,
                params=for_sampler,
                seed=self._seeds.getrandbits(63) if params.seed is None or params.seed == RANDOM_SEED else params.seed,
                priority=submission.priority,
                arrival_s=submission.arrival_s,
                targets=submission.targets,
                tenant=submission.tenant,
                cache_scope=self._cache_scope(params, shared_scope),
                lora_id=submission.lora_id,
                generation_prompt_tokens=prompt.generation_prompt_tokens,
                may_call_tools=self._is_caching and submission.calling_choices is not None,
                images=prompt.images,
            )
            for number in range(params.n):
                give_way()
                index, seed = len(processors), seed_of_choice(request.seed, number)
                choice = msgspec.structs.replace(request, request_id=request_id + index, seed=seed)
                processors.append(OutputProcessor(choice, index, submission, prompt.text, stops, self.tokenizer))
        return processors

    def constrain(self, processors: list[OutputProcessor], submission: Submission) -> None:
        """Give the choices of a guided request their grammar. A bad one is refused here, before it displaces anyone."""
        with blaming(submission.grammar_param):
            if submission.grammar_after:
                grammar = submission.grammar_after(processors[0].request.token_ids)
            else:
                assert submission.params.structured_outputs
                grammar = Grammar(to_lark(submission.params.structured_outputs))
            check_grammar(grammar.lark)
        for processor in processors:
            processor.request = msgspec.structs.replace(processor.request, grammar=grammar)

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None) -> list[int]:
        """A prompt's token ids, whether or not they fit the context."""
        images = self._checked_images(prompt, None)
        if (text := self._text_of(prompt, images)) and len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidRequestError(
                f"At most {MAX_TEXT_CHARACTERS} characters are tokenized at once, not {len(text)}."
            )
        return self._encode(text, prompt, add_special_tokens, None, images)

    def check_token_ids(self, param: str, token_ids: Collection[int]) -> None:
        for token_id in in_turns(token_ids, every=4096):
            if type(token_id) is not int or not 0 <= token_id < self._vocab_size:
                raise InvalidRequestError(
                    f"{param} holds {token_id!r:.40}, but this model's token ids are ints from 0 to "
                    f"{self._vocab_size - 1}.",
                    param,
                )

    def _fit_all(self, submission: Submission) -> list[Tokenized]:
        prompts, params = submission.prompts, submission.params
        if submission.abridgements:
            return [self._abridge(submission.abridgements, self._max_prompt_len(params), submission)]
        fitted = []
        for place, prompt in enumerate(prompts):
            give_way()
            try:
                fitted.append(self._fit(prompt, self._tokens_to_keep(params), submission))
            except InvalidRequestError as error:
                if len(prompts) == 1:
                    raise
                raise InvalidRequestError(f"{error} This is about prompt[{place}].", error.param, error.code) from None
        return fitted

    def _fit(self, prompt: Prompt, keep: int | None, submission: Submission) -> Tokenized:
        images = self._checked_images(prompt, _scope_of(submission.cache_owner, submission.cache_salt or ""))
        param, text = "messages" if isinstance(prompt, Chat) else "prompt", self._text_of(prompt, images)
        longest = self._max_model_len * self.tokenizer.longest_token  # tokenizing much more could take minutes
        if text and len(text) > longest and not keep:
            raise self._too_long(f"{len(text)} characters", param)
        ending, scope = text and text[-2 * longest :], _shared_scope(submission) if self._is_caching else None
        token_ids = self._encode(ending, prompt, submission.add_special_tokens, scope, images) if text != "" else []
        placed: tuple[PromptImage, ...] = ()
        if images:
            (token_ids, placed), text = self._images.place(token_ids, images, keep), None
        elif keep and len(token_ids) > keep:
            token_ids, text = token_ids[-keep:], None
        if not token_ids:
            raise InvalidRequestError("The prompt is empty: it has no tokens.", param)
        if len(token_ids) >= self._max_model_len:
            raise self._too_long(f"{len(token_ids)} tokens", param)
        if ending is None or max(token_ids) >= self._vocab_size:  # a tokenizer's ids can be wrong in no other way
            self.check_token_ids(param, token_ids)
        return Tokenized(token_ids, text, self._generation_prompt_tokens(prompt, text, images), placed)

    def _images_in(self, prompt: Prompt) -> list[sources.ImageInput]:
        images = sources.images_in(prompt.messages) if isinstance(prompt, Chat) else []
        if images and self.why_no_images:
            raise sources.refusal(images[0].place, self.why_no_images)
        return images

    def _checked_images(self, prompt: Prompt, cache_scope: bytes | None) -> list[CheckedImage]:
        return self._images.check(images, cache_scope) if (images := self._images_in(prompt)) else []

    def _generation_prompt_tokens(self, prompt: Prompt, text: str | None, images: list[CheckedImage]) -> int:
        if not self._needs_checkpoints:
            return 0
        if isinstance(prompt, Chat) and (text or images):
            render = self._images.render if images else self.tokenizer.render_chat
            with contextlib.suppress(InvalidRequestError):
                text, history = text or render(prompt), render(replace(prompt, add_generation_prompt=False))
                if text.startswith(history):
                    return len(self.tokenizer.encode(text[len(history) :], add_special_tokens=False))
        return USUAL_GENERATION_PROMPT_TOKENS

    def _abridge(self, versions: Abridgements, max_prompt_len: int, submission: Submission) -> Tokenized:
        """The longest version within `max_prompt_len`. Failing that the shortest, which may still fit the context."""

        def fitted(steps: int) -> Tokenized | None:
            try:
                prompt = self._fit(versions.chat_after(steps), None, submission)
            except InvalidRequestError as error:
                if error.code not in (TOO_LONG, sources.TOO_MANY_IMAGES):
                    raise
                return None
            return prompt if len(prompt.token_ids) <= max_prompt_len else None

        if whole := fitted(0):
            return whole
        steps = bisect.bisect_left(range(versions.steps), True, key=lambda steps: bool(steps and fitted(steps)))
        return self._fit(versions.chat_after(steps), None, submission)

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens and min(params.truncate_prompt_tokens, self._max_model_len - 1)
        return self._max_prompt_len(params)

    def _max_prompt_len(self, params: SamplingParams) -> int:
        """The output gets half the context at most: clients send a max_tokens as large as the context."""
        context = self._max_model_len
        wanted = context // 8 if params.max_tokens is None else min(params.max_tokens, context // 2)
        return context - max(wanted, 1)

    def _text_of(self, prompt: Prompt, images: list[CheckedImage]) -> str | None:
        if isinstance(prompt, Chat) and images:
            return self._images.expand(self._images.render(prompt), images)
        if isinstance(prompt, Chat):
            return self.tokenizer.render_chat(prompt)
        return prompt if isinstance(prompt, str) else None

    def _encode(
        self,
        text: str | None,
        prompt: Prompt,
        add_special_tokens: bool | None,
        cache_scope: bytes | None,
        images: list[CheckedImage],
    ) -> list[int]:
        if text is not None:
            is_added = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
            encode = self._images.encode if images else self.tokenizer.encode
            return encode(text, add_special_tokens=is_added, cache_scope=cache_scope)
        if isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes):
            return list(prompt)
        raise InvalidRequestError(f"A prompt is text, a list of token ids or a Chat, not {prompt!r:.80}.", "prompt")

    def _too_long(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This model's maximum context length is {self._max_model_len} tokens, for the prompt and at least "
            f"one token of output. However, the prompt has {size}.",
            param,
            TOO_LONG,
        )

    def _cache_scope(self, params: SamplingParams, shared_scope: bytes) -> bytes | None:
        if params.prompt_logprobs is not None:
            return None  # a cached block has no logits
        if not self._is_caching:
            return secrets.token_bytes() if params.n > 1 else None  # its choices still share their prompt
        return shared_scope


def seed_of_choice(seed: int, number: int) -> int:
    """A choice's seed. The first keeps `seed`, as with n = 1. Counting up would repeat the next seed's choices."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, number), digest_size=8).digest()) >> 1


def _shared_scope(submission: Submission) -> bytes:
    return _scope_of(submission.cache_owner, submission.cache_salt or "", str(submission.lora_id))


def _scope_of(*parts: str) -> bytes:
    """They are hashed apart, so that no salt leads into another owner's cache."""
    return b"".join(hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in parts)


def _check_number_of_logprobs(prompts: list[Tokenized], params: SamplingParams) -> None:
    if params.prompt_logprobs is not None:
        count = params.n * (1 + params.prompt_logprobs) * sum(len(prompt.token_ids) for prompt in prompts)
        if count > MAX_PROMPT_LOGPROBS:
            raise InvalidRequestError(
                f"A request may ask for at most {MAX_PROMPT_LOGPROBS} logprobs of its prompts, alternatives "
                f"included, but this one asks for {count}. Send fewer prompts at once, or ask for fewer alternatives.",
                "prompt",
            )
