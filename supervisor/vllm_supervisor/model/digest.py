"""The hash by which launches, requests and models are told apart."""

import hashlib
import json


def digest(value: object) -> str:
    """Histories and the records of containers store the result, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
