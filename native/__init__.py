"""The kernel library: its C++ source, and what compiles it."""
