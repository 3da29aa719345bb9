"""Turns logits into an answer: sampling, logprobs, text and stop strings."""
