"""The public gRPC services: each RPC's way from its key check to its status."""
