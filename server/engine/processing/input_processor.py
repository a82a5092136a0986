"""Checks requests and puts them in the core's terms, so that nothing invalid reaches it."""

import hashlib
import random
import secrets
from dataclasses import replace

import msgspec

from headway.engine.config import EngineConfig
from headway.engine.process.messages import EngineCoreRequest, EngineInfo, Vocabulary
from headway.engine.processing.output_processor import OutputProcessor
from headway.engine.processing.prompts import PromptReader, Tokenized
from headway.engine.processing.stops import Stops
from headway.engine.processing.submission import Submission
from headway.engine.processing.tokenizer import Tokenizer
from headway.errors import InvalidRequestError
from headway.sampling.grammar import Grammar, blaming, to_lark
from headway.sampling.matchers import check_grammar
from headway.sampling.params import SamplingParams

RANDOM_SEED = -1  # as in vLLM and llama.cpp
MAX_PROMPT_LOGPROBS = 2**20  # in a request, alternatives included: each takes a few hundred bytes on its way out


def seed_of_choice(seed: int, number: int) -> int:
    """The first keeps the seed, and so gives the answer of n = 1. Counting up would repeat the next seed's choices."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed % 2**64, number), digest_size=8).digest()) >> 1


class InputProcessor:
    """Safe to call from several threads."""

    def __init__(self, config: EngineConfig, model: EngineInfo, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.reader = PromptReader(tokenizer, model.max_model_len, model.vocab_size)
        self._model = model
        every_eos = model.eos_token_ids | tokenizer.eos_token_ids
        self._eos_token_ids = frozenset(token_id for token_id in every_eos if 0 <= token_id < model.vocab_size)
        self._seeds = random.Random(config.seed)
        self._is_caching = config.enable_prefix_caching

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.to_json(), self._model.vocab_size, sorted(self._eos_token_ids))

    def create(self, request_id: int, submission: Submission) -> list[OutputProcessor]:
        """One for each choice. The core knows a choice by the request's id plus the choice's index."""
        params, context = submission.params, self._model.max_model_len
        self.reader.check_token_ids("logit_bias", params.logit_bias)
        self.reader.check_token_ids("stop_token_ids", params.stop_token_ids)
        prompts = self.reader.fit_all(submission)
        _check_number_of_logprobs(prompts, params)
        stops = Stops(params.stop, self.tokenizer)
        # A grammar that is complete allows nothing but EOS.
        eos_token_ids = () if params.ignore_eos and not submission.is_guided else self._eos_token_ids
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
            )
            for number in range(params.n):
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

    def _cache_scope(self, params: SamplingParams, shared_scope: bytes) -> bytes | None:
        if params.prompt_logprobs is not None:
            return None  # a cached block has no logits
        if not self._is_caching:
            return secrets.token_bytes() if params.n > 1 else None  # its choices still share their prompt
        return shared_scope


def _shared_scope(submission: Submission) -> bytes:
    """The owner and the salt are hashed apart, so that no salt leads into another owner's cache."""
    parts = submission.cache_owner, submission.cache_salt or ""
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
