# Laid around envoy.yaml: answers a CONNECT, and ends the TLS inside it.
bootstrap_extensions:
  - name: envoy.bootstrap.internal_listener
    typed_config:
      "@@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
static_resources:
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: @port}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: connect
                upgrade_configs: [{upgrade_type: CONNECT}]
                route_config:
                  virtual_hosts:
                    - name: any
                      domains: ["*"]
                      routes:
                        - match: {connect_matcher: {}}
                          route: {cluster: inside, upgrade_configs: [{upgrade_type: CONNECT, connect_config: {}}]}
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
    - name: inside
      internal_listener: {}
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              common_tls_context:
                alpn_protocols: [h2, http/1.1]
                tls_certificates:
                  - certificate_chain: {filename: @folder/door.pem}
                    private_key: {filename: @folder/door.pem}
  clusters:
    - name: inside
      load_assignment:
        cluster_name: inside
        endpoints:
          - lb_endpoints: [{endpoint: {address: {envoy_internal_address: {server_listener_name: inside}}}}]
