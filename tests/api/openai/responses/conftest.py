from dataclasses import replace

import pytest
from checkpoints import byte_level_tokenizer, save_tiny_model

from headway.api.chat.conversation import ChatProcessor
from headway.api.chat.grammars.lark import quoted
from headway.sampling.grammar import Grammar

TEMPLATE = """
{%- for m in messages %}<{{ m.role }}>
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- endfor %}<assistant>"""


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    """A tiny model with a token for each byte, whose template shows reasoning."""
    folder = tmp_path_factory.mktemp("thinking")
    save_tiny_model(folder, max_position_embeddings=4096)
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def script(monkeypatch):
    """A list of what the model will write, one text for each request. `asked` has the chats that it was given."""

    class Script(list):
        asked = []  # noqa: RUF012 (the class is made anew for each test)

    answers, applied_to = Script(), ChatProcessor.applied_to

    def scripted(processor, submission):
        submission = applied_to(processor, submission)
        answers.asked.append(submission.prompts[0])
        if not answers:
            return submission
        grammar = Grammar(f"start: {quoted(answers.pop(0))}")
        return replace(submission, grammar_after=lambda _: grammar)

    monkeypatch.setattr(ChatProcessor, "applied_to", scripted)
    return answers
