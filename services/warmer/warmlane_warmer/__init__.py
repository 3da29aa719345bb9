"""The warmer: it stores hot prefixes, and warms engines before traffic reaches them."""

LAST_SAVE_SECONDS = 20.0  # The time for a last save when the warmer or an engine stops.
