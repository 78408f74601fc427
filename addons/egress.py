"""Stepguard in a stock mitmproxy: `mitmdump -s addons/egress.py --set stepguard_policy=policy.yaml`."""

from addons.lifecycle import Lifecycle

addons = [Lifecycle()]
