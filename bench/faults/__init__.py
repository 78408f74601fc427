"""Bounded fault runs against real gateway processes. All their traffic stays on loopback."""
