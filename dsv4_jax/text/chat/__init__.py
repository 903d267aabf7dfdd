"""Turns a conversation into a release's prompt, and the model's reply into a message.

`messages` reads a request into a `Conversation`. `deepseek` or `template` writes its prompt, and
`replies` parses what the model answers. `dsv4_jax.text.formats` joins them for each release.
"""

from dsv4_jax.text.chat.conversation import Conversation, Message, Thinking, Tool

__all__ = ["Conversation", "Message", "Thinking", "Tool"]
