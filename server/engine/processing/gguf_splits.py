"""How byte-level tokenizers split a text into words. A GGUF only names its rule, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

CONTRACTIONS = r"'s|'t|'re|'ve|'m|'ll|'d"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # one character that may go before a word
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
SYMBOLS, HAN, MARKED_LETTER = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\p{Han}", r"[\p{L}\p{M}]"
ENDING = f"(?i:{CONTRACTIONS})?"
DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
GPT2 = CONTRACTIONS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class SplitRule(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    ignores_merges: bool = False  # a word that is a token stays whole
    adds_bos: bool = False  # unless the file says otherwise
    is_nfc: bool = False  # the same


def _like_gpt4(number: str, symbols: str = SYMBOLS, letter: str = r"\p{L}") -> str:
    return "|".join([f"(?i:{CONTRACTIONS})", f"{LEAD}{letter}+", number, symbols, SPACES])


def _by_case(number: str, ending: str = "", symbols: str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*", but: str = "") -> str:
    """`but` is a class of letters that belong to no word."""
    upper, lower = (f"[{each}&&[^{but}]]" if but else each for each in (UPPER, LOWER))
    words = f"{LEAD}{upper}*{lower}+{ending}", f"{LEAD}{upper}+{lower}*{ending}"
    return "|".join([*words, number, symbols, SPACES])


RULES = {
    name: rule
    for names, rule in {
        "gpt-2 phi-2 mellum": SplitRule((GPT2,)),
        "smollm starcoder refact minerva-7b": SplitRule((DIGIT, GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0": SplitRule(
            (_like_gpt4(THREE_DIGITS),), ignores_merges=True, adds_bos=True
        ),
        "smaug-bpe dbrx": SplitRule((_like_gpt4(THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": SplitRule((_like_gpt4(DIGIT),), is_nfc=True),
        "qwen35": SplitRule((_like_gpt4(DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", MARKED_LETTER),), is_nfc=True),
        "glm4": SplitRule((_like_gpt4(THREE_DIGITS),), ignores_merges=True),
        "megrez": SplitRule((_like_gpt4(DIGIT),)),
        "minicpm5": SplitRule((THREE_DIGITS, _like_gpt4(r"\p{N}+")), ignores_merges=True),
        "seed-coder": SplitRule((_like_gpt4(DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+"),)),
        "tekken pixtral": SplitRule((_by_case(DIGIT),), ignores_merges=True, adds_bos=True),
        "gpt-4o": SplitRule((_by_case(THREE_DIGITS, ENDING),)),
        "kimi-k2": SplitRule((f"{HAN}+|" + _by_case(THREE_DIGITS, ENDING, SYMBOLS, but=HAN),), ignores_merges=True),
        "deepseek-v3": SplitRule((THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", DEEPSEEK_V3)),
        "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT)),
    }.items()
    for name in names.split()
}
