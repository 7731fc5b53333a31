"""Test cases for every implementation of the two sparse operators, with float64 reference results."""

from typing import NamedTuple

import numpy as np

SLOPE = 0.2


class OperatorCase(NamedTuple):
    """The inputs of `NeighbourAttention`, in order. `NeighbourSum` takes `x` and the last three."""

    x: np.ndarray
    src_score: np.ndarray
    dst_score: np.ndarray
    rowptr: np.ndarray
    cols: np.ndarray
    weight: np.ndarray  # also serves as the bias

    def compute_expected_sum(self):
        rows = [
            self.weight[edges].astype(float) @ self.x[self.cols[edges]] for edges in self._get_edge_slices()
        ]
        return np.array(rows)

    def compute_expected_attention(self, biased):
        head_count = self.dst_score.shape[1]
        out = np.zeros((len(self.dst_score), self.x.shape[1]))
        for row, edges in enumerate(self._get_edge_slices()):
            if len(cols := self.cols[edges]):
                score = self.src_score[cols].astype(float) + self.dst_score[row]
                score = np.where(score > 0, score, SLOPE * score) + biased * self.weight[edges, None]
                weights = np.exp(score - score.max(axis=0))
                attention = (weights / weights.sum(axis=0)).repeat(out.shape[1] // head_count, 1)
                out[row] = (attention * self.x[cols]).sum(axis=0)
        return out

    def _get_edge_slices(self):
        return map(slice, self.rowptr[:-1], self.rowptr[1:])


def create_operator_case(degrees, source_count, width=8, head_count=2, score_deviation=1.0):
    """Return random inputs for a graph whose rows have `degrees` edges."""
    rng = np.random.default_rng(len(degrees))
    edge_count = sum(degrees)
    return OperatorCase(
        rng.normal(size=(source_count, width)).astype(np.float32),
        rng.normal(0, score_deviation, (source_count, head_count)).astype(np.float32),
        rng.normal(0, score_deviation, (len(degrees), head_count)).astype(np.float32),
        np.cumsum([0, *degrees], dtype=np.int32),
        rng.integers(0, source_count, edge_count, np.int32),
        (rng.normal(size=edge_count) / np.sqrt(max(*degrees, 1))).astype(np.float32),
    )


OPERATOR_CASES = {
    "no edges": create_operator_case([0, 0, 0], 3),
    "one node": create_operator_case([1], 1),
    "empty rows at each end and between": create_operator_case([0, 0, 3, 0, 0, 2, 0], 7),
    "repeated edges": create_operator_case([20, 30], 2),
    "more sources than targets": create_operator_case([4, 5, 6], 50),
    "more targets than sources": create_operator_case([2] * 70, 3),
    "a hub": create_operator_case([3, 100_000, 1], 500),
    "scores that would overflow": create_operator_case([9] * 5, 20, score_deviation=200),
    "an odd width and one head": create_operator_case([5] * 33, 33, width=13, head_count=1),
    "a model's shape": create_operator_case([9] * 130, 140, width=64, head_count=4),
}
