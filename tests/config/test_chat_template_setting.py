"""`chat_template` is a file's name or the template's text."""

import pytest

from dsv4_jax.config.settings import Settings

TEXT = "{{ messages[0].content }}\n"


def test_a_file_is_read_however_it_was_saved(tmp_path):
    (file := tmp_path / "chat.jinja").write_text(TEXT, "utf-16", newline="\r\n")
    assert Settings(chat_template=file).read_chat_template() == TEXT


@pytest.mark.parametrize("text", [None, TEXT, TEXT * 1000])
def test_text_stands_for_itself(text):
    assert Settings(chat_template=text).read_chat_template() == text


def test_a_missing_file_is_not_taken_for_text():
    with pytest.raises(ValueError, match=r"'chat\.jinja' cannot be read: No such file"):
        Settings(chat_template="chat.jinja").read_chat_template()
