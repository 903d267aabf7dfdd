"""Reads all prompts and problems: files become records, and records become examples."""

from dsv4_jax.research.records.chats import Chat, is_conversation, text_of
from dsv4_jax.research.records.examples import Example, as_example, fields_of
from dsv4_jax.research.records.files import FORMATS_BY_SUFFIX, read_records, stored_fields
from dsv4_jax.research.records.masks import token_ids
from dsv4_jax.research.records.record import Record, error_context

__all__ = [
    "FORMATS_BY_SUFFIX",
    "Chat",
    "Example",
    "Record",
    "as_example",
    "error_context",
    "fields_of",
    "is_conversation",
    "read_records",
    "stored_fields",
    "text_of",
    "token_ids",
]
