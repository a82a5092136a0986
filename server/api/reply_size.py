"""How large a reply is, and how large it may be. Its size is the number of tokens in it, alternatives included."""

from dataclasses import replace

from headway.engine.outputs import RequestOutput
from headway.engine.submission import Submission
from headway.errors import InvalidRequestError

MAX_REPLY_SIZE = 2**22  # unless it is streamed: each token waits in memory for the last


def size_of(output: RequestOutput) -> int:
    scored = (*output.prompt_logprobs, *output.logprobs)
    return len(output.prompt_logprobs) + len(output.token_ids) + sum(len(token.top_logprobs) for token in scored)


def within_limit(submission: Submission, context: int) -> Submission:
    """Refuses a request that asks for too large a reply. One that names no length gets the longest that is allowed."""
    params = submission.params
    width = submission.choices * (1 + (params.logprobs or 0))
    longest = MAX_REPLY_SIZE // width
    if submission.targets.streamed or context <= longest:
        return submission
    if (asked := params.max_tokens or params.min_tokens) > longest:
        raise InvalidRequestError(
            f"A reply that isn't streamed may hold at most {MAX_REPLY_SIZE} tokens, alternatives included, but "
            f"{submission.choices} choices of {min(asked, context)} tokens with {params.logprobs or 0} alternatives "
            f"make {width * min(asked, context)}. Stream it, or ask for at most {longest} tokens in each choice.",
            "max_tokens" if params.max_tokens else "min_tokens",
        )
    return replace(submission, params=replace(params, max_tokens=longest)) if params.max_tokens is None else submission
