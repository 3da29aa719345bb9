"""The handlers of each HTTP API."""
