"""Keeps vLLM servers answering. docs/architecture.md maps the packages."""

__version__ = "0.1.0"
