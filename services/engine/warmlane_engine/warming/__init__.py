"""The engine's gRPC service for the warmer: hot prefixes, snapshots and where prompts branch."""
