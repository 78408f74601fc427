"""Stepguard's engine. docs/architecture.md lists its layers."""

__version__ = "0.2.1"
