"""The warmer: it stores hot prefixes, and warms engines before traffic reaches them."""
