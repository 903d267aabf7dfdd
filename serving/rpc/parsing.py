"""Parses a gRPC request's bytes, once the result is known to be small enough.

Two bytes on the wire can become a hundred in memory, and protobuf's parser holds the GIL
until it returns. So the fields of a large message are counted first.
"""

from typing import Any

import numpy as np
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from dsv4_jax.text.workers import check_cancelled
from serving import limits

VARINT, LENGTH_DELIMITED = 0, 2  # wire types
FIXED_BYTES = {1: 8, 5: 4}  # by wire type
LONGEST_VARINT = 10
CONTINUES = 0x80  # the bit of a varint's byte that says there is another


def parse(descriptor: Any, data: bytes) -> Any:
    """Returns the message of type `descriptor`. Raises ValueError if it is broken or too large."""
    try:
        if len(data) > limits.SMALL_BODY_BYTES:
            _check_counts(descriptor, memoryview(data))
        return message_factory.GetMessageClass(descriptor).FromString(data)
    except (DecodeError, IndexError) as error:
        raise ValueError(f"The request is not a valid {descriptor.name}.") from error


def _check_counts(descriptor: Any, data: memoryview) -> None:
    """Walks the wire format, and refuses a message with too many fields or packed numbers."""
    fields = numbers = 0
    unread = [(descriptor, data)]
    while unread:
        (message_type, data), offset = unread.pop(), 0
        while offset < len(data):
            check_cancelled()
            if (fields := fields + 1) > limits.FIELDS:
                raise ValueError(f"The request has more than {limits.FIELDS} fields, the limit.")
            tag, offset = _varint(data, offset)
            number, wire_type = divmod(tag, 8)
            if wire_type not in (VARINT, LENGTH_DELIMITED):
                offset += FIXED_BYTES.get(wire_type, 0)
                continue
            length, offset = _varint(data, offset)
            if wire_type == VARINT:
                continue
            payload, offset = data[offset : offset + length], offset + length
            if not (length and (field := message_type.fields_by_number.get(number))):
                continue
            if field.message_type:
                unread.append((field.message_type, payload))
            elif field.type not in (field.TYPE_STRING, field.TYPE_BYTES):  # a packed list
                numbers += int(np.count_nonzero(np.frombuffer(payload, np.uint8) < CONTINUES))
                limits.check_at_most("The number of ids in the request", numbers, limits.NUMBERS)


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns the number at `start`, and where it ends."""
    value = 0
    for count in range(LONGEST_VARINT):
        byte = data[start + count]
        value |= (byte % CONTINUES) << 7 * count
        if byte < CONTINUES:
            return value, start + count + 1
    raise DecodeError
