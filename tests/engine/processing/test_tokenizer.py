import pytest
from checkpoints import byte_level_tokenizer

from headway import Chat, InvalidRequestError, StartupError
from headway.engine.processing.tokenizer import ModelTokenizer, read_chat_template


def load(wrapper, folder, template=None):
    wrapper.save_pretrained(folder)
    return ModelTokenizer(str(folder), template)


def test_chat_template_comes_from_a_file_with_a_bom(tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text("[{{ messages[0].content }}]", "utf-8-sig")
    tokenizer = load(byte_level_tokenizer(), tmp_path, read_chat_template(str(file)))
    assert tokenizer.render_chat(Chat([{"role": "user", "content": "hi"}])) == "[hi]"


@pytest.mark.parametrize("setting", ["missing.jinja", "{{ unclosed", "{% for x in y %}"])
def test_bad_chat_template_is_refused_at_start(tmp_path, setting):
    with pytest.raises(StartupError, match="--chat-template"):
        load(byte_level_tokenizer(), tmp_path, read_chat_template(setting))


@pytest.mark.parametrize(("template", "reason"), [(None, "no chat template"), ("{{ raise_exception('odd') }}", "odd")])
def test_chat_that_cannot_be_rendered_is_the_request_s_error(tmp_path, template, reason):
    wrapper = byte_level_tokenizer()
    wrapper.chat_template = template
    with pytest.raises(InvalidRequestError, match=reason):
        load(wrapper, tmp_path).render_chat(Chat([{"role": "user", "content": "hi"}]))
