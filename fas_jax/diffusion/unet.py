"""A U-Net over the port grid, in Flax NNX. It takes one sample, with channels last."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fas_jax.diffusion.convolution import convolve

Features = Float[Array, "rows cols channels"]
Context = Float[Array, " context"]
Patch = tuple[int, int]
ZEROS = nnx.initializers.zeros


def _normalise(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-4)


def _fold(x: Features, patch: Patch) -> Features:
    """Stack the ports of each patch as channels."""
    rows, cols = x.shape[0] // patch[0], x.shape[1] // patch[1]
    return x.reshape(rows, patch[0], cols, patch[1], -1).swapaxes(1, 2).reshape(rows, cols, -1)


def _unfold(x: Features, patch: Patch) -> Features:
    rows, cols, _ = x.shape
    return x.reshape(rows, cols, *patch, -1).swapaxes(1, 2).reshape(rows * patch[0], cols * patch[1], -1)


class GatedBlock(nnx.Module):
    """A convolution and a gated mixer, steered by the context and by the whole aperture's average."""

    def __init__(self, width: int, context: int, kernel: Patch, rngs: nnx.Rngs) -> None:
        self.steer = nnx.Linear(context + width, 2 * width, kernel_init=ZEROS, rngs=rngs)
        self.conv = nnx.Conv(width, width, kernel, use_bias=False, rngs=rngs)
        self.value = nnx.Linear(width, 2 * width, rngs=rngs)
        self.gate = nnx.Linear(width, 2 * width, rngs=rngs)
        self.project = nnx.Linear(2 * width, width, kernel_init=ZEROS, use_bias=False, rngs=rngs)

    def __call__(self, x: Features, context: Context) -> Features:
        h = _normalise(x)
        scale, shift = jnp.split(self.steer(jnp.concatenate([context, jnp.mean(h, axis=(0, 1))])), 2)
        h = convolve(h, self.conv.kernel[...]) * (1 + scale) + shift
        return x + self.project(self.value(h) * jax.nn.relu(self.gate(h)))


class ResidualBlock(nnx.Module):
    """Two convolutions with the context added between them."""

    def __init__(self, width: int, context: int, kernel: Patch, rngs: nnx.Rngs) -> None:
        self.steer = nnx.Linear(context, width, rngs=rngs)
        self.first = nnx.Conv(width, width, kernel, use_bias=False, rngs=rngs)
        self.second = nnx.Conv(width, width, kernel, kernel_init=ZEROS, rngs=rngs)

    def __call__(self, x: Features, context: Context) -> Features:
        h = self.first(jax.nn.silu(_normalise(x))) + self.steer(context)
        return x + self.second(jax.nn.silu(_normalise(h)))


class Attention(nnx.Module):
    """Self-attention among the patches of the coarsest grid."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.mix = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.project = nnx.Linear(width, width, kernel_init=ZEROS, use_bias=False, rngs=rngs)

    def __call__(self, x: Features) -> Features:
        width = x.shape[-1]
        query, key, value = jnp.split(self.mix.kernel[...], 3, axis=1)
        h = _normalise(x).reshape(-1, width)
        # The weights meet first, so that the sampler multiplies them once for all its steps.
        scores = h @ (query @ key.T / width**0.5) @ h.T
        return x + (jax.nn.softmax(scores) @ h @ self.project(value)).reshape(x.shape)


class UNet(nnx.Module):
    """Maps that move from step to step, fixed maps and a summary vector in; maps and one number out.

    The compact form works on 2 x 2 patches, with gated blocks and attention. The plain form is a
    residual U-Net with three resolutions. Both pad any grid to fit, and leave an axis of one port alone.
    """

    def __init__(
        self, shape: Patch, maps: int, features: int, outputs: int, *, width: int, plain: bool, rngs: nnx.Rngs
    ) -> None:
        self.halve = (min(shape[0], 2), min(shape[1], 2))
        self.patch = (1, 1) if plain else self.halve
        kernel = (2 * self.halve[0] - 1, 2 * self.halve[1] - 1)
        widths = [width, 2 * width, 4 * width] if plain else [width, 2 * width]
        block = ResidualBlock if plain else GatedBlock
        context, ports, halved = 2 * width, self.patch[0] * self.patch[1], self.halve[0] * self.halve[1]
        pairs = list(itertools.pairwise(widths))

        self.embed = nnx.List([nnx.Linear(n, context, rngs=rngs) for n in (features, context, context)])
        self.stem = nnx.Conv(ports * maps, width, kernel if plain else (1, 1), rngs=rngs)
        self.encoder = nnx.List([block(fine, context, kernel, rngs) for fine, _ in pairs])
        self.down = nnx.List([nnx.Linear(halved * fine, coarse, rngs=rngs) for fine, coarse in pairs])
        self.middle = nnx.List([block(widths[-1], context, kernel, rngs) for _ in range(1 if plain else 2)])
        self.attention = None if plain else Attention(widths[-1], rngs)
        self.up = nnx.List([nnx.Linear(coarse, halved * fine, rngs=rngs) for fine, coarse in pairs])
        self.decoder = nnx.List([block(fine, context, kernel, rngs) for fine, _ in pairs])
        self.head = nnx.Linear(width, ports * outputs, kernel_init=ZEROS, use_bias=False, rngs=rngs)
        self.global_head = nnx.Linear(context + widths[-1], outputs + 1, kernel_init=ZEROS, rngs=rngs)

    def _stem(self, moving: Features, fixed: Features) -> Features:
        """The first layer. Its share of the `fixed` maps is a term of its own, which leaves the sampler's loop."""
        rows, cols, count = moving.shape
        padding = ((0, -rows % self.halve[0] ** 2), (0, -cols % self.halve[1] ** 2), (0, 0))
        kernel = self.stem.kernel[...]
        by_port = kernel.reshape(*kernel.shape[:2], -1, count + fixed.shape[-1], kernel.shape[-1])
        x = jnp.asarray(self.stem.bias[...])  # type: ignore[index]
        for maps, share in ((fixed, by_port[..., count:, :]), (moving, by_port[..., :count, :])):
            if maps.size:
                patches = _fold(jnp.pad(maps, padding), self.patch)
                x += convolve(patches, share.reshape(*kernel.shape[:2], patches.shape[-1], -1))
        return x

    def __call__(
        self, moving: Features, fixed: Features, summary: Float[Array, " features"]
    ) -> tuple[Features, Float[Array, ""]]:
        context = jax.nn.silu(self.embed[0](summary))
        for layer in self.embed[1:]:
            context += jax.nn.silu(layer(context))

        rows, cols, _ = moving.shape
        x, skips = self._stem(moving, fixed), []
        for block, down in zip(self.encoder, self.down, strict=True):
            skips.append(block(x, context))
            x = down(_fold(skips[-1], self.halve))
        for index, block in enumerate(self.middle):
            x = block(x, context)
            if self.attention is not None and index == 0:
                x = self.attention(x)
        overall = self.global_head(jnp.concatenate([context, jnp.mean(_normalise(x), axis=(0, 1))]))
        for block, up in reversed(list(zip(self.decoder, self.up, strict=True))):
            x = block(skips.pop() + _unfold(up(x), self.halve), context)
        return _unfold(self.head(x), self.patch)[:rows, :cols] + overall[1:], overall[0]
