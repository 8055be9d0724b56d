"""A retrying gRPC sidecar for etcd. The command line is its interface; every module is private."""
