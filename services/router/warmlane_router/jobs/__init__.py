"""The router's record of each admitted request, with its results, spans and metrics."""
