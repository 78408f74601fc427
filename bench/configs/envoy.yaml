static_resources:
  secrets:
    - name: token
      generic_secret: {secret: {inline_string: "Bearer @token"}}
  listeners:
    - address: {socket_address: {address: 127.0.0.1, port_value: @port}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: egress
                access_log:
                  - name: envoy.access_loggers.file
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
                      path: @folder/access.log
                route_config:
                  virtual_hosts:
                    - name: any
                      domains: ["*"]
                      routes: [{match: {prefix: /}, route: {cluster: forward}}]
                http_filters:
                  - name: envoy.filters.http.credential_injector
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.filters.http.credential_injector.v3.CredentialInjector
                      overwrite: true
                      credential:
                        name: envoy.http.injected_credentials.generic
                        typed_config:
                          "@@type": type.googleapis.com/envoy.extensions.http.injected_credentials.generic.v3.Generic
                          credential: {name: token}
                  - name: envoy.filters.http.dynamic_forward_proxy
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_forward_proxy.v3.FilterConfig
                      dns_cache_config: &names
                        name: names
                        max_hosts: 4096
                        dns_lookup_family: V4_ONLY
                        typed_dns_resolver_config:
                          name: envoy.network.dns_resolver.cares
                          typed_config:
                            "@@type": type.googleapis.com/envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig
                            resolvers: [{socket_address: {address: 127.0.0.1, port_value: @dns_port}}]
                            dns_resolver_options: {no_default_search_domain: true}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: forward
      lb_policy: CLUSTER_PROVIDED
      circuit_breakers: {thresholds: [{max_connections: 10000}]}
      cluster_type:
        name: envoy.clusters.dynamic_forward_proxy
        typed_config:
          "@@type": type.googleapis.com/envoy.extensions.clusters.dynamic_forward_proxy.v3.ClusterConfig
          dns_cache_config: *names
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            tls_params: {tls_maximum_protocol_version: TLSv1_3}
            validation_context: {trusted_ca: {filename: @ca_file}}
