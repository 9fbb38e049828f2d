from tests.e2e.real_vllm.conftest import pytest_terminal_summary, report

__all__ = ["pytest_terminal_summary", "report"]
