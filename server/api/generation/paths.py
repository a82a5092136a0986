"""Which of the routes that run a model each kind of model can serve."""

from headway.engine.pooling import PoolingSpec
from headway.errors import InvalidRequestError

GENERATING_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
EMBEDDING_PATHS = ("/v1/embeddings",)
SCORING_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score")


def check_path(path: str, pooling: PoolingSpec | None) -> None:
    """Refuses a route that the model can't serve, and names those that it can."""
    paths: tuple[str, ...]
    if pooling is None:
        kind, paths = "generates text", GENERATING_PATHS
    elif pooling.task == "embed":
        kind, paths = "makes embeddings", EMBEDDING_PATHS + SCORING_PATHS
    else:
        kind, paths = "scores pairs of texts", SCORING_PATHS
    if path not in paths:
        advice = " For embeddings, start a server with a model that makes them." if pooling is None else ""
        problem = f"This model {kind}, so it can't serve {path}. It serves {', '.join(paths)}.{advice}"
        raise InvalidRequestError(problem, "model", "unsupported_task")
