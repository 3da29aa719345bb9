"""The engine: one model, continuously batched on llama.cpp."""
