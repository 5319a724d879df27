"""From the optimum of a latent field's fit to a `Fit`."""

import functools
from collections import OrderedDict
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.latent.coordinates import PRIOR_SD
from mixedstate.inference.status import Status
from mixedstate.latent.field import LatentField

# A parameter is undetermined if the prior gives this share of its variance.
_PRIOR_SHARE = 0.5


@runtime_checkable
class Form(Protocol):
    """A pytree that maps points to models."""

    def model(self, template: LatentField, point: Array) -> LatentField:
        """The template with its kernel, amplitude and coefficients set."""


class Optimum(NamedTuple):
    """Where a fit ended.

    Attributes:
        hessian: That of the loss, with the weak prior.
        scatter: A root of the covariance of the loss's gradient.
    """

    point: Float[Host, " size"]
    hessian: Float[Host, "size size"]
    scatter: Float[Host, "size _"]
    steps: int
    converged: bool


def fit_of(
    template: LatentField, form: Form, optimum: Optimum, method: str, n_sites: int
) -> Fit[LatentField]:
    """The fit, with sandwich errors that the delta method carries to the parameters."""
    bare = LatentField(template.atoms, ndim=template.ndim)
    with jax.enable_x64(True):
        found, slopes = jax.device_get(_model_and_slopes(form, bare, optimum.point))
    model = template.replace(
        kernel=found.kernel, amplitude=found.amplitude, coefficients=found.coefficients
    )
    names = list(model.params)
    influence = np.linalg.solve(
        optimum.hessian, np.array([slopes[n] for n in names]).T
    ).T
    from_prior = influence / PRIOR_SD
    root = np.hstack([influence @ optimum.scatter, from_prior])
    variances = np.sum(root**2, axis=1)
    is_open = np.sum(from_prior**2, axis=1) > _PRIOR_SHARE * variances
    return Fit(
        model,
        stderr=dict(zip(names, np.sqrt(variances).tolist())),
        status=Status.CONVERGED if optimum.converged else Status.STOPPED,
        steps=optimum.steps,
        method=method,
        n_sites=n_sites,
        undetermined=dict(zip(names, is_open.tolist())),
        constrained=(),
        log_likelihood=None,
        effective_parameters=float(len(optimum.point)),
        covariance=root @ root.T,
    )


@jax.jit
def _model_and_slopes(
    form: Form, template: LatentField, point: Array
) -> tuple[LatentField, dict[str, Array]]:
    model_at = functools.partial(form.model, template)

    def params_at(point: Array) -> dict[str, Array]:
        return OrderedDict(
            (k, jnp.asarray(v)) for k, v in model_at(point).params.items()
        )

    return model_at(point), jax.jacfwd(params_at)(point)
