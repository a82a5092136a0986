"""Sets up a draft model beside the model: its share of the memory, its runner, and what its passes cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from headway.engine.config import EngineConfig
from headway.engine.core.startup.capacity import Sizes
from headway.engine.core.startup.profiler import Profiler
from headway.engine.models.layers.decoder import Decoder
from headway.engine.models.loader import check_has_predictor, load_model
from headway.engine.models.registry import CausalLM
from headway.engine.models.spec import ModelSpec
from headway.engine.runner.base import ModelRunner
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.cpu import CpuRunner
from headway.engine.runner.drafting import DraftRunner, WithVocabulary
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.mtp import HiddenStates, MtpHead, MtpRunner, hidden_layout
from headway.engine.runner.sampler import open_cpu_sampler, open_sampler
from headway.engine.weights.loader import WeightLoader
from headway.errors import StartupError, starting
from headway.scheduling.limits import DraftModelLimits
from headway_kernels.gpu import Gpu

NO_WINDOWS = 0  # as a layout's context, it makes every layer keep all its tokens
MAX_RECURRENT_SEQUENCES = 8  # each takes tens of megabytes, and drafts pay least in large batches


class Started(NamedTuple):
    """A model that is ready to run."""

    model: CausalLM
    cache: KVCache
    runner: ModelRunner


@contextmanager
def about_the_draft() -> Iterator[None]:
    """Says whose an error is, since the code that loads models speaks of "the model" and its flags."""
    try:
        with starting("load it"):
            yield
    except StartupError as error:
        raise StartupError(f"The draft model in --speculative-config can't be used. {error}") from error


class DraftBuilder:
    """The draft's cache has a twin of each of the model's blocks, and after those the blocks of its own states."""

    runner_class = DraftRunner

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, weights: WeightLoader, sizes: Sizes, vocab_size: int
    ) -> None:
        """`sizes` and `vocab_size` are the model's."""
        speculation = config.speculation
        assert speculation
        self._config = config
        self._spec = spec
        self._weights = weights
        self._backend = backend = weights.backend
        self._vocab_size = vocab_size
        self._is_eager = config.enforce_eager if speculation.enforce_eager is None else speculation.enforce_eager
        self._context = min(sizes.context, spec.max_positions)
        self._layout = plan_layout(spec.caches, backend.kv_bytes_per_slot, config.block_size, NO_WINDOWS)
        longest, sequences = speculation.max_model_len or self._context, min(sizes.slots, MAX_RECURRENT_SEQUENCES)
        self._limits = DraftModelLimits((), min(longest, self._context), self._layout.costs.state_blocks, sequences)
        self.block_bytes = self._layout.block_bytes
        weight_bytes = int(weights.source.count * backend.bytes_per_weight(weights.bits))
        self.fixed_bytes = weight_bytes + self._limits.all_state_blocks * self.block_bytes

    def load(self) -> None:
        with about_the_draft():
            model = load_model(self._spec, self._weights, self._context)
        self._model = WithVocabulary(model, self._spec.vocab_size, self._vocab_size)

    def start(self, beside: Started, gpu: Gpu | None, sizes: Sizes) -> Started:
        model = self._model_beside(beside, gpu)
        cache = KVCache(self._backend, self._layout, beside.cache.scratch_block + self._limits.all_state_blocks)
        if not gpu:
            return Started(model, cache, CpuRunner(model, cache, open_cpu_sampler(self._backend)))
        sampler = open_sampler(self._config, gpu, self._vocab_size, sizes.slots)
        runner = GpuRunner(model, cache, gpu, sampler, slots=sizes.slots, context=sizes.context)
        if not self._is_eager:
            runner.record_graphs(sizes.step_tokens)
        self._profiler(started := Started(model, cache, runner), sizes, gpu.synchronize).warm_up(0)
        return started

    def measured(
        self, started: Started, sizes: Sizes, synchronize: Callable[[], None], trial_tokens: int
    ) -> tuple[DraftRunner, DraftModelLimits]:
        cost = self._profiler(started, sizes, synchronize).measure_step_cost(trial_tokens)
        first_state_block = started.cache.scratch_block - self._limits.all_state_blocks
        limits = replace(self._limits, cost_weights=cost.weights, first_state_block=first_state_block)
        return self.runner_class(started.runner, in_rows=isinstance(started.runner, GpuRunner)), limits

    def _model_beside(self, started: Started, gpu: Gpu | None) -> CausalLM:
        return self._model

    def _profiler(self, started: Started, sizes: Sizes, synchronize: Callable[[], None]) -> Profiler:
        own_sizes = replace(sizes, context=min(sizes.context, self._context))
        return Profiler(started.runner, started.cache, own_sizes, synchronize)


class MtpBuilder(DraftBuilder):
    """For the model's own head, whose weights are loaded and counted with the model's."""

    runner_class = MtpRunner

    def __init__(self, config: EngineConfig, spec: ModelSpec, weights: WeightLoader, sizes: Sizes) -> None:
        check_has_predictor(spec, weights.source)
        own_spec = replace(spec, caches=(spec.caches[spec.last_attention_layer],))
        super().__init__(config, own_spec, weights, sizes, spec.vocab_size)
        self._hidden_layout = hidden_layout(config.block_size, spec.hidden_size)
        self.block_bytes += self._hidden_layout.block_bytes
        self.fixed_bytes = 0

    def load(self) -> None:
        """There is nothing left to load."""

    def measured(
        self, started: Started, sizes: Sizes, synchronize: Callable[[], None], trial_tokens: int
    ) -> tuple[DraftRunner, DraftModelLimits]:
        measured = super().measured(started, sizes, synchronize, trial_tokens)
        assert isinstance(started.model, MtpHead)
        started.runner.on_hidden = started.model.hidden_states.keep_last  # trial steps have no block for that
        return measured

    def _model_beside(self, started: Started, gpu: Gpu | None) -> CausalLM:
        assert isinstance(started.model, Decoder)
        assert started.model.predictor
        upload = gpu.upload if gpu else Tensor.cpu
        hidden_states = HiddenStates(self._backend, self._hidden_layout, started.cache.scratch_block, upload)
        started.runner.on_hidden, started.cache.companion = hidden_states.keep_all, hidden_states.cache
        return MtpHead(started.model.predictor, hidden_states)
