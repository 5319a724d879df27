"""Reading frames and fields, and saving models and results."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.io.batch import process
    from mixedstate.io.fields import read_field, write_field
    from mixedstate.io.frames import Frames, read_frames
    from mixedstate.io.images import read_labels, read_mask, write_flo, write_labels
    from mixedstate.io.saved import load, load_measurement, save
    from mixedstate.io.selection import Selection
    from mixedstate.io.video import video_writer

__all__ = [
    "Frames",
    "Selection",
    "load",
    "load_measurement",
    "process",
    "read_field",
    "read_frames",
    "read_labels",
    "read_mask",
    "save",
    "video_writer",
    "write_field",
    "write_flo",
    "write_labels",
]

__getattr__, __dir__ = _lazy.attach(__name__)
