"""Converts a Hugging Face checkpoint to a GGUF file."""
