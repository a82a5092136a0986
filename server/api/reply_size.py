"""How large a reply is, and how large it may be. Its size is the number of tokens in it, alternatives included."""

from dataclasses import replace

from headway.engine.processing.outputs import RequestOutput
from headway.engine.processing.submission import Submission
from headway.errors import InvalidRequestError

MAX_REPLY_SIZE = 2**22  # for a reply that isn't streamed, which lies in memory whole


def size_of(output: RequestOutput) -> int:
    scored = (*output.prompt_logprobs, *output.logprobs)
    return len(output.prompt_logprobs) + len(output.token_ids) + sum(len(token.top_logprobs) for token in scored)


def within_limit(submission: Submission, context: int, *, is_asked: bool) -> Submission:
    """Refuses too large a reply if the request itself asked for its `max_tokens`. A default is cut to the limit."""
    params = submission.params
    width = submission.choices * (1 + (params.logprobs or 0))
    longest = MAX_REPLY_SIZE // width
    if submission.targets.streamed or context <= longest:
        return submission
    if (asked := (params.max_tokens or 0) if is_asked else params.min_tokens) > longest:
        raise InvalidRequestError(
            f"A reply that isn't streamed may hold at most {MAX_REPLY_SIZE} tokens, alternatives included, but "
            f"{submission.choices} choices of {min(asked, context)} tokens with {params.logprobs or 0} alternatives "
            f"make {width * min(asked, context)}. Stream it, or ask for at most {longest} tokens in each choice.",
            "max_tokens" if is_asked else "min_tokens",
        )
    max_tokens = longest if params.max_tokens is None else min(params.max_tokens, longest)
    return replace(submission, params=replace(params, max_tokens=max_tokens))
