"""The routes of a model that embeds or scores, in vLLM's shapes.

adapter.py has what they share. embeddings.py is the shortest example.
"""

from headway.api.pooling.adapter import PoolingAdapter
from headway.api.pooling.embeddings import EmbeddingAdapter
from headway.api.pooling.scores import RerankAdapter, ScoreAdapter

POOLING_ADAPTERS: dict[str, type[PoolingAdapter]] = {
    path: each for each in (EmbeddingAdapter, RerankAdapter, ScoreAdapter) for path in (each.path, *each.other_paths)
}
