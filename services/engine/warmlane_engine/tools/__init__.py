"""The formats in which models write tool calls and reasoning, and the reading of calls."""
