"""What the services share: config, errors, logs and gRPC server set-up."""
