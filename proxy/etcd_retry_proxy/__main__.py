from etcd_retry_proxy._cli import main

main(prog_name="etcd-retry-proxy")
