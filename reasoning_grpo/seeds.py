"""All randomness derives from what is being drawn, never from a rank or a global generator."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed: the leading bits of the SHA-256 of the parts, joined by slashes."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
