"""The engine's gRPC service for the warmer: hot prefixes and snapshots."""
