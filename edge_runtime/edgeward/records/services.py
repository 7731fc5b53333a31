"""Computes service keys inside kernels. Importing this lets kernels call the service key functions."""

import numpy as np
from numba.extending import register_jitable

from edgeward.base.service_key import decode_service_key, encode_service_key
from edgeward.jit.compiler import kernel
from edgeward.records.protocols import TCP, UDP

register_jitable(encode_service_key)
register_jitable(decode_service_key)


@kernel
def compute_service_key(protocol: int, port: int) -> int:
    """Return the service key of a flow. `port` counts as 0 unless `protocol` is TCP or UDP."""
    # Both are cast, because Numba gives a mix of unsigned and signed integers the type float64.
    return encode_service_key(int(np.int64(protocol)), int(np.int64(port)) if protocol in (TCP, UDP) else 0)
