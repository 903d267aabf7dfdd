"""Turns the bytes of a user's file into text, the same way for every kind of file."""

import io
import json


def decode_text(data: bytes, source: object) -> str:
    """Decodes UTF-8, -16 or -32. A byte-order mark is dropped, and CRLF or CR becomes LF.

    Raises ValueError, which names `source`, for any other encoding.
    """
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{source} is not Unicode text. Save it as UTF-8. (Line {line}: {error})"
        ) from None
