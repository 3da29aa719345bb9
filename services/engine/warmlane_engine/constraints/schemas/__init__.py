"""Rewrites a JSON Schema into one that llguidance enforces, and names what that leaves out."""
