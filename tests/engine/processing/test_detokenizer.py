import random

import pytest
from checkpoints import BOS, EOS, VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

from headway.api.chat.formats.turn_format import ReasoningPreamble, ReasoningTags
from headway.engine.processing.detokenizer import Detokenizer, Stops, StopScanner, spans_in
from headway.engine.processing.tokenizer import ModelTokenizer


def load(wrapper, folder):
    wrapper.save_pretrained(folder)
    return ModelTokenizer(str(folder))


@pytest.fixture(params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path):
    return load(request.param(), tmp_path)


def stream(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, output), detokenizer.flush()]


def test_output_continues_the_prompt_wherever_it_is_cut(tokenizer):
    text = "the naïve 🌶 fox,\n  你好\xad\xa0 there"
    token_ids = tokenizer.encode(f"a{text}", add_special_tokens=True)
    lengths = []
    for cut in range(2, len(token_ids)):
        before = "".join(stream(tokenizer, [], token_ids[:cut])[:-1])
        after = "".join(stream(tokenizer, token_ids[:cut], token_ids[cut:]))
        assert (before + after).lstrip() == f"a{text}"
        lengths.append(len(before))
    assert len(set(lengths)) < len(lengths), "no cut fell inside a character"


def test_unfinished_character_is_flushed_as_a_replacement(tokenizer):
    assert stream(tokenizer, [], tokenizer.encode("🌶", add_special_tokens=False)[-4:-1]) == ["", "", "", "\ufffd"]


def test_random_tokens_decode_as_the_tokenizer_does(tmp_path):
    wrapper = byte_level_tokenizer()
    token_ids = random.Random(0).choices(range(VOCAB_SIZE), k=3000)
    expected = wrapper.backend_tokenizer.decode(token_ids, skip_special_tokens=True)
    assert "".join(stream(load(wrapper, tmp_path), [], token_ids)) == expected


def test_lone_surrogate_is_replaced(tokenizer):
    assert tokenizer.encode("a\ud83d", add_special_tokens=False) == tokenizer.encode(
        "a\ufffd", add_special_tokens=False
    )


@pytest.mark.parametrize("seed", range(20))
def test_scanner_releases_exactly_the_text_before_the_stop(seed):
    rng = random.Random(seed)
    stop = "".join(rng.choices("ab", k=rng.randint(1, 6)))
    pieces = ["".join(rng.choices("ab", k=rng.randint(0, 3))) for _ in range(15)]
    scanner, released = StopScanner(Stops([stop, "never"])), ""
    for piece in pieces:
        released += "" if scanner.found else scanner.add(piece)
    assert released + scanner.flush() == "".join(pieces).split(stop)[0]


@pytest.mark.parametrize("keep_stop", [False, True])
def test_scanner_finds_the_first_of_many_stops(keep_stop):
    rng = random.Random(0)
    for _ in range(200):
        stops = ["".join(rng.choices("abc", k=rng.randint(3, 7))) for _ in range(rng.randint(1, 40))]
        text, scanner, released = "".join(rng.choices("abc", k=30)), StopScanner(Stops(stops), keep_stop=keep_stop), ""
        for character in text:
            released += "" if scanner.found else scanner.add(character)
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        end, start = min(matches, default=(len(text), len(text)))
        assert released + scanner.flush() == text[: end if keep_stop else start]


def test_stop_that_began_too_early_counts_once_it_ends_in_time():
    scanner = StopScanner(Stops(["x", "xyz"]))
    assert (scanner.add("ax", may_stop=False), scanner.add("yzw"), scanner.found) == ("a", "", "xyz")


def test_scanner_holds_back_only_what_may_begin_a_stop():
    scanner = StopScanner(Stops(["END", "ab"]))
    assert [scanner.add(piece) for piece in ["xE", "N", "!", "ENDab"]] == ["x", "", "EN!", ""]


def scan(scanner, pieces):
    return "".join(
        "" if scanner.found else scanner.add(piece, is_last=number == len(pieces))
        for number, piece in enumerate(pieces, 1)
    )


@pytest.mark.parametrize(
    ("state", "text", "released"),
    [
        ("open", "a\n\nb.</think>\n\nc\n\nd", "a\n\nb.</think>\n\nc"),
        ("optional", "\n\n<think>a\n\nb</think>\n\nc\n\nd", "\n\n<think>a\n\nb</think>\n\nc"),
        ("optional", "<thin\n\nk>", "<thin"),
        ("open", "a\n\nb</thi", "a\n\nb</thi"),
        ("closed", "<think>a\n\nb", "<think>a"),
    ],
)
@pytest.mark.parametrize("cut", [list, lambda text: [text]], ids=["characters", "whole"])
def test_stop_strings_apply_to_the_answer_and_not_to_reasoning(state, text, released, cut):
    preamble = ReasoningPreamble(ReasoningTags("<think>", "</think>"), state)
    assert scan(StopScanner(Stops(["\n\n"]), preamble=preamble), cut(text)) == released


def test_stop_string_may_mix_text_with_a_special_token_that_is_left_out(tokenizer):
    stops = Stops(["x</s>y"], tokenizer)
    end, start = stops.stand_in_for(EOS), stops.stand_in_for(BOS)
    scanner = StopScanner(stops)
    assert (scan(scanner, ["x", end, "z", start, "x", end, "yz"]), scanner.found) == ("xz", "x</s>y")
    assert scan(StopScanner(stops), ["ax</s>", "yz"]) == "a"


def test_stop_that_names_a_special_token_leaves_the_other_stops_as_they_are(tokenizer):
    stops = Stops(["?\nuser", "</s>never"], tokenizer)
    scanner = StopScanner(stops)
    assert (scan(scanner, ["Hi?", stops.stand_in_for(EOS), "\nus", "er!"]), scanner.found) == ("Hi", "?\nuser")


def test_spans_point_at_their_tokens_where_the_tokenizer_adds_some(tokenizer):
    text = "the fox 🌶 there"
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    assert "".join(text[start:end] for start, end in spans_in(text, token_ids, tokenizer)) == text
