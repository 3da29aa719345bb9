"""The gRPC API of warmlane, and a client for it in `warmlane.client`."""
