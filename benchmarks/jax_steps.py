"""A torch.nn network's training step in JAX: one `jit`, with Optax and donated buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from harness import Step
from torch import Tensor, nn

ACTIVATIONS = {
    nn.ReLU: jax.nn.relu,
    nn.LeakyReLU: jax.nn.leaky_relu,
    nn.GELU: partial(jax.nn.gelu, approximate=False),
    nn.SiLU: jax.nn.silu,
    nn.Sigmoid: jax.nn.sigmoid,
    nn.Tanh: jnp.tanh,
}
LOSSES: dict[type, Callable[..., Any]] = {
    nn.CrossEntropyLoss: optax.softmax_cross_entropy_with_integer_labels,
    nn.BCEWithLogitsLoss: optax.sigmoid_binary_cross_entropy,
    nn.HuberLoss: optax.huber_loss,
    nn.MSELoss: optax.squared_error,
    nn.L1Loss: lambda x, target: jnp.abs(x - target),
}


def _array(tensor: Tensor) -> jax.Array:
    return jnp.array(tensor.detach().numpy())


def _forward(layers: Sequence[nn.Module], weights: Any, running: Any, key: Any, x: Any) -> Any:
    """The output, and the new running statistics."""
    running = dict(running)
    for i, (layer, own) in enumerate(zip(layers, weights)):
        if isinstance(layer, nn.Linear):
            x = x @ own[0] + own[1]
        elif isinstance(layer, nn.Dropout):
            is_kept = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - layer.p, x.shape)
            x = jnp.where(is_kept, x / (1 - layer.p), 0)
        elif isinstance(layer, nn.RMSNorm):
            x = x * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + 1.2e-7) * own[0]
        elif isinstance(layer, (nn.LayerNorm, nn.BatchNorm1d)):
            axis = int(isinstance(layer, nn.LayerNorm))
            mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
            x = (x - mean) * jax.lax.rsqrt(variance + layer.eps) * own[0] + own[1]
            if i in running:
                running[i] = 0.9 * running[i] + 0.1 * jnp.concatenate([mean, variance])
        else:
            x = ACTIVATIONS[type(layer)](x)
    return x, running


def jax_step(
    layers: Sequence[nn.Module],
    criterion: nn.Module,
    x: Tensor,
    target: Tensor,
    rate: float,
    uses_sgd: bool,
) -> Step:
    optimizer = optax.sgd(rate) if uses_sgd else optax.adam(rate)
    weights = [[_array(p.t()) for p in layer.parameters()] for layer in layers]
    running = {
        i: jnp.zeros((2, layer.num_features))
        for i, layer in enumerate(layers)
        if isinstance(layer, nn.BatchNorm1d)
    }
    has_dropout = any(isinstance(layer, nn.Dropout) for layer in layers)
    # On the CPU this generator is faster than JAX's default.
    key = jax.random.key(0, impl="rbg") if has_dropout else None
    state, batch = (weights, optimizer.init(weights), running, key), (_array(x), _array(target))

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: jax.Array, target: jax.Array) -> Any:
        weights, moments, running, key = state
        key, now = jax.random.split(key) if has_dropout else (None, None)

        def loss_of(weights: Any) -> Any:
            output, moved = _forward(layers, weights, running, now, x)
            return LOSSES[type(criterion)](output, target).mean(), moved

        (loss, running), grads = jax.value_and_grad(loss_of, has_aux=True)(weights)
        changes, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, changes), moments, running, key), loss

    def step() -> list[Any]:
        nonlocal state
        state, loss = update(state, *batch)
        return [loss]

    step.wait = jax.block_until_ready  # only after the last of many steps, as in a user's loop
    return step
