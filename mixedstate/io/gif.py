"""Whether a GIF is whole. FFmpeg ends quietly at the first block that is not."""

import mmap
from pathlib import Path

from mixedstate.errors import DataError

# The first byte of each kind of block.
_IMAGE, _EXTENSION, _END = b",!;"
# The bytes of the file's header and of an image's, and where their flags lie.
_HEADER, _HEADER_FLAGS = 13, 10
_IMAGE_HEADER, _IMAGE_FLAGS = 10, 9


def check_blocks(file: Path) -> None:
    """Raise unless each block leads to the next, and the last to the end marker."""
    with (
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        n_frames = 0
        try:
            position = _HEADER + _palette_bytes(content[_HEADER_FLAGS])
            while content[position] != _END:
                if content[position] == _IMAGE:
                    palette = _palette_bytes(content[position + _IMAGE_FLAGS])
                    # One more byte gives the size of the compression's codes.
                    position += _IMAGE_HEADER + palette + 1
                    n_frames += 1
                elif content[position] == _EXTENSION:
                    position += 2
                else:
                    raise DataError(f"damaged after frame {n_frames}")
                # The content comes in pieces that start with their length, until 0.
                while content[position]:
                    position += 1 + content[position]
                position += 1
        except IndexError:
            raise DataError("truncated: the GIF has no end marker") from None


def _palette_bytes(flags: int) -> int:
    has_palette = flags & 0x80
    n_colours = 2 << (flags & 0x07)
    return 3 * n_colours if has_palette else 0
