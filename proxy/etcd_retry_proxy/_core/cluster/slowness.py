from etcd_retry_proxy._core.cluster.latency import LONG_REPLY_BYTES as LONG_REPLY_BYTES
