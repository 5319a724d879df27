"""How well a recogniser names clips that it was not trained on."""

import collections
from collections.abc import Sequence

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit

from mixedstate.arrays import Data
from mixedstate.models.motion_texture.recognizer import Recognizer
from mixedstate.models.motion_texture.transformer import Clips, listed
from mixedstate.table import Table

_FOLDS = 5
_NEVER_HELD_OUT = -1


def held_out(recognizer: Recognizer, clips: Clips, y: Data | Sequence[str]) -> Table:
    """Each class's right choices and confusions, with a fifth held out at a time.

    Clips of one scene flatter the score. A class's only clip is never held out.
    """
    described = [recognizer.descriptor.describe(clip) for clip in listed(clips)]
    classes = np.asarray(y)
    names, counts = np.unique(classes, return_counts=True)
    folds = np.full(len(classes), _NEVER_HELD_OUT)
    for name, count in zip(names[counts > 1], counts[counts > 1]):
        # Neighbours in the list, which are often alike, are held out together.
        folds[classes == name] = np.arange(count) * min(count, _FOLDS) // count

    answers = {name: collections.Counter[str]() for name in names.tolist()}
    for kept, hidden in PredefinedSplit(folds).split():
        trained = clone(recognizer).set_params(unknown=None)
        trained.fit([described[n] for n in kept], classes[kept])
        for n, answer in zip(hidden, trained.predict([described[n] for n in hidden])):
            answers[classes[n]][str(answer)] += 1

    tried = sum(own.total() for own in answers.values())
    right = [own.pop(str(name), 0) for name, own in answers.items()]
    title = "No class has a second clip to hold out"
    if tried:
        title = f"{sum(right)} of {tried} held-out clips get their class"
    columns = {
        "class": names.tolist(),
        "clips": counts.tolist(),
        "right": [n if count > 1 else None for n, count in zip(right, counts)],
        "mistaken for": [
            ", ".join(f"{name} ({count})" for name, count in own.most_common())
            for own in answers.values()
        ],
    }
    return Table(dict(columns), title)
