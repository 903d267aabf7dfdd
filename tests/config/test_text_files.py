import pytest

from dsv4_jax.config.text_files import decode_text

TEXT = "Größe?\n小\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, newline):
    assert decode_text(TEXT.replace("\n", newline).encode(encoding), "a.txt") == TEXT


def test_a_legacy_encoding_is_refused_and_not_guessed():
    with pytest.raises(ValueError, match=r"a\.txt is not Unicode text\. Save it as UTF-8.*Line 2"):
        decode_text("a\nGröße".encode("cp1252"), "a.txt")
