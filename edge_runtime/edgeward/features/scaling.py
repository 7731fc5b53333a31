"""Selects a model's features, and scales them to the range on which it was trained."""

from functools import cached_property, lru_cache

import msgspec
import numpy as np

from edgeward.features.extractor import FEATURE_INDICES, FeatureBatch
from edgeward.jit.compiler import kernel
from edgeward.records.flow_batch import STATS_PREFIX

SRC_PORT_FEATURE = "src_port"  # mostly random, so a model reads it only if configured to
_MAX_STATISTIC = 1e30  # keeps an outlier in a record's `stats` finite in float32


class FeatureScaling(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """Computes x = clip((f(value) - offset) * scale) for each of `names`. With `log`, f is a signed log1p."""

    names: tuple[str, ...] = msgspec.field(name="names")
    offset: tuple[float, ...] = msgspec.field(name="offset")
    scale: tuple[float, ...] = msgspec.field(name="scale")
    clip: tuple[float, float] = msgspec.field(name="clip", default=(0.0, 1.0))
    log: bool = msgspec.field(name="log", default=True)

    def __post_init__(self) -> None:
        if not len(self.names) == len(self.offset) == len(self.scale):
            raise ValueError(
                f"the scaling has {len(self.names)} names, {len(self.offset)} offsets and "
                f"{len(self.scale)} scales, expected equal counts"
            )
        if unknown_names := [name for name in self.names if not _is_known_feature(name)]:
            raise ValueError(f"this version of Edgeward has no feature {unknown_names[0]!r}")

    def scale_batch(self, batch: FeatureBatch) -> np.ndarray:
        """Return the scaled features of `batch`, [flows, names]."""
        return self.scale_in_place(select_features(batch, self.names))

    def scale_in_place(self, x: np.ndarray) -> np.ndarray:
        """Scale `x` [flows, names] in place, and return it."""
        _scale_and_clip(apply_signed_log(x) if self.log else x, *self._parameter_arrays)
        return x

    @cached_property
    def _parameter_arrays(self) -> list[np.ndarray]:
        return [np.array(values, np.float32) for values in (self.offset, self.scale, self.clip)]


@kernel
def _scale_and_clip(x: np.ndarray, offset: np.ndarray, scale: np.ndarray, clip: np.ndarray) -> None:
    low, high = clip[0], clip[1]
    for i in range(len(x)):
        for column in range(len(offset)):
            value = (x[i, column] - offset[column]) * scale[column]
            x[i, column] = low if value < low else high if value > high else value


def select_features(batch: FeatureBatch, names: tuple[str, ...]) -> np.ndarray:
    """Return the unscaled features `names`, [flows, names]. `src_port` and `stats.*` are record fields."""
    feature_indices, record_columns = _resolve_columns(names)
    x = batch.features.take(feature_indices, axis=1, mode="clip")
    for column in record_columns:
        if (name := names[column]) == SRC_PORT_FEATURE:
            x[:, column] = batch.flows.rows[name]
        else:
            x[:, column] = batch.flows.get_column(name).clip(-_MAX_STATISTIC, _MAX_STATISTIC)
    return x


@lru_cache(maxsize=8)
def _resolve_columns(names: tuple[str, ...]) -> tuple[np.ndarray, list[int]]:
    """Return each name's index in FEATURE_NAMES or -1, and the indices in `names` of those with -1."""
    feature_indices = np.array([FEATURE_INDICES.get(name, -1) for name in names], np.intp)
    return feature_indices, np.flatnonzero(feature_indices < 0).tolist()


def apply_signed_log(x: np.ndarray) -> np.ndarray:
    """Replace `x` in place by sign(x) * log1p(|x|), and return it."""
    return np.log1p(x, out=x) if x.min() >= 0 else np.copysign(np.log1p(np.abs(x)), x, out=x)


def _is_known_feature(name: str) -> bool:
    return name in FEATURE_INDICES or name == SRC_PORT_FEATURE or name.startswith(STATS_PREFIX)
