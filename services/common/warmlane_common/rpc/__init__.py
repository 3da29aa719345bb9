"""gRPC servers and channels as every service sets them up, with their TLS and keys."""
