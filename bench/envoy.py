"""Envoy before etcd, set up as a careful operator would: retries, health checks and no limits of its own."""

import json
from urllib.parse import urlsplit

from etcd_retry_proxy._lab.ports import HOST

_MANY = 1_000_000


def command(listen, urls, health_ports, identity, file):
    """Write the configuration to `file`. `listen` is a port, or the path of a unix socket.

    `urls` carry the calls, and etcd's /health is at `health_ports`.
    """
    resources = {"listeners": [_listener(listen)], "clusters": [_cluster(urls, health_ports, identity)]}
    file.write_text(json.dumps({"static_resources": resources}))
    return ["envoy", "--config-path", file, "--disable-hot-restart", "--log-level", "warn"]


def _typed(name, **fields):
    return {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}


def _address(port):
    return {"socket_address": {"address": HOST, "port_value": port}}


def _listener(listen):
    elsewhere = _typed("retry.host.previous_hosts.v3.PreviousHostsPredicate")
    retries = {
        "retry_on": "connect-failure,refused-stream,unavailable",
        "num_retries": 2,
        "retry_host_predicate": [{"name": "previous_hosts", "typed_config": elsewhere}],
        "host_selection_retry_max_attempts": 3,
    }
    route = {"match": {"prefix": "/"}, "route": {"cluster": "etcd", "timeout": "0s", "retry_policy": retries}}
    manager = _typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="etcd",
        generate_request_id=False,
        stream_idle_timeout="0s",
        route_config={"virtual_hosts": [{"name": "etcd", "domains": ["*"], "routes": [route]}]},
        http_filters=[{"name": "router", "typed_config": _typed("filters.http.router.v3.Router")}],
    )
    return {
        "address": _address(listen) if isinstance(listen, int) else {"pipe": {"path": str(listen)}},
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }


def _cluster(urls, health_ports, identity):
    endpoints = [
        {"endpoint": {"address": _address(urlsplit(url).port), "health_check_config": {"port_value": port}}}
        for url, port in zip(urls, health_ports, strict=True)
    ]
    health = {
        "interval": "0.5s",
        "no_traffic_interval": "0.5s",
        "timeout": "1s",
        "unhealthy_threshold": 2,
        "healthy_threshold": 1,
        # Without TLS, etcd takes all HTTP/2 for gRPC.
        "http_health_check": {"path": "/health", "codec_client_type": "HTTP2" if identity else "HTTP1"},
    }
    # etcd hangs up on a client that pings more often than every 5 s.
    http2 = {"connection_keepalive": {"interval": "6s", "timeout": "2s"}}
    limits = dict.fromkeys(("max_requests", "max_pending_requests", "max_retries"), _MANY)
    cluster = {
        "name": "etcd",
        "connect_timeout": "1s",
        "load_assignment": {"cluster_name": "etcd", "endpoints": [{"lb_endpoints": endpoints}]},
        "health_checks": [health],
        "close_connections_on_host_health_failure": True,
        "circuit_breakers": {"thresholds": [limits]},
        "typed_extension_protocol_options": {
            "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": _typed(
                "upstreams.http.v3.HttpProtocolOptions",
                explicit_http_config={"http2_protocol_options": http2},
            )
        },
    }
    if identity:
        certificate = {
            "certificate_chain": {"filename": str(identity.cert)},
            "private_key": {"filename": str(identity.key)},
        }
        tls = {
            "alpn_protocols": ["h2"],
            "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
            "tls_certificates": [certificate],
            "validation_context": {"trusted_ca": {"filename": str(identity.ca)}},
        }
        context = _typed("transport_sockets.tls.v3.UpstreamTlsContext", common_tls_context=tls)
        cluster["transport_socket"] = {"name": "tls", "typed_config": context}
    return cluster
