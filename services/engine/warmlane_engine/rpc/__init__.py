"""The engine's gRPC service for routers, and its readiness to take their work."""
