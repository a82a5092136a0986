"""Runs steps on the CPU, where `submit` does all the work."""

from collections.abc import Callable, Sequence

from torch import Tensor

from headway.engine.models.image_tokens import place_features
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.layers.lora import LoraBank
from headway.engine.models.registry import CausalLM
from headway.engine.runner.base import (
    Draws,
    ModelRunner,
    Pending,
    Samples,
    by_sequence,
    read_scores,
    score_table,
)
from headway.engine.runner.batches import integers
from headway.engine.runner.head_starts import HeadStarts
from headway.engine.runner.kv_cache import KVCache
from headway.sampling.sampler import Draw, Floats, Sample
from headway.scheduling.plan import Chunk, StepPlan
from headway.scheduling.sequence import PLACEHOLDER

SampleRows = Callable[[Floats, Sequence[Draw], Sequence[int], list[float]], list[Sample]]


class CpuRunner(ModelRunner):
    """Computes each step at once, and samples its rows one by one."""

    def __init__(self, model: CausalLM, cache: KVCache, sampler: SampleRows, loras: LoraBank | None = None) -> None:
        super().__init__(model, cache, Tensor.cpu, loras)
        self._sampler = sampler
        self._latest: Samples = {}
        fused = model if isinstance(model, Decoder) and model.fused_blocks else None
        # A recurrence can't take up some of a chunk's rows without the others.
        self._head_starts = HeadStarts(fused, cache.layers) if fused and not cache.costs.state_blocks else None

    @property
    def resumes(self) -> bool:
        """Whether a step gives way within a layer, and its tokens later go on from there."""
        return self._head_starts is not None

    def reset(self) -> None:
        super().reset()
        if self._head_starts:
            self._head_starts.clear()

    def _forward(self, plan: StepPlan, between_layers: Callable[[], None]) -> tuple[Tensor, Tensor]:
        if not (self._head_starts and isinstance(self._model, Decoder)):
            return super()._forward(plan, between_layers)
        token_ids, batch = self._inputs(plan.chunks)
        hidden, residual = self._model.embed(token_ids)
        place_features(hidden, batch)
        self._was_resumed = self._head_starts.run(plan.chunks, hidden, batch, between_layers)
        self._model.norm.forward(hidden, residual)
        return token_ids, hidden

    def _token_ids(self, chunks: Sequence[Chunk]) -> Tensor:
        return integers([token_id for chunk in chunks for token_id in self._filled(chunk.sequence_id, chunk.token_ids)])

    def _score(self, logits: Tensor, next_ids: Tensor, alternatives: int) -> Pending:
        scores = read_scores(score_table(logits, next_ids, alternatives))
        return lambda: scores

    def _sample(self, logits: Tensor | None, draws: Draws, token_ids: Tensor, rows: Tensor) -> Pending:
        in_order = [draw for own in draws.values() for draw in own]
        last_token_ids = list(map(token_ids.tolist().__getitem__, rows.tolist()))
        row_seconds: list[float] = []
        samples = [] if logits is None else self._sampler(logits.numpy(), in_order, last_token_ids, row_seconds)
        owners = (sequence_id for sequence_id, own in draws.items() for _ in own)
        for sequence_id, seconds in zip(owners, row_seconds, strict=True):
            self._sampling_s[sequence_id] += seconds
        self._latest = by_sequence(samples, draws)
        return lambda: samples

    def _filled(self, sequence_id: int, token_ids: Sequence[int]) -> Sequence[int]:
        if token_ids and token_ids[-1] == PLACEHOLDER:
            return [*token_ids[:-1], self._latest[sequence_id][0].token_id]
        return token_ids
