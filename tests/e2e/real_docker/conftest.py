from tests.e2e.lab.fixtures import clean_engine, engine

__all__ = ["clean_engine", "engine"]


def pytest_collection_modifyitems(items):
    """The longest test first, so that the others run beside it."""
    items.sort(key=lambda item: item.path.name != "test_real_vllm.py")
