"""Turns a model's source into a GGUF file on this machine. `pull` is the entry point."""
