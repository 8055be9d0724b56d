"""A local etcd cluster and its faults, for `demo`, `drill` and the tests."""
