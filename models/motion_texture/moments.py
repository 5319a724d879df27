"""Second moments of a channel, from which its conditional law on any region follows in closed form.

Given that it is not zero, a site of a Gaussian auto-model is a linear regression on its neighbours'
sums. Sums of z zᵀ, for z = (value, 1, neighbour sums, covariates), therefore hold all that a fit needs.
"""

import numpy as np

from mixedstate.arrays import Host
from mixedstate.models.motion_texture.channels import Channel


def regressors(channel: Channel) -> Host:
    """z at every site, along the first axis; zero at the atom."""
    x, (rows, cols) = channel.values, channel.values.shape
    z = np.empty(
        (2 + len(channel.offsets) + len(channel.covariates), rows, cols), np.float32
    )
    z[0], z[1] = x, 1
    padded = np.pad(x, 2, "reflect")
    for row, (i, j) in zip(z[2:], channel.offsets):
        np.add(
            padded[2 + i :, 2 + j :][:rows, :cols],
            padded[2 - i :, 2 - j :][:rows, :cols],
            out=row,
        )
    for row, covariate in zip(z[2 + len(channel.offsets) :], channel.covariates):
        row[:] = covariate
    if channel.has_atom:
        z *= (x != 0).astype(np.float32)
    return z


def by_cell(channel: Channel, side: int) -> Host:
    """The mean of z zᵀ in each whole square cell, with axes (cell, z, z)."""
    z = regressors(channel)
    rows, cols = (n // side for n in z.shape[1:])
    z = z[:, : rows * side, : cols * side]
    # Moving each row of a cell as one item is several times faster than moving its numbers singly.
    strips = (
        np.ascontiguousarray(z).view(f"V{4 * side}").reshape(len(z), rows, side, cols)
    )
    cells = (
        np.ascontiguousarray(strips.transpose(1, 3, 0, 2))
        .view(np.float32)
        .reshape(rows * cols, len(z), -1)
    )
    return np.asarray(
        cells @ np.ascontiguousarray(cells.swapaxes(1, 2) * np.float32(1 / side**2))
    )


def by_region(channel: Channel, regions: list[Host]) -> Host:
    """The sum of z zᵀ over each list of flat indices."""
    z = regressors(channel).reshape(-1, channel.values.size)
    return np.array(
        [part @ part.T for part in (z.take(region, axis=1) for region in regions)],
        float,
    )


def regress(moments: Host) -> tuple[Host, Host]:
    """The weights that turn z into the residual, and the residual's variance. Leading axes are kept."""
    size, count = moments.shape[-1], moments[..., 1, 1] + 1e-9
    ridge = (1e-4 * moments[..., :1, :1] + 1e-9) * np.diag(
        [1e-6] + [1.0] * (size - 2)
    ) + 1e-12 * np.eye(size - 1)
    slopes = np.linalg.solve(moments[..., 1:, 1:] + ridge, moments[..., 1:, :1])[..., 0]
    weights = np.concatenate([np.ones_like(slopes[..., :1]), -slopes], axis=-1)
    return weights, np.maximum(
        np.einsum("...a,...ab,...b", weights, moments, weights), 0
    ) / count + 1e-4
