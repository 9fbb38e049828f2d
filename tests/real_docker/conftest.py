from tests.lab.fixtures import clean_engine, engine

__all__ = ["clean_engine", "engine"]
