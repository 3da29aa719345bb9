"""Other servers' JSON, translated to and from the gRPC API. Nothing here does I/O."""
