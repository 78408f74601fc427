"""The mitmproxy addons, and the only code that imports mitmproxy."""
