"""Thin layers over Linux and asyncio that probes and runtimes share."""
