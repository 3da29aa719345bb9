"""Turns a request into token ids: the chat template, the tokenizer and the length limits."""
