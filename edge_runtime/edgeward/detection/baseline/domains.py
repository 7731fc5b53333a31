"""Reduces DNS names to their owners' domains, and gives each domain an integer key."""

import hashlib
from functools import cache, lru_cache

import numpy as np
from publicsuffixlist import PublicSuffixList

# Anyone can rent a name under these domains, and the public suffix list covers only some of those names.
_SHARED_HOSTING_DOMAINS = frozenset(
    (
        *("amazonaws.com", "amazonaws.com.cn", "on.aws", "azure.com", "azure-devices.net", "windows.net"),
        *("googleapis.com", "googleusercontent.com", "aliyuncs.com", "myqcloud.com", "myhuaweicloud.com"),
        *("oraclecloud.com", "linodeusercontent.com", "digitaloceanspaces.com", "nip.io", "sslip.io"),
    )
)
_MAX_DOMAINS = 16_384

_load_suffix_list = cache(PublicSuffixList)


def get_owner_domain(dns_name: str) -> str:
    """Return the registered domain of `dns_name`, or the whole name if that domain is shared or absent."""
    dns_name = dns_name.lower().rstrip(".")
    domain = _load_suffix_list().privatesuffix(dns_name)
    return dns_name if domain is None or domain in _SHARED_HOSTING_DOMAINS else domain


class DomainRegistry:
    """Gives each domain a key for the kernels, and keeps its text for display."""

    def __init__(self) -> None:
        self.domains_by_key: dict[int, str] = {}
        self._get_packed_key = lru_cache(maxsize=4096)(self._register_name)

    @property
    def is_full(self) -> bool:
        return len(self.domains_by_key) > _MAX_DOMAINS

    def compute_keys(self, dns_names: np.ndarray) -> np.ndarray:
        """Return the uint64 domain key of each of `dns_names`, or 0 where a name is missing."""
        return np.frombuffer(bytearray().join(map(self._get_packed_key, dns_names.tolist())), np.uint64)

    def retain_keys(self, keys: np.ndarray) -> None:
        """Discard the text of every domain but those in `keys`, and keep at most half of `_MAX_DOMAINS`."""
        known_keys = [key for key in dict.fromkeys(keys.tolist()) if key in self.domains_by_key]
        self.domains_by_key = {key: self.domains_by_key[key] for key in known_keys[: _MAX_DOMAINS // 2]}
        self._get_packed_key.cache_clear()

    def _register_name(self, dns_name: str | None) -> bytes:
        """Return the domain key as native bytes, because NumPy converts large Python integers slowly."""
        if not dns_name:
            return bytes(8)
        domain = get_owner_domain(dns_name)
        key = int.from_bytes(hashlib.blake2b(domain.encode(), digest_size=8).digest(), "big") | 1
        self.domains_by_key[key] = domain
        return np.uint64(key).tobytes()
