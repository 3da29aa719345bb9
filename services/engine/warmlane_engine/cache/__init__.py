"""Owns the KV cells: which prefixes are shared, kept and evicted."""
