"""Keeps vLLM servers answering. docs/architecture.md maps the packages."""

__version__ = "0.2.0"
