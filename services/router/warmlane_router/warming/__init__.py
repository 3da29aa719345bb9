"""The router's side of warming: its client for the warmer, and the samples that it sends."""
