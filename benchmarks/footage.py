"""What cameras do to a clip: shake, pan, exposure, flicker, noise and compression."""

import tempfile
from pathlib import Path

import av
import numpy as np
from scipy import ndimage

from mixedstate import io


def as_levels(frames):
    return np.clip(np.rint(frames), 0, 255).astype(np.uint8)


def moved(frames, offsets):
    """Each frame seen from its own offset, less a margin that hides the borders."""
    margin = int(np.ceil(np.abs(offsets).max())) + 1
    shifted = [
        ndimage.shift(np.float32(f), o, mode="nearest") for f, o in zip(frames, offsets)
    ]
    return as_levels(shifted)[:, margin:-margin, margin:-margin]


def shake(count, size, onset=0, seed=0):
    """Offsets of up to so many pixels, from some frame on."""
    offsets = np.random.default_rng(seed).uniform(-size, size, (count, 2))
    offsets[:onset] = 0
    return offsets


def pan(count, speed):
    return (np.arange(count)[:, None] - count / 2) * np.array([0.0, speed])


def ramped(frames, onset):
    """The exposure falls by 25% over 20 frames."""
    gains = 1 - 0.25 * np.clip((np.arange(len(frames)) - onset) / 20, 0, 1)
    return as_levels(frames * gains[:, None, None])


def flickering(frames, onset):
    gains = 1 + 0.02 * np.random.default_rng(0).normal(size=len(frames))
    gains[:onset] = 1
    return as_levels(frames * gains[:, None, None])


def noisy(frames, onset):
    noise = np.random.default_rng(0).normal(0, 3, frames.shape)
    noise[:onset] = 0
    return as_levels(frames + noise)


def compressed(frames, crf):
    rows, cols = (n // 2 * 2 for n in frames.shape[1:])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.mp4"
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", 25, options={"crf": str(crf)})
            stream.height, stream.width = rows, cols
            for frame in frames[:, :rows, :cols]:
                picture = av.VideoFrame.from_ndarray(frame.copy(), "gray")
                container.mux(stream.encode(picture))
            container.mux(stream.encode())
        return np.asarray(io.read_frames(path))


def halved(frames):
    return as_levels(np.asarray(io.read_frames(frames, downscale=2)))
