"""The HTTP API of Hugging Face's Text Generation Inference."""
