"""Classes of a mixture that are auto-models."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mixedstate import inference
from mixedstate.arrays import Data, Host, as_numbers
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.model import AutoModel

_conditional_log_prob = jax.jit(AutoModel.conditional_log_prob)


class ModelClasses:
    """Classes for `alternate` that each have an auto-model, fitted or not.

    A site's score is log p(xᵢ | its neighbours) under the class's model. The data is
    what `fit` takes as an array: leading axes are replicates, which share their labels,
    and NaN is missing. A site that is missing, or beside a missing one, scores the same
    under every class. A class gets no sites until its model has values.

    Args:
        models: One for each class. Unless all have values, give `alternate` an `init`.
        fixed: Whether the models are known, and so never refitted: one flag for all, or
            one for each.
        min_weight: A class keeps its model while its weights, summed over sites and
            replicates, come to less than this.
        **options: Passed to `fit`, such as `engine` or `ridge`.

    Attributes:
        models: The model of each class.
    """

    def __init__(
        self,
        models: Sequence[AutoModel],
        *,
        fixed: bool | Sequence[bool] = False,
        min_weight: float = 30.0,
        **options: Any,
    ) -> None:
        if not isinstance(models, Sequence) or not models:
            raise ModelError("ModelClasses takes a list of models, one for each class")
        if not all(isinstance(model, AutoModel) for model in models):
            raise ModelError("the model of every class must be an AutoModel")
        if len({model.graph.ndim for model in models}) > 1:
            raise ModelError("the models' sites must have the same number of axes")
        if np.shape(fixed) not in ((), (len(models),)):
            raise DataError(
                f"fixed must be one flag, or one for each of the {len(models)} models"
            )
        if not min_weight > 0:
            raise DataError(f"min_weight must be positive, not {min_weight!r}")
        self.models = tuple(models)
        self.fixed = tuple(np.broadcast_to(fixed, len(models)).astype(bool).tolist())
        self.min_weight = min_weight
        self.options = options
        for model, is_fixed in zip(self.models, self.fixed):
            if is_fixed:
                model.require_values()

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return len(self.models)

    @property
    def graph(self) -> AbstractGraph:
        """The first model's graph, on which the labels lie by default."""
        return self.models[0].graph

    def log_scores(self, data: Data) -> Float[Host, "classes *sites"]:
        """The conditional log probability of each site under each class."""
        usable = [k for k, model in enumerate(self.models) if _has_values(model)]
        if not usable:
            raise ModelError(
                "no class has a fitted model to score with; give alternate an init in "
                f"which some class has at least {self.min_weight:g} sites"
            )
        x = as_numbers(data)
        log_probs = np.stack([_conditional_log_prob(self.models[k], x) for k in usable])
        # Neighbourhoods may differ, so a site counts only if every class can score it.
        unscored = np.isnan(log_probs).any(0)
        log_probs[:, unscored] = 0

        sites = log_probs.shape[-self.graph.ndim :]
        scores = np.full((self.n_classes, *sites), -np.inf, log_probs.dtype)
        scores[usable] = log_probs.reshape(len(usable), -1, *sites).sum(1)
        return scores

    def refitted(
        self, data: Data, weights: Float[Host, "classes *sites"]
    ) -> "ModelClasses":
        """The classes with each free model fitted to the data under its weights."""
        x = as_numbers(data)
        site_axes = x.ndim - len(self.models[0].family.event_shape)
        sites = x.shape[:site_axes][-self.graph.ndim :]
        if weights.shape != (self.n_classes, *sites):
            raise DataError(
                f"the weights have shape {weights.shape}, but {self.n_classes} classes "
                f"on this data need {(self.n_classes, *sites)}"
            )
        replicates = math.prod(x.shape[:site_axes]) // math.prod(sites)

        models = list(self.models)
        for k, model in enumerate(self.models):
            if self.fixed[k] or replicates * weights[k].sum() < self.min_weight:
                continue
            try:
                # Looking `fit` up here spares other classes the import of optax.
                fitted = inference.fit(model, x, weights=weights[k], **self.options)
            except DataError as error:
                raise DataError(f"class {k} cannot be refitted: {error}") from error
            models[k] = fitted.model
        return ModelClasses(
            models, fixed=self.fixed, min_weight=self.min_weight, **self.options
        )


def _has_values(model: AutoModel) -> bool:
    return all(term.value is not None for term in model.terms)
