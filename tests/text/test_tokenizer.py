import json

import numpy as np
import pytest
import tokenizers

from dsv4_jax.checkpoint.hub import find_tokenizer
from tests.text.released import BOS, EOS, THINK, released_tokenizer


@pytest.mark.parametrize("skip", [False, True])
def test_decoding_agrees_with_the_library_on_every_token(skip):
    tokenizer = released_tokenizer()
    library = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    library = library.compile() if hasattr(library, "compile") else library
    tokens = np.random.default_rng(0).permutation(129_280).tolist()
    assert tokenizer.decode(tokens, skip) == library.decode(tokens, skip_special_tokens=skip)


def test_text_survives_a_round_trip_and_gains_no_bos():
    tokenizer, text = released_tokenizer(), "naïve 日本語 🫠\n\t x"
    assert BOS not in tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_skipping_special_tokens_keeps_the_markers_of_thought():
    assert released_tokenizer().decode([BOS, THINK, EOS], skip_special_tokens=True) == "<think>"


def test_an_id_past_the_tokenizer_has_no_text():
    assert released_tokenizer().decode([200_000]) == ""


def test_a_lone_surrogate_is_refused():
    with pytest.raises(ValueError, match="not valid Unicode"):
        released_tokenizer().encode("a\ud800")


def test_a_checkpoint_may_lack_a_tokenizer(tmp_path):
    assert find_tokenizer(None, tmp_path) is None
    assert find_tokenizer(None, None) is None


def test_a_named_tokenizer_that_is_missing_or_unusable_is_refused(tmp_path):
    path = tmp_path / "tokenizer.json"
    with pytest.raises(ValueError, match="does not exist"):
        find_tokenizer(str(path), None)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a readable tokenizer"):
        find_tokenizer(str(tmp_path), None)
    words = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
    with pytest.raises(ValueError, match="neither byte-level nor"):
        find_tokenizer(str(path), None)
