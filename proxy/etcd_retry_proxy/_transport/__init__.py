"""The listener and the upstream connections: the only code that imports grpc."""
