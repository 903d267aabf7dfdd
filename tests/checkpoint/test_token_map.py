import hashlib

from dsv4_jax.checkpoint.engram import _read_token_map
from tests.text.released import released_tokenizer

SHA256 = "26b9be2936d236a124ba318a998c417bc7032e3e92a3107fe98deee49f1dc496"


def test_the_released_tokenizer_gives_v41_s_token_map():
    """V4.1's tokenizer is V4's with a few added tokens renamed, each of which keeps its own id."""
    token_map = _read_token_map(released_tokenizer().path, 129_280, 99_092)
    assert len(set(token_map.tolist())) == 99_092
    assert hashlib.sha256(token_map.astype("<i8").tobytes()).hexdigest() == SHA256
