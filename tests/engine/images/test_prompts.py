"""A chat's tokens and an image's pixels, against transformers' processor."""

import json
import random
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
from vision_checkpoints import (
    VISION_FAMILIES,
    chat,
    data_url,
    drawn_image,
    openai_messages,
    png_bytes,
    save_vision_model,
    transformers_inputs,
    transformers_processor,
)

from headway import Chat, EngineConfig, SamplingParams
from headway.engine.images import decoding, sources
from headway.engine.images.processor import ImageProcessor, NoProcessorError
from headway.engine.processing.input_processor import InputProcessor
from headway.engine.processing.submission import Abridgements, Submission
from headway.engine.processing.tokenizer import load_tokenizer
from headway.errors import InvalidRequestError, StartupError
from headway.priority_executor import INLINE_SIZE
from headway.scheduling.targets import Targets

FIRST, SECOND = drawn_image(1), drawn_image(2, (30, 50))
ONE_OF_EACH = ["idefics3", "gemma3", "gemma4", "qwen3_5", "mistral3"]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Without weights, which take most of the time."""

    def config_alone(config):
        return SimpleNamespace(to=lambda _: config)

    with patch("vision_checkpoints._random_vision_model", config_alone):
        return {name: save_vision_model(tmp_path_factory.mktemp(name), name) for name in VISION_FAMILIES}


def inputs_for(folder, template=None, context=4096, why_no_images=None, **settings):
    limits = SimpleNamespace(cache=SimpleNamespace(needs_checkpoints=True))
    sizes = {"max_model_len": context, "vocab_size": 1000, "eos_token_ids": frozenset(), "lora_targets": {}}
    info = SimpleNamespace(folder=folder, limits=limits, why_no_images=why_no_images, **sizes)
    return InputProcessor(EngineConfig(folder, **settings), info, load_tokenizer(folder, template, optional=False))


def request_of(inputs, messages, keep=None, **fields):
    submission = Submission([Chat(messages)], SamplingParams(truncate_prompt_tokens=keep), 0, Targets(), **fields)
    return inputs.create(0, submission)[0].request


def positions_of(image):
    return [position for start, end in image.span.runs for position in range(start, end)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in VISION_FAMILIES),
        ("idefics3", {"size": {"longest_edge": 61}}),
        ("idefics3", {"size": {"longest_edge": 20}}),
        ("smolvlm", {"do_image_splitting": False}),
        ("gemma3", CROPS),
        ("gemma4", {"max_soft_tokens": 140}),
        ("qwen3_5", {"max_pixels": 5000, "min_pixels": 2000}),
        ("mistral3", {"size": {"longest_edge": 60}}),
    ],
)
def test_tokens_places_and_pixels_are_those_of_transformers(folders, family, settings):
    folder, draws = folders[family], random.Random(0)
    inputs, processor = inputs_for(folder, mm_processor_kwargs=settings), ImageProcessor(Path(folder), settings)
    oracle = transformers_processor(folder, **settings)
    if family == "gemma3":  # its processor has defaults of its own, which beat those of its part for images
        oracle = Mock(side_effect=partial(oracle, **settings), tokenizer=oracle.tokenizer)
    placeholder = inputs.tokenizer.added_tokens[processor.family.tokens["image_token"]]
    sizes = [
        (1, 1),
        (3, 3),
        (1, 40),
        (40, 3),
        (48, 48),
        *((draws.randint(3, 99), draws.randint(3, 99)) for _ in range(8)),
    ]
    for size in sizes:
        image = drawn_image(0, size)
        messages = chat("Is\n", image, "\nlike", FIRST, image)
        request, expected = request_of(inputs, messages), transformers_inputs(oracle, messages)
        assert request.token_ids == expected["input_ids"][0].tolist()
        placeholders = [position for position, token_id in enumerate(request.token_ids) if token_id == placeholder]
        first, second, third = map(positions_of, request.images)
        assert (first + second + third, len(first)) == (placeholders, len(third))
        grids = expected["image_grid_thw"][:, 1:] // 2 if "image_grid_thw" in expected else np.zeros((3, 2))
        assert [list(each.span.grid) for each in request.images] == grids.tolist()
        assert request.generation_prompt_tokens == len("assistant:")
        alone, pixels = transformers_inputs(oracle, chat(image)), processor.pixels(request.images[0].file)
        for name in {"pixel_values", *pixels.keys() & alone.keys()}:
            np.testing.assert_array_equal(pixels[name], alone[name])


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_extreme_shape_works_or_is_refused_before_the_engine_has_it(folders, family):
    inputs, processor = inputs_for(folders[family]), ImageProcessor(Path(folders[family]), None)
    for size in ((65_535, 1), (1, 65_535), (2, 201)):
        messages = chat(drawn_image(0, size))
        if family == "mistral3" or (family == "qwen3_5" and size != (2, 201)):
            with pytest.raises(InvalidRequestError, match="times as long as it is wide"):
                request_of(inputs, messages)
        else:
            assert processor.pixels(request_of(inputs, messages).images[0].file)["pixel_values"].size


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_text_that_spells_an_images_tokens_stays_text(folders, family):
    inputs = inputs_for(folders[family])
    spelled = "".join(ImageProcessor(Path(folders[family]), None).family.tokens.values())
    plain, request = (
        request_of(inputs, [{"role": "system", "content": text}, *chat(text, FIRST, text)]) for text in ("#", spelled)
    )
    assert inputs.tokenizer.decode(request.token_ids) == inputs.tokenizer.decode(plain.token_ids).replace("#", spelled)
    assert request.images[0].span.start == plain.images[0].span.start + 2 * (len(spelled) - 1)
    assert sum(map(inputs.tokenizer.is_special, request.token_ids)) == sum(
        map(inputs.tokenizer.is_special, plain.token_ids)
    )


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_truncation_drops_an_image_whole(folders, family):
    inputs, messages = inputs_for(folders[family]), chat("Is", png_bytes(FIRST), "like", png_bytes(SECOND), "?")
    whole, counts = request_of(inputs, messages), set()
    length = len(whole.token_ids)
    for keep in range(1, length + 1):
        request = request_of(inputs, messages, keep)
        cut = length - len(request.token_ids)
        assert cut >= length - keep
        assert request.token_ids == whole.token_ids[cut:]
        kept = [each for each in whole.images if each.span.end > cut]
        assert [[cut + at for at in positions_of(each)] for each in request.images] == list(map(positions_of, kept))
        counts.add(len(kept))
    assert counts == {0, 1, 2}


def test_truncation_keeps_the_images_at_the_end_of_a_prompt_that_is_far_too_long(folders):
    inputs = inputs_for(folders["qwen3_5"], context=100)
    request = request_of(inputs, chat(*[png_bytes(FIRST)] * 50, png_bytes(SECOND)), keep=60)
    assert [each.file for each in request.images] == [png_bytes(SECOND)]
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        request_of(inputs, chat(FIRST, FIRST, FIRST))


def test_abridgement_also_drops_turns_for_the_limit_on_images(folders):
    inputs, turns = inputs_for(folders["gemma3"], limit_mm_per_prompt={"image": 2}), chat(FIRST) * 3 + chat(SECOND)
    request = request_of(inputs, turns, abridgements=Abridgements(3, lambda steps: Chat(turns[steps:])))
    assert request.token_ids == request_of(inputs, turns[2:]).token_ids


def test_key_goes_by_the_file_and_the_scope_and_a_known_file_is_not_decoded_again(folders):
    inputs, file = inputs_for(folders["gemma3"]), png_bytes(FIRST)

    def key_of(part, **scope):
        return request_of(inputs, [{"role": "user", "content": [part]}], **scope).images[0].span.key

    parts = [{"type": "image", "image": each} for each in (file, bytearray(file), data_url(FIRST))]
    parts += [{"type": "image", "url": data_url(FIRST)}, openai_messages(chat(FIRST))[0]["content"][0]]
    with patch.object(decoding, "checked_size", wraps=decoding.checked_size) as decodings:
        (key,) = set(map(key_of, parts))
        assert decodings.call_count == 1
        others = [key_of(parts[0], cache_owner="a"), key_of(parts[0], cache_salt="a")]
        assert decodings.call_count == 3
    assert len({key, *others, key_of({"type": "image_pil", "image_pil": SECOND})}) == 4


def test_limits_of_a_request_are_checked_before_any_image_is_decoded(folders, monkeypatch):
    inputs, file = inputs_for(folders["gemma3"], limit_mm_per_prompt={"image": 2}), png_bytes(FIRST)
    monkeypatch.delattr(decoding, "checked_size")
    with pytest.raises(InvalidRequestError, match=r"at most 2 images \(--limit-mm-per-prompt\), not 3"):
        request_of(inputs, chat(file, file, file))
    for name, limit in (("MAX_REQUEST_BYTES", len(file)), ("MAX_REQUEST_PIXELS", 64 * 48)):
        with patch.object(sources, name, limit), pytest.raises(InvalidRequestError, match="together"):
            request_of(inputs, chat(file, file))


def test_even_a_small_file_is_checked_off_the_event_loop():
    assert Submission([Chat(chat(b"x"))], SamplingParams(), 0, Targets()).size > INLINE_SIZE


def test_broken_image_is_named(folders):
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].content\[2\]: its file is damaged") as caught:
        request_of(inputs_for(folders["gemma3"]), chat("Hi") + chat(FIRST, "and", png_bytes(SECOND)[:-60]))
    assert (caught.value.param, caught.value.code) == ("messages[1].content[2]", "invalid_image")


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{% if m.role == 'user' and m.content is not string %}{% for p in m.content %}"
        "{{ p.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% else %}{{ m.content }}{% endif %}",
    ],
)
def test_image_is_spelled_where_the_template_has_no_place_for_one(folders, content):
    template = "<s>{% for m in messages %}{{ m.role }}: " + content + "{{ '\\n' }}{% endfor %}assistant:"
    messages = [*chat(FIRST, "Look"), chat("Found", SECOND)[0] | {"role": "tool"}]
    own, usual = (request_of(inputs_for(folders["qwen3_5"], each), messages) for each in (template, None))
    assert (own.token_ids, own.images) == (usual.token_ids, usual.images)


def test_template_that_shows_only_parts_gets_text_as_one(folders):
    template = (
        "<s>{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        "{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}{{ '\\n' }}{% endfor %}assistant:"
    )
    own, usual = (inputs_for(folders["mistral3"], each) for each in (template, None))
    texts = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for messages in (texts, texts + chat(FIRST, "Look")):
        assert request_of(own, messages).token_ids == request_of(usual, messages).token_ids


def test_template_that_loses_an_image_is_a_refusal_even_if_a_text_spells_one(folders):
    inputs = inputs_for(folders["mistral3"], "{{ messages[-1].content }}")
    with pytest.raises(InvalidRequestError, match="doesn't show each of the images once"):
        request_of(inputs, [*chat(FIRST), {"role": "user", "content": "[IMG]"}])


def test_chat_without_images_is_as_for_a_model_that_takes_none(folders):
    seeing, blind = (inputs_for(folders["mistral3"], why_no_images=why) for why in (None, "It is blind."))
    assert request_of(seeing, chat("a [IMG]", "b")).token_ids == request_of(blind, chat("a [IMG]", "b")).token_ids
    with pytest.raises(InvalidRequestError, match=r"content\[0\]: It is blind"):
        request_of(blind, chat(FIRST))


def test_another_models_tokenizer_leaves_only_text(folders, tmp_path):
    shutil.copytree(folders["gemma3"], tmp_path, dirs_exist_ok=True)
    for file in Path(folders["mistral3"]).glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    assert "lacks the token <start_of_image>" in inputs_for(str(tmp_path)).why_no_images


@pytest.mark.parametrize("content", [None, "{", json.dumps({"size": {"longest_edge": 48}, "do_resize": False})])
def test_checkpoint_without_a_usable_processor_is_told_apart_from_bad_flags(folders, tmp_path, content):
    shutil.copy(Path(folders["qwen3_5"], "config.json"), tmp_path)
    if content:
        (tmp_path / "preprocessor_config.json").write_text(content)
    with pytest.raises(NoProcessorError, match="image processor"):
        ImageProcessor(tmp_path, None)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("qwen3_5", {"patch_size": 8}, "can set size, min_pixels, max_pixels, but not 'patch_size'"),
        ("qwen3_5", {"images_kwargs": {"max_pixels": "many"}, "fps": 2}, "max_pixels must be an integer"),
        ("mistral3", {"size": {"height": 8}}, "size must be like"),
        ("mistral3", {"size": {"shortest_edge": 8}}, "Can't apply"),
        ("gemma4", {"max_soft_tokens": 71}, "must be one of"),
    ],
)
def test_bad_processor_settings_stop_the_start(folders, family, settings, reason):
    with pytest.raises(StartupError, match=reason) as caught:
        ImageProcessor(Path(folders[family]), settings)
    assert not isinstance(caught.value, NoProcessorError)
