"""Holds answers to a JSON Schema, a regex or a grammar, through llguidance."""
