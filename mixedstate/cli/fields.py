"""`mixedstate simulate`, `compare` and `fill`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mixedstate.cli import options, outputs, runtime, templates
from mixedstate.io.field_options import FieldOptions

if TYPE_CHECKING:
    from mixedstate import AutoModel, Table
    from mixedstate.arrays import Data, Host, Shape
    from mixedstate.inference import Fit
    from mixedstate.models import LatentField

Sweeps = Annotated[
    int | None,
    Option(min=0, help="Run an auto-model for exactly this many sweeps."),
]

# Each side of a simulated field, if neither the user nor the model gives its shape.
_DEFAULT_SIDE = 256


def fit_field(
    path: str, data: "Data", model: str | None, seed: int, mask: "Host | None" = None
) -> "Fit[Any]":
    """Fit a named or saved model to the field from a file."""
    import jax
    import numpy as np

    from mixedstate import inference
    from mixedstate.io.files import naming

    model = model or templates.LATENT_FIELD
    template, engine = templates.template_and_engine(model, min(np.ndim(data), 2))
    with naming(path):
        runtime.tell(
            f"Reading {path} as fields of shape {np.shape(data)}, for the model {model}"
        )
        key = jax.random.key(seed)
        with runtime.progress("Fitting"):
            return inference.fit(template, data, mask=mask, engine=engine, key=key)


def _sweeps_for(model: "AutoModel | LatentField", sweeps: int | None) -> int | None:
    """The option, unless the model has no use for it."""
    from mixedstate.models import LatentField

    if sweeps is not None and isinstance(model, LatentField):
        runtime.tell(
            "A latent field is drawn without sweeps, so --sweeps has no effect"
        )
        return None
    return sweeps


def simulate(
    model: Annotated[Path, Argument(metavar="MODEL.json")],
    shape: Annotated[
        str | None,
        Option(metavar="ROWSxCOLS", help="By default the model's own, or 256x256."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Save the field: .npy, .csv, .nc, .tif or .asc."),
    ] = None,
    json: options.Json = False,
    plot: options.Plot = None,
    sweeps: Sweeps = None,
    atom_share: Annotated[
        float | None, Option(help="Hold an auto-model's share of zeros at this value.")
    ] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw a field from a saved model. That of a fit has the statistics of its data.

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
    target = ms.io.load_target(model)
    atoms, event_shape = _atoms_and_event_shape(loaded)
    if output:
        check_format(output, len(sites) + len(event_shape))

    key = jax.random.key(seed)
    with naming(model), runtime.progress("Sampling"):
        draw = ms.inference.simulate(
            key,
            loaded,
            sites,
            target=target,
            sweeps=_sweeps_for(loaded, sweeps),
            atom_share=atom_share,
        )
        field = np.asarray(draw)

    if plot:
        with outputs.figure(plot, rows=1, columns=1, size=(6, 5)) as (ax,):
            ms.plot.field(field, ax, atoms=atoms)
            title = outputs.simulation_title(loaded, target)
            if atom_share is not None:
                title = f"Simulation, with the share of zeros held at {atom_share:g}"
            ax.set_title(title)
    if output:
        ms.io.write_field(output, field, overwrite=overwrite)
    runtime.show_table(_summary(field, atoms, f"A field of shape {sites}"), json)
    if not output and not plot:
        runtime.tell("To keep the field, add -o FIELD.npy or --plot FIGURE.png")


def _atoms_and_event_shape(
    model: "AutoModel | LatentField",
) -> "tuple[tuple[float, ...], Shape]":
    import mixedstate as ms

    if isinstance(model, ms.models.LatentField):
        return model.atoms, ()
    family = model.family
    return family.codes if isinstance(family, ms.MixedState) else (), family.event_shape


def _shape_to_simulate(option: str | None, model: "AutoModel | LatentField") -> "Shape":
    if option:
        return options.whole_numbers(option, "--shape")
    if model.shape:
        return model.shape
    return (_DEFAULT_SIDE,) * model.ndim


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
    against_first: Annotated[
        bool,
        Option("--against-first", help="Compare only the first with each other one."),
    ] = False,
    json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """The symmetrised Kullback-Leibler divergence between saved models: that of a site
    given the rest, on fields like their data.

    Example: mixedstate compare river.json sea.json
    """
    import jax
    import numpy as np

    import mixedstate as ms
    from mixedstate.models.motion_texture import comparability

    paths = [first, *others]
    models = [ms.io.load(path) for path in paths]
    settings = [ms.io.load_measurement(path) for path in paths]
    pairs = list(itertools.combinations(range(len(paths)), 2))
    if against_first:
        pairs = [pair for pair in pairs if 0 in pair]
    for i, j in pairs:
        both = f"{paths[i]} and {paths[j]}"
        comparability.require_same_settings(settings[i], settings[j], both)
        if comparability.rates_differ(settings[i], settings[j]):
            runtime.complain(
                f"{both} differ in frame rate, and speeds are in pixels a frame; "
                f"refit the second with --like {paths[i]}",
                "warning",
            )

    key = jax.random.key(seed)
    targets = [ms.io.load_target(path) for path in paths]
    with runtime.progress("Simulating"):
        divergences = ms.inference.conditional_divergences(key, models, targets)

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
    runtime.show_table(table, json)


def fill(
    field: Annotated[
        Path,
        Argument(
            metavar="FIELD",
            help=".npy, .npz, CSV, NetCDF, HDF5, GeoTIFF, ESRI ASCII or GRIB. "
            "NaN, fill values and empty cells are gaps.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="Where to save the completed field.")
    ],
    model: templates.Model = None,
    draws: Annotated[
        int, Option(min=1, help="More than one are saved along a new first axis.")
    ] = 1,
    sweeps: Sweeps = None,
    plot: options.Plot = None,
    variable: options.Variable = None,
    header: options.Header = None,
    label_columns: options.LabelColumns = None,
    totals: options.Totals = None,
    missing: options.Missing = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the missing values of a field given the rest. A saved model is used as it
    is; a named one is fitted first.

    Example: mixedstate fill radar.nc --variable rain -o filled.nc
    """
    import jax
    import numpy as np

    from mixedstate import inference, io
    from mixedstate.io.fields import check_format, read_with
    from mixedstate.io.files import naming

    outputs.claim(runtime.flattened([field], model), overwrite, output, figure=plot)
    codes = options.codes(missing)
    reading = FieldOptions(variable, header, label_columns, totals, codes)
    data = read_with(field, reading)
    keeps_draw_axis = draws > 1
    # A long table can hold more than two axes, but not one that it did not have.
    like = None if keeps_draw_axis else field
    check_format(output, data.ndim + keeps_draw_axis, like)

    if model is None or model in templates.NAMES:
        fitted = fit_field(str(field), data, model, seed).model
    else:
        fitted = io.load(model)
        ids = getattr(getattr(fitted, "graph", None), "ids", None)
        if ids is not None:
            data = read_with(field, reading, sites=ids)
    key = jax.random.key(seed)
    with naming(field), runtime.progress("Filling"):
        filled = inference.impute(
            key, fitted, data, draws=draws, sweeps=_sweeps_for(fitted, sweeps)
        )

    result = filled if keeps_draw_axis else filled[0]
    io.write_field(output, result, like=field, overwrite=overwrite, **vars(reading))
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
