"""From a model's source to a GGUF file on this machine. `pull` is the way in."""
