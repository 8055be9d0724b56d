"""A local etcd cluster, a proxy before it, and their faults, for `demo`, `drill` and the tests."""
