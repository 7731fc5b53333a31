"""Unrolls a GRU or an LSTM into its time steps, with the same weights.

ONNX Runtime's own operators compute the gates one sequence at a time. Here there are thousands of
sequences of a few steps each, and plain products and activations over all of them are faster.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional


class _UnrolledRNN(nn.Module):
    """One unidirectional layer, with time as the first axis and a zero initial state.

    `forward` returns only the last state, in the structure that PyTorch's own layer uses.
    """

    def __init__(self, layer: nn.RNNBase) -> None:
        super().__init__()
        self.hidden_width = layer.hidden_size
        self.input_weights, self.state_weights, self.input_biases, self.state_biases = (
            getattr(layer, name).detach().split(self.hidden_width)
            for name in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
        )

    def compute_gates(self, gate_indices: tuple[int, ...], x: Tensor, h: Tensor | None) -> list[Tensor]:
        """Return W_i x + W_h h + both biases for each of `gate_indices`. An `h` of None is the zero state."""
        joined_inputs = x if h is None else torch.cat([x, h], dim=1)
        input_weights, state_weights, input_biases, state_biases = (
            torch.cat([parts[index] for index in gate_indices])
            for parts in (self.input_weights, self.state_weights, self.input_biases, self.state_biases)
        )
        weight = input_weights if h is None else torch.cat([input_weights, state_weights], dim=1)
        return list(
            functional.linear(joined_inputs, weight, input_biases + state_biases).split(
                self.hidden_width, dim=1
            )
        )


class _UnrolledGRU(_UnrolledRNN):
    def forward(self, steps: Tensor) -> tuple[None, list[Tensor | None]]:
        h = None
        for x in steps.unbind():
            reset, update = map(torch.sigmoid, self.compute_gates((0, 1), x, h))
            state_term = (
                self.state_biases[2]
                if h is None
                else functional.linear(h, self.state_weights[2], self.state_biases[2])
            )
            candidate = torch.tanh(
                functional.linear(x, self.input_weights[2], self.input_biases[2]) + reset * state_term
            )
            h = candidate - update * candidate if h is None else candidate + update * (h - candidate)
        return None, [h]


class _UnrolledLSTM(_UnrolledRNN):
    def forward(self, steps: Tensor) -> tuple[None, tuple[list[Tensor | None], list[Tensor | None]]]:
        h = cell = None
        for x in steps.unbind():
            input_gate, forget_gate, candidate, output_gate = self.compute_gates((0, 1, 2, 3), x, h)
            cell_update = input_gate.sigmoid() * candidate.tanh()
            cell = cell_update if cell is None else forget_gate.sigmoid() * cell + cell_update
            h = output_gate.sigmoid() * cell.tanh()
        return None, ([h], [cell])


def unroll_recurrent_layers(network: nn.Module) -> nn.Module:
    """Return a copy of `network` with its one-layer, one-way, time-first GRUs and LSTMs unrolled."""
    network = copy.deepcopy(network)
    for name, layer in network.named_children():
        if isinstance(layer, nn.GRU | nn.LSTM) and not (
            layer.batch_first or layer.bidirectional or layer.num_layers > 1
        ):
            setattr(network, name, (_UnrolledGRU if isinstance(layer, nn.GRU) else _UnrolledLSTM)(layer))
    return network
