"""Loads warmlane's own kernels, and chooses between them and llama.cpp's."""
