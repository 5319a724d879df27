"""`mixedstate simulate`, `compare` and `fill`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mixedstate.cli import options, outputs, runtime

if TYPE_CHECKING:
    from mixedstate import AutoModel, Table
    from mixedstate.arrays import Data, Host, Shape
    from mixedstate.inference import Fit

Model = Annotated[
    str | None,
    Option(
        metavar="NAME|MODEL.json",
        help="For fields: motion-texture, rainfall, or a saved model. "
        "By default, rainfall if no value is negative.",
    ),
]
Sweeps = Annotated[
    int | None,
    Option(min=0, help="Run exactly this many sweeps; by default, until converged."),
]

_MOTION_TEXTURE = "motion-texture"
_RAINFALL = "rainfall"
# Each side of a simulated field, if neither the user nor the model gives its shape.
_DEFAULT_SIDE = 256


def fit_field(
    path: str, data: "Data", model: str | None, seed: int, mask: "Host | None" = None
) -> "Fit":
    """Fit a named or saved model to the field from a file."""
    import jax
    import numpy as np

    from mixedstate import inference, io, models
    from mixedstate.io.files import naming

    with naming(path):
        if not model:
            model = _default_model(data)
        runtime.tell(
            f"Reading {path} as fields of shape {np.shape(data)}, for the model {model}"
        )
        engine = None
        if model == _RAINFALL:
            template = models.Rainfall()
            engine = inference.BlockLikelihood()
        elif model == _MOTION_TEXTURE:
            template = models.MotionTexture()
        else:
            template = io.load(model)

        key = jax.random.key(seed)
        with runtime.progress("Fitting"):
            return inference.fit(template, data, mask=mask, engine=engine, key=key)


def _default_model(data: "Data") -> str:
    from mixedstate.fields import as_numbers

    if (as_numbers(data) < 0).any():
        return _MOTION_TEXTURE
    return _RAINFALL


def simulate(
    model: Annotated[Path, Argument(metavar="MODEL.json")],
    shape: Annotated[
        str | None,
        Option(metavar="ROWSxCOLS", help="By default the model's own, or 256x256."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Save the field: .npy, .npz, .csv or .nc."),
    ] = None,
    plot: options.Plot = None,
    sweeps: Sweeps = None,
    atom_share: Annotated[
        float | None, Option(help="Hold the share of zeros at this value.")
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a field from a saved model.

    Example: mixedstate simulate river.json --shape 240x320 -o field.npy
    --plot field.png
    """
    import jax
    import numpy as np

    import mixedstate as ms
    from mixedstate.io.fields import check_format
    from mixedstate.io.files import naming

    outputs.claim([model], overwrite, output, figure=plot)
    loaded = ms.io.load(model)
    sites = _shape_to_simulate(shape, loaded)
    if output:
        check_format(output, len(sites) + len(loaded.family.event_shape))

    key = jax.random.key(seed)
    with naming(model), runtime.progress("Sampling"):
        draw = ms.inference.sample(
            key, loaded, sites, sweeps=sweeps, atom_share=atom_share
        )
        field = np.asarray(draw)

    atoms = loaded.family.codes if isinstance(loaded.family, ms.MixedState) else ()
    runtime.show(_summary(field, atoms, f"A field of shape {sites}"))
    if output:
        ms.io.write_field(output, field, overwrite=overwrite)
    if plot:
        with outputs.figure(plot, rows=1, columns=1, size=(6, 5)) as (ax,):
            ms.plot.field(field, ax, atoms=atoms)
    if not output and not plot:
        runtime.tell("To keep the field, add -o FIELD.npy or --plot FIGURE.png")


def _shape_to_simulate(option: str | None, model: "AutoModel") -> "Shape":
    if option:
        return options.whole_numbers(option, "--shape")
    if model.shape:
        return model.shape
    return (_DEFAULT_SIDE,) * model.graph.ndim


def _summary(field: "Host", atoms: tuple[float, ...], title: str) -> "Table":
    """The share of atoms in a field, and the moments of its other values."""
    import numpy as np

    from mixedstate import Table

    continuous = field[np.isfinite(field) & ~np.isin(field, atoms)]
    atom_share = 1 - continuous.size / field.size
    mean = None
    sd = None
    if continuous.size > 0:
        mean = float(continuous.mean())
        sd = float(continuous.std())
    quantities = ["share of atoms", "mean of the rest", "sd of the rest"]
    return Table({"quantity": quantities, "value": [atom_share, mean, sd]}, title)


def compare(
    first: Annotated[Path, Argument(metavar="A.json")],
    others: Annotated[list[Path], Argument(metavar="B.json...")],
    json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """The symmetrised Kullback-Leibler divergence per site between saved models.

    Example: mixedstate compare river.json sea.json
    """
    import jax
    import numpy as np

    import mixedstate as ms
    from mixedstate.models.motion_texture.fitting import require_same_settings

    paths = [first, *others]
    models = [ms.io.load(path) for path in paths]
    settings = [ms.io.load_measurement(path) for path in paths]
    pairs = list(itertools.combinations(range(len(paths)), 2))
    for i, j in pairs:
        require_same_settings(settings[i], settings[j], f"{paths[i]} and {paths[j]}")

    with runtime.progress("Simulating"):
        divergences = ms.inference.divergence_matrix(jax.random.key(seed), models)

    values = np.asarray(divergences.value)
    errors = np.asarray(divergences.stderr)
    table = ms.Table(
        {
            "first": [str(paths[i]) for i, _ in pairs],
            "second": [str(paths[j]) for _, j in pairs],
            "divergence": [float(values[pair]) for pair in pairs],
            "stderr": [float(errors[pair]) for pair in pairs],
        }
    )
    if json:
        for row in table.rows():
            runtime.show(row, as_json=True)
    else:
        runtime.show(table)


def fill(
    field: Annotated[
        Path,
        Argument(
            metavar="FIELD",
            help=".npy, .npz, CSV, NetCDF or HDF5. "
            "NaN, fill values and empty cells are gaps.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="Where to save the completed field.")
    ],
    model: Model = None,
    draws: Annotated[
        int, Option(min=1, help="More than one are saved along a new first axis.")
    ] = 1,
    sweeps: Sweeps = None,
    plot: options.Plot = None,
    variable: options.Variable = None,
    header: options.Header = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the missing values of a field given the rest. A saved model is used as it
    is; a named one is fitted first.

    Example: mixedstate fill radar.nc --variable rain --model rainfall -o filled.nc
    """
    import jax
    import numpy as np

    from mixedstate import inference, io
    from mixedstate.io.fields import check_format
    from mixedstate.io.files import naming

    outputs.claim(runtime.flattened([field], model), overwrite, output, figure=plot)
    data = io.read_field(field, variable, header=header)
    keeps_draw_axis = draws > 1
    check_format(output, data.ndim + 1 if keeps_draw_axis else data.ndim)

    if model is None or model in (_MOTION_TEXTURE, _RAINFALL):
        fitted = fit_field(str(field), data, model, seed).model
    else:
        fitted = io.load(model)
    key = jax.random.key(seed)
    with naming(field), runtime.progress("Filling"):
        filled = inference.impute(key, fitted, data, draws=draws, sweeps=sweeps)

    result = filled if keeps_draw_axis else filled[0]
    io.write_field(output, result, like=field, header=header, overwrite=overwrite)
    gaps = np.isnan(np.asarray(data, float))
    runtime.tell(f"Filled {gaps.sum():,} of {gaps.size:,} values; saved {output}")
    if plot:
        _plot_filling(plot, data, filled[0])


def _plot_filling(path: Path, data: "Data", filled: "Data") -> None:
    """Save a figure of the field that had the most gaps, before and after."""
    import numpy as np

    from mixedstate import plot

    rows, cols = np.atleast_2d(np.asarray(data)).shape[-2:]
    before = np.asarray(data).reshape(-1, rows, cols)
    after = np.asarray(filled).reshape(-1, rows, cols)
    most_gaps = np.isnan(before).sum(axis=(1, 2)).argmax()
    with outputs.figure(path, rows=1, columns=2, size=(5.5, 4.5)) as axes:
        plot.comparison(before[most_gaps], after[most_gaps], axes)
        axes[1].set_title("Filled")
