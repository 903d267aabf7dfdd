"""Serves HTTP: OpenAI's and Anthropic's protocols, and vLLM's additions."""
