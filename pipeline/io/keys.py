"""Keys: the first 128 bits of SHA-256, as 32 hex digits. Stored state depends on these exact bytes."""

import hashlib
import json

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def hash_bytes(*parts: bytes | memoryview) -> str:
    """Hash the parts back to back. Only the last may vary in length, unless the others delimit themselves."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:32]


def hash_values(*values: object) -> str:
    """Hash JSON values. The order of a mapping's keys does not matter."""
    return hash_bytes(_encode(values).encode())
