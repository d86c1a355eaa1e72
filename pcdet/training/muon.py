"""Muon (Jordan et al., 2024), an optimiser that gets much further than Adam in a short run."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_SIDE = 16  # a narrower weight is an input or output layer, whose rows mean different things
_UPDATE_RMS = 0.2  # that of Adam's usual update, so that both take the same learning rate (Liu et al., 2025)
_QUINTIC = (3.4445, -4.775, 2.0315)  # five rounds of it bring singular values from 0.002 to about 1
_ROUNDS = 5
_MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Moves each hidden layer along its momentum with all singular values made equal, and the rest as AdamW does.

    A gradient is dominated by a few directions. Making it orthogonal lets a step learn in all the others too.

    Args:
        parameters: A weight's first axis is taken as its rows, and all others as its columns.
        lr: The learning rate.
        betas: AdamW's decay rates.
        weight_decay: It is decoupled, and applies to all parameters.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if _is_hidden_layer(parameter):
                    update = _orthogonal_update(parameter.grad, self.state[parameter])
                else:
                    update = _adam_update(parameter.grad, self.state[parameter], group["betas"])
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def _is_hidden_layer(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _LEAST_SIDE


def _orthogonal_update(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM)
    ahead = gradient.lerp(momentum, _MOMENTUM).flatten(1)  # Nesterov's
    return orthogonalised(ahead).mul_(_UPDATE_RMS * math.sqrt(max(ahead.shape))).reshape(gradient.shape)


def _adam_update(gradient: Tensor, state: dict[str, Any], betas: tuple[float, float]) -> Tensor:
    if not state:
        state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
    steps = float(state["step"].add_(1))  # it stays on the host
    mean = state["exp_avg"].lerp_(gradient, 1 - betas[0]) / (1 - betas[0] ** steps)
    mean_square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - betas[1]) / (1 - betas[1] ** steps)
    return mean / (mean_square.sqrt() + 1e-8)


def orthogonalised(matrix: Tensor) -> Tensor:
    """A matrix with the same singular vectors, and singular values near 1, by Newton-Schulz iteration.

    A convolution's weight is 9 or 27 times as wide as it is high. So the rounds work on the small square matrix
    `matrix @ matrix.T`, and their product is applied once.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    gram = matrix @ matrix.T
    if gram.is_cuda:  # the rounds amplify errors 200,000 times, which is too much for TF32
        gram = gram.double()
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    product = identity
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic).add_(identity, alpha=linear)
        product = factor @ product
        gram = factor @ gram @ factor
    return product.to(matrix.dtype) @ matrix
