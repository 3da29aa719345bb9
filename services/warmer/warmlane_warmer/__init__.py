"""The warmer: it stores hot prefixes, and warms engines before traffic reaches them."""

LAST_SAVE_SECONDS = 20.0  # How long it may go on saving once it or an engine is told to stop.
