"""Stepguard's engine.

Data moves one way: bytes, step, checked plan, exchange, result. Each package imports only those below it.

    cli          the commands
    proxy        the proxy door's own decisions, and its CA
    engine       a step's whole story: admit, authorise, send, read, report
    telemetry    metrics, audit, traces
    state        the operation journal and rate buckets
    credentials  credential kinds, secret sources, callers, redaction
    outbound     resolver, address guard, trust store, pool, one HTTP exchange
    workers      killable processes for heavy parsing
    step         descriptor, dialects, templates, plan, result        (no I/O)
    policy       schema, rules, blocklist, header rules, profiles     (no I/O outside loading)
    content      request bodies and response parsers                  (no I/O)
    model        URL, request, errors                                 (no I/O)
"""

__version__ = "0.1.0"
