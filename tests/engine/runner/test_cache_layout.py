"""What sequences take of the cache in models with windows or recurrent states."""

import itertools
from pathlib import Path

import pytest
from checkpoints import byte_level_tokenizer, save_tiny_family, save_tiny_model
from in_process import load_untimed_core
from traffic import TINY_TOKEN_BYTES

from headway import Chat, EngineConfig, LLMEngine, SamplingParams, StartupError
from headway.engine.models.caches import KVSpec, StateSpec
from headway.engine.process.messages import EngineCoreRequest
from headway.engine.runner.cache_layout import plan_layout
from headway_kernels.layers import DeltaHeads, Heads

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=1)
# As Qwen3.5's does, it opens the reasoning for the model, and leaves that out of past turns.
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def windows_and_full(layers, every, window, sliding, full):
    return [KVSpec(full) if (layer + 1) % every == 0 else KVSpec(sliding, window) for layer in range(layers)]


PUBLISHED = {
    "Mistral 7B": [KVSpec(Heads(32, 8, 128), 4096)] * 32,
    "gpt-oss": windows_and_full(24, 2, 128, Heads(64, 8, 64), Heads(64, 8, 64)),
    "Gemma 3 1B": windows_and_full(26, 6, 512, Heads(4, 1, 256), Heads(4, 1, 256)),
    "Gemma 3 27B": windows_and_full(62, 6, 1024, Heads(32, 16, 128), Heads(32, 16, 128)),
    "Gemma 4 26B": windows_and_full(30, 6, 1024, Heads(16, 8, 256), Heads(16, 2, 512)),
    "Gemma 4 31B": windows_and_full(60, 6, 1024, Heads(32, 16, 256), Heads(32, 4, 512)),
}


def slot_bytes(heads):
    return 2 * heads.cached_vectors * heads.size


@pytest.mark.parametrize("caches", PUBLISHED.values(), ids=PUBLISHED)
def test_published_shapes_at_eight_windows_take_under_a_quarter_more_than_they_need_and_never_overlap(caches):
    layout, length = plan_layout(caches, slot_bytes, 16, context=10**6), 8 * caches[0].window
    needed = sum((each.window or length) * slot_bytes(each.heads) for each in caches)
    assert needed < layout.costs.least_blocks(length, 16) * layout.block_bytes < 1.25 * needed
    windows = [None] * layout.costs.keeps_all + list(layout.costs.windows)
    assert [windows[place.table] for place in layout.places] == [each.window for each in caches]
    spans = [(place.table, place.plane, *place.bytes.indices(layout.plane_bytes)[:2]) for place in layout.places]
    assert [stop - start for *_, start, stop in spans] == [16 * slot_bytes(each.heads) for each in caches]
    assert all(one[:2] != other[:2] or one[3] <= other[2] for one, other in itertools.pairwise(sorted(spans)))


def test_window_that_the_context_never_fills_is_full_attention_and_shared_kv_takes_nothing():
    heads = Heads(4, 1, 64)
    layout = plan_layout([KVSpec(heads, 512), KVSpec(heads), KVSpec(heads, 512, source=0)], slot_bytes, 16, 512)
    assert (layout.costs.needs_checkpoints, layout.block_bytes) == (False, 2 * 16 * slot_bytes(heads))
    assert layout.places[2] == layout.places[0] != layout.places[1]


def test_state_of_qwen3_5s_shape_fills_its_blocks():
    state, attention = StateSpec(DeltaHeads(16, 16, 128, 128, 4)), KVSpec(Heads(8, 2, 256))
    layout = plan_layout([state, state, state, attention] * 6, slot_bytes, 16, 4096)
    assert layout.block_bytes == 6 * 16 * slot_bytes(attention.heads)
    assert layout.costs.state_blocks * layout.block_bytes == pytest.approx(18 * 4 * (16 * 128**2 + 3 * 6144), rel=0.01)


def test_model_with_a_window_serves_eight_windows_from_a_quarter_more_than_one(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=64, max_position_embeddings=1024)
    prompt = [5 + each % 300 for each in range(8 * 64)]
    tight = LLMEngine(EngineConfig(folder, kv_cache_memory_bytes=80 * TINY_TOKEN_BYTES))
    (output,), (expected,) = (each.generate([prompt], GREEDY) for each in (tight, LLMEngine(EngineConfig(folder))))
    assert (tight.max_model_len, output.preemptions, output.logprobs) == (1024, 0, expected.logprobs)


def test_decoding_request_holds_little_more_than_its_window_in_a_large_cache(tmp_path):
    core, info = load_untimed_core(EngineConfig(save_tiny_family(tmp_path, "gpt_oss", sliding_window=48)))
    core.add(EngineCoreRequest(0, [5] * 8 * 48, 8 * 48, 8 * 48 + 20, frozenset(), GREEDY, 0, 0, 0, cache_scope=b"all"))
    held = []
    while core.has_work:
        report = core.step()
        held += [report.load.kv_usage * info.cache_bytes] * len(report.tokens)
    needed = (8 * 48 + 48) * TINY_TOKEN_BYTES / 2
    assert needed < max(held) < 1.25 * needed


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = save_tiny_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    Path(folder, "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


def test_hybrids_second_turn_goes_on_from_the_block_in_which_the_template_drops_the_reasoning(hybrid):
    engine, fresh = (LLMEngine(EngineConfig(hybrid, enable_prefix_caching=each)) for each in (True, False))
    for length in range(40, 56, 3):
        first = [{"role": "user", "content": "XYZUVW"[length % 16 // 3] * length}]
        second = Chat([*first, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}])
        (before,), (after,) = engine.generate([Chat(first)], GREEDY), engine.generate([second], GREEDY)
        same = before.prompt_tokens - len(byte_level_tokenizer().tokenize("<think>\n"))
        assert after.cached_tokens == same - same % 16
        assert after.logprobs == fresh.generate([second], GREEDY)[0].logprobs


def test_cache_too_small_for_two_states_is_refused_with_the_size_that_would_do(hybrid):
    with pytest.raises(StartupError, match=r"must be at least (\d+)") as refusal:
        LLMEngine(EngineConfig(hybrid, kv_cache_memory_bytes=20_000))
    least = int(str(refusal.value).split("least ")[1].split(",")[0])
    engine = LLMEngine(EngineConfig(hybrid, kv_cache_memory_bytes=least))
    assert (engine.max_model_len, len(engine.generate([[5, 6]], GREEDY)[0].token_ids)) == (16, 14)
