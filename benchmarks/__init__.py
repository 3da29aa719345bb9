"""Benchmarks that start their own servers. docs/performance.md has the results."""
