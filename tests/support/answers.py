"""A model's answer as a parser reads it, and a stand-in for a model that writes whatever a grammar lets it."""

import json
from dataclasses import dataclass, field

from llguidance import LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from headway.api.chat.parsing.parts import CallArguments, CallStart, Content, Reasoning, Tool
from headway.sampling.compiling import matcher_for

TOOLS = [Tool("f"), Tool("g"), Tool("two words")]
END = 256


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@dataclass
class Answer:
    content: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    reasoning: str = ""
    is_inside_call: bool = False


def merge(dialect, pieces, state="optional", *, tools=TOOLS, calls="auto", parallel=True):
    parser = dialect.parser(tools, state, calls=calls, parallel=parallel)
    answer = Answer()
    for part in [part for piece in pieces for part in parser.feed(piece)] + parser.finish():
        match part:
            case CallStart(name):
                answer.calls.append((name, ""))
            case CallArguments(text):
                answer.calls[-1] = (answer.calls[-1][0], answer.calls[-1][1] + text)
            case Content(text):
                answer.content += text
            case Reasoning(text):
                answer.reasoning += text
    answer.is_inside_call = parser.is_inside_call
    return answer


class Model:
    """Has a token for each byte and each added token, and writes whatever a grammar lets it."""

    def __init__(self, dialect, added_tokens, *, special=True):
        self.dialect = dialect
        vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        self.tokenizer = Tokenizer(models.BPE(vocabulary, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<end>"])
        (self.tokenizer.add_special_tokens if special else self.tokenizer.add_tokens)(list(added_tokens))
        self.guide = LLTokenizer(self.tokenizer.to_str(), eos_token=END, slices=[])
        self._punctuation = set(self.tokenizer.encode('"}],').ids)
        self._closer = self.tokenizer.encode("\n</parameter>\n").ids  # too long to come by chance

    def matcher(self, tools, parallel):
        matcher = matcher_for(self.dialect.forced_call_grammar(tools, parallel=parallel), self.guide)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def may_write(self, tools, *calls, parallel=False):
        text = self.dialect.call_format.spell(calls).removeprefix("<|end|><|start|>assistant")
        return self.follows(self.matcher(tools, parallel), text)

    def follows(self, matcher, text):
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def write(self, matcher, rng):
        """Random text. It favours the tokens that close something, so that it ends."""
        token_ids = []
        while True:
            allowed = [index for index, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert allowed, matcher.get_error()
            special = [index for index in allowed if index >= END or index in self._punctuation]
            if (token_id := rng.choice(special if special and rng.random() < 0.5 else allowed)) == END:
                return self.tokenizer.decode(token_ids, skip_special_tokens=False)
            chosen = [token_id]
            if rng.random() < 0.2 and matcher.validate_tokens(self._closer) == len(self._closer):
                chosen = self._closer
            assert matcher.consume_tokens(chosen), matcher.get_error()
            token_ids += chosen

    def babble(self, tools, rng, *, parallel=False):
        """The calls that the parser finds in random tokens."""
        text = self.write(self.matcher(tools, parallel), rng)
        state = "optional" if self.dialect.call_format.name == "openai" else "closed"
        answer = merge(self.dialect, [text], state, tools=tools, calls="forced", parallel=parallel)
        assert answer == Answer(calls=answer.calls), text
        return [(name, json.loads(arguments)) for name, arguments in answer.calls]
