"""Sets up a draft model beside the model: its share of the memory, its runner, and what its passes cost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from headway.engine.config import EngineConfig
from headway.engine.core.capacity import Sizes
from headway.engine.core.profiler import Profiler
from headway.engine.models.loader import load_model
from headway.engine.models.registry import CausalLM
from headway.engine.models.spec import ModelSpec
from headway.engine.runner.base import Runner
from headway.engine.runner.cache_layout import plan_layout
from headway.engine.runner.drafting import DraftRunner, WithVocabulary
from headway.engine.runner.gpu import GpuRunner
from headway.engine.runner.kv_cache import KVCache
from headway.engine.runner.sampler import open_sampler
from headway.engine.weights.loader import WeightLoader
from headway.errors import StartupError, starting
from headway.scheduling.plan import DraftModelLimits
from headway_kernels.gpu import Gpu

NO_WINDOWS = 0  # as a layout's context, it makes every layer keep all its tokens
MAX_RECURRENT_SEQUENCES = 8  # each takes tens of megabytes, and drafts pay least in large batches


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

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, weights: WeightLoader, sizes: Sizes, vocab_size: int
    ) -> None:
        """`sizes` and `vocab_size` are the model's."""
        speculation = config.speculation
        assert speculation
        self._config = config
        self._is_eager = config.enforce_eager if speculation.enforce_eager is None else speculation.enforce_eager
        self._vocab_size = vocab_size
        self._spec = spec
        self._weights = weights
        self._context = min(sizes.context, spec.max_positions)
        self._layout = plan_layout(spec.caches, weights.backend.kv_bytes_per_slot, config.block_size, NO_WINDOWS)
        sequences = min(sizes.slots, MAX_RECURRENT_SEQUENCES)
        longest = min(self._context, speculation.max_model_len or self._context)
        self._limits = DraftModelLimits((), longest, self._layout.costs.state_blocks, sequences)
        self.block_bytes = self._layout.block_bytes
        weight_bytes = int(weights.source.count * weights.backend.bytes_per_weight(weights.bits))
        self.fixed_bytes = weight_bytes + self._limits.all_state_blocks * self.block_bytes

    def load(self) -> CausalLM:
        with about_the_draft():
            model = load_model(self._spec, self._weights, self._context)
        return WithVocabulary(model, self._spec.vocab_size, self._vocab_size)

    def allocate_cache(self, blocks: int) -> KVCache:
        return KVCache(self._weights.backend, self._layout, blocks + self._limits.all_state_blocks)

    def start_on_gpu(self, model: CausalLM, cache: KVCache, gpu: Gpu, sizes: Sizes) -> Runner:
        sampler = open_sampler(self._config, gpu, self._vocab_size, sizes.slots)
        runner = GpuRunner(model, cache, gpu, sampler, slots=sizes.slots, context=sizes.context)
        if not self._is_eager:
            runner.record_graphs(sizes.step_tokens)
        Profiler(runner, cache, self._narrowed(sizes), gpu.synchronize).warm_up(draft_tokens=0)
        return runner

    def measured(
        self, runner: Runner, cache: KVCache, sizes: Sizes, synchronize: Callable[[], None], trial_tokens: int
    ) -> tuple[DraftRunner, DraftModelLimits]:
        profiler = Profiler(runner, cache, self._narrowed(sizes), synchronize)
        limits = replace(
            self._limits,
            cost_weights=profiler.measure_step_cost(trial_tokens).weights,
            first_state_block=cache.scratch_block - self._limits.all_state_blocks,
        )
        return DraftRunner(runner, in_rows=self._weights.backend.device.type != "cpu"), limits

    def _narrowed(self, sizes: Sizes) -> Sizes:
        """For trial steps, which must stay within the draft's context."""
        return replace(sizes, context=min(sizes.context, self._context))
