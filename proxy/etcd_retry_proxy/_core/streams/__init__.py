"""The state of Watch and LeaseKeepAlive streams."""
