import itertools
import struct
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from media import cut_short, write_audio, write_video
from PIL import ExifTags, Image

import mixedstate as ms
from mixedstate import io
from mixedstate.io.selection import as_clips, labelled_clips
from mixedstate.models import motion_texture

CLIP = motion_texture.render("waves", 12, (64, 96))
# The arguments of `write_video` for each way to store it.
STORED = {
    "a.mp4": {},
    "a.mov": {"pixels": "yuv444p"},
    "a.mkv": {"pixels": "yuv420p10le"},
    "full.mp4": {"color_range": 2},
    "a.avi": {"codec": "mpeg4", "options": {}},
    "a.webm": {"codec": "libvpx-vp9", "options": {"lossless": "1"}},
    "a.mpg": {"codec": "mpeg2video", "options": {}},
}


def read(source, **options):
    return np.asarray(io.read_frames(source, **options))


def alike(frames, expected, least=0.995):
    """Whether two clips have one shape, and a correlation above `least`."""
    if frames.shape != expected.shape:
        return False
    return np.corrcoef(frames.ravel(), expected.ravel())[0, 1] > least


@pytest.mark.parametrize("name", STORED)
def test_the_same_footage_stored_another_way(name, tmp_path):
    path = write_video(tmp_path / name, CLIP, **STORED[name])
    assert alike(read(path), CLIP)
    stored = motion_texture.fit_clip(path).params
    plain = motion_texture.fit_clip(CLIP).params
    assert stored["b"] == pytest.approx(plain["b"], rel=0.25)
    plain_ratio = plain["h_H"] / plain["b"]
    assert stored["h_H"] / stored["b"] == pytest.approx(plain_ratio, abs=0.06)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotated_video_comes_upright(turns, tmp_path):
    turned = np.rot90(CLIP, -turns, axes=(1, 2))
    path = write_video(tmp_path / "a.mp4", turned, rotation=90 * turns)
    assert alike(read(path), CLIP)


@pytest.mark.parametrize("axis", [1, 2])
def test_mirrored_video_is_read_as_a_player_shows_it(axis, tmp_path):
    path = write_video(tmp_path / "a.mp4", np.flip(CLIP, axis))
    content = bytearray(path.read_bytes())
    # The track's matrix lies 44 bytes after the name of its header.
    matrix = content.index(b"tkhd") + 44
    diagonal = matrix if axis == 2 else matrix + 16
    struct.pack_into(">i", content, diagonal, -(2**16))
    path.write_bytes(content)
    assert alike(read(path), CLIP)


@pytest.mark.parametrize("shown", [range(5, 12), range(8)])
def test_an_edit_list_hides_frames(shown, tmp_path):
    path = write_video(tmp_path / "a.mp4", CLIP, options={"crf": "1", "bf": "0"})
    content = bytearray(path.read_bytes())
    # The one edit has a length in milliseconds, and a start in 12,800ths of a second.
    edit = content.index(b"elst") + 12
    struct.pack_into(">ii", content, edit, 40 * len(shown), 512 * shown[0])
    path.write_bytes(content)
    assert alike(read(path), CLIP[shown])


def remux(path, *sources, default=0):
    """Copy each source's video into one file, with no decoding."""
    with av.open(path, "w") as target:
        inputs = [av.open(source) for source in sources]
        streams = [target.add_stream_from_template(own.streams[0]) for own in inputs]
        streams[default].disposition = av.stream.Disposition.default
        for source, stream in zip(inputs, streams):
            stream.time_base = source.streams[0].time_base
        for source, stream in zip(inputs, streams):
            with source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.stream = stream
                    target.mux(packet)
    return path


def test_a_remuxed_avi_counts_ticks_and_not_frames(tmp_path):
    source = write_video(tmp_path / "a.mkv", CLIP, **STORED["a.avi"])
    assert alike(read(remux(tmp_path / "a.avi", source)), CLIP)


def test_the_default_stream_is_read(tmp_path):
    preview = write_video(tmp_path / "preview.mkv", CLIP[:, ::2, ::2])
    main = write_video(tmp_path / "main.mkv", CLIP)
    assert alike(read(remux(tmp_path / "a.mkv", preview, main, default=1)), CLIP)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("a.mkv", {"codec": "ffv1", "options": {}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mjpeg", "pixels": "yuvj420p", "options": {}}),
        ("a.avi", {"codec": "ffv1", "options": {}}),
        ("a.gif", {"codec": "gif", "pixels": "gray", "options": {}}),
        ("a.h264", {}),
    ],
)
def test_frames_lost_to_damage_are_an_error(name, way, tmp_path):
    path = write_video(tmp_path / name, np.tile(CLIP, (3, 1, 1)), **way)
    assert len(read(path)) == 36
    content = np.fromfile(path, np.uint8)
    content[len(content) * 4 // 10 : len(content) * 6 // 10] = 0
    content.tofile(path)
    with pytest.raises(ms.DataError, match=r"damaged|truncated"):
        read(path)


def test_nearly_square_pixels_are_made_square_too(tmp_path):
    path = write_video(tmp_path / "a.mp4", CLIP, sample_aspect_ratio=Fraction(13, 12))
    assert read(path).shape == (12, 64, 104)


def test_wide_pixels_are_made_square(tmp_path):
    squeezed = np.uint8(CLIP.reshape(12, 64, 48, 2).mean(-1))
    path = write_video(tmp_path / "a.mp4", squeezed, sample_aspect_ratio=Fraction(2))
    assert alike(read(path), CLIP, 0.98)


def test_interlaced_video_loses_its_combing(tmp_path):
    moments = np.array([np.roll(CLIP[0], 3 * t, axis=1) for t in range(12)])
    odd_rows = np.arange(64)[:, None] % 2 == 1
    woven = np.where(odd_rows, moments[1::2], moments[::2])
    top_field_first = {"crf": "1", "x264-params": "tff=1"}
    frames = read(write_video(tmp_path / "a.mp4", woven, options=top_field_first))
    assert alike(frames, moments[::2], 0.96) or alike(frames, moments[1::2], 0.96)
    assert not alike(woven, moments[::2], 0.9)


def test_repeats_and_gaps_in_time_leave_the_fit_alone(tmp_path):
    def fit(name, frames, times=None):
        path = write_video(tmp_path / name, frames, times=times)
        return motion_texture.fit_clip(path)

    plain = fit("plain.mp4", CLIP)
    repeated = fit("twice.mp4", np.repeat(CLIP, 2, axis=0))
    assert repeated.n_sites == plain.n_sites
    assert repeated.params["b"] == pytest.approx(plain.params["b"], rel=0.05)

    # Of the eight pairs, the one across the gap is left out.
    kept = [0, 1, 2, 3, 4, 8, 9, 10, 11]
    assert fit("gap.mp4", CLIP[kept], times=kept).n_sites == 7 * 64 * 96


def test_a_gif_and_its_truncation(tmp_path):
    path = tmp_path / "a.gif"
    first, *rest = map(Image.fromarray, CLIP)
    first.save(path, save_all=True, append_images=rest, duration=40)
    assert alike(read(path), CLIP)
    with pytest.raises(ms.DataError, match="truncated"):
        read(cut_short(path))


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "LA", "P"])
def test_folders_of_stills_in_natural_order(mode, tmp_path):
    folder = tmp_path / "été [1]"
    folder.mkdir()
    for t, frame in enumerate(CLIP):
        Image.fromarray(frame).convert(mode).save(folder / f"f{t}.png")
    Image.fromarray(CLIP[0]).save(folder / "mask.png")
    (folder / "notes.txt").write_text("x")
    (folder / "._f3.png").write_text("x")

    np.testing.assert_array_equal(read(folder), CLIP)
    np.testing.assert_array_equal(read(str(tmp_path / "*" / "f*.png")), CLIP)
    as_a_shell_lists_them = sorted(folder.glob("[fm]*.png"))
    np.testing.assert_array_equal(read(as_clips(as_a_shell_lists_them)[0]), CLIP)
    reversed_pair = [folder / "f3.png", folder / "f2.png"]
    np.testing.assert_array_equal(read(reversed_pair), CLIP[[3, 2]])


def test_a_still_follows_its_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned a quarter clockwise
    Image.fromarray(np.rot90(CLIP[0])).save(tmp_path / "a.jpg", exif=exif, quality=98)
    assert alike(read(tmp_path / "a.jpg"), CLIP[:1])


def test_tiff_stacks(tmp_path):
    narrow = CLIP.astype(np.uint16) * 3 + 30_000
    plain = tmp_path / "a.tif"
    tifffile.imwrite(plain, narrow)
    np.testing.assert_array_equal(read(plain), narrow)
    with pytest.raises(ms.DataError, match=r"a\.tif"):
        read(cut_short(plain))

    compressed = tmp_path / "lzw.tif"
    first, *rest = map(Image.fromarray, narrow)
    first.save(compressed, save_all=True, append_images=rest, compression="tiff_lzw")
    np.testing.assert_array_equal(read(compressed), narrow)

    two_channels = tmp_path / "channels.tif"
    stack = narrow.reshape(6, 2, 64, 96)
    tifffile.imwrite(two_channels, stack, imagej=True, metadata={"axes": "TCYX"})
    with pytest.raises(ms.DataError, match=r"2 channels: .* --pick channel=0"):
        read(two_channels)
    np.testing.assert_array_equal(read(two_channels, pick={"channel": 1}), stack[:, 1])


RAINBOW = np.random.default_rng(0).integers(2**16, size=(3, 256)).astype(np.uint16)
TURNED = [("Orientation", "H", 1, 6, False)]


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        (CLIP, {"compression": "zstd"}),
        (CLIP, {"imagej": True, "colormap": RAINBOW, "metadata": {"axes": "TYX"}}),
        (255 - CLIP, {"photometric": "miniswhite"}),
        (np.rot90(CLIP, axes=(1, 2)), {"extratags": TURNED}),
    ],
    ids=["zstd", "colour table", "white at zero", "orientation"],
)
def test_a_tiffs_tags_are_read_as_imagej_shows_them(stored, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), CLIP)


def test_a_thumbnail_is_no_frame(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(CLIP)
        file.write(CLIP[0, ::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), CLIP)


def test_a_colour_png_keeps_its_16_bits(tmp_path):
    deep = CLIP[0].astype(np.uint16) + 30_000
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([deep] * 3)))
    np.testing.assert_array_equal(read(tmp_path / "a.png"), [deep])


def test_a_boolean_tiff_selects_its_true_pixels(tmp_path):
    tifffile.imwrite(tmp_path / "mask.tif", CLIP[0] > 128)
    np.testing.assert_array_equal(io.read_mask(tmp_path / "mask.tif"), CLIP[0] > 128)


def write_channels_by_name(folder):
    for t, channel in np.ndindex(12, 2):
        picture = CLIP[t] if channel == 1 else CLIP[t] // 2
        Image.fromarray(picture).save(folder / f"img_t{t:03}_c{channel}.png")
    return folder


def write_channels_in_turn(folder):
    for frame in CLIP:
        both = np.stack([frame // 2, frame])
        metadata = {"axes": "CYX"}
        tifffile.imwrite(folder / "a.tif", both, append=True, metadata=metadata)
    return folder / "a.tif"


def write_positions(folder):
    with tifffile.TiffWriter(folder / "a.ome.tif") as file:
        for clip in (CLIP // 2, CLIP):
            file.write(clip, metadata={"axes": "TYX"})
    return folder / "a.ome.tif"


def write_depths(folder):
    tifffile.imwrite(folder / "a.ome.tif", CLIP, metadata={"axes": "ZYX"})
    return folder / "a.ome.tif"


@pytest.mark.parametrize(
    ("write", "axis", "choice"),
    [
        (write_channels_by_name, "channel", 1),
        (write_channels_in_turn, "channel", 1),
        (write_positions, "position", 1),
        (write_depths, "depth", "time"),
    ],
)
def test_other_axes_are_never_taken_for_time(write, axis, choice, tmp_path):
    source = write(tmp_path)
    with pytest.raises(ms.DataError, match=f"{axis}s: .* --pick {axis}=0"):
        read(source)
    np.testing.assert_array_equal(read(source, pick={axis: choice}), CLIP)


def test_masked_pixels_are_left_out_of_a_fit():
    hidden = np.zeros(CLIP.shape, bool)
    hidden[:, :, :40] = True
    noise = np.random.default_rng(0).integers(256, size=CLIP.shape, dtype=np.uint8)
    masked = np.ma.array(np.where(hidden, noise, CLIP), mask=hidden)
    expected = motion_texture.fit_clip(CLIP[:, :, 42:]).params["b"]
    for frames in (masked, list(masked)):
        fitted = motion_texture.fit_clip(frames)
        assert fitted.params["b"] == pytest.approx(expected, rel=0.1)


def test_ranges_regions_and_reduction(tmp_path):
    chosen = read(CLIP, start=2, stop=9, stride=3, roi=(10, 4, 41, 20), downscale=2)
    blocks = CLIP[2:9:3, 4:24, 10:50].reshape(3, 10, 2, 20, 2)
    np.testing.assert_array_equal(chosen, blocks.mean((2, 4)))

    bright = CLIP[0] > 128
    enlarged = np.kron(bright, np.ones((4, 4), bool))
    Image.fromarray(enlarged).save(tmp_path / "mask.png")
    selection = io.Selection(mask=str(tmp_path / "mask.png"))
    np.testing.assert_array_equal(selection.region(CLIP), bright)


def test_frames_are_read_lazily():
    endless = io.read_frames(CLIP[t % 12] for t in itertools.count())
    assert len(list(itertools.islice(motion_texture.motion_maps(endless), 20))) == 20


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.avi", "a.mkv", "a.webm"])
def test_a_truncated_video_is_never_taken_for_the_whole(name, tmp_path):
    # With its index at the start, a truncated MP4 file still opens.
    ways = {**STORED, "fast.mp4": {"muxer": {"movflags": "faststart"}}}
    path = write_video(tmp_path / name, CLIP, **ways[name])
    with pytest.raises(ms.DataError, match=f"{name}: .*truncated"):
        read(cut_short(path))


def test_unusable_files_are_named_with_the_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"
    )
    large = write_video(tmp_path / "a.ts", CLIP)
    small = write_video(tmp_path / "b.ts", CLIP[:, :32])
    (tmp_path / "joined.ts").write_bytes(large.read_bytes() + small.read_bytes())
    write_audio(tmp_path / "sound.m4a")
    (tmp_path / "radar.bufr").write_bytes(b"BUFR" + bytes(99))
    causes = {
        "empty.mp4": "empty",
        "list.m3u8": "known format",
        "joined.ts": "size changes",
        "sound.m4a": "only audio",
        "radar.bufr": "suffix '.bufr' is not one that is known",
        "gone.avi": "no such file",
    }
    for name, cause in causes.items():
        with pytest.raises(ms.DataError, match=f"{name}: .*{cause}"):
            read(tmp_path / name)
    with pytest.raises(ms.DataError, match="only local files"):
        read("http://127.0.0.1:9/a.mp4")


def test_an_oversized_frame_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("mixedstate.limits.FRAME_PIXELS", 1000)
    with pytest.raises(ms.LimitError, match="limit of 1,000"):
        read(write_video(tmp_path / "a.mp4", CLIP))


def test_class_folders(tmp_path):
    for name in ("sea/a.mp4", "sea/take/1.png", "sea/Thumbs.db", ".git/x.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    sea = tmp_path / "sea"
    expected = {str(sea / "a.mp4"): "sea", str(sea / "take"): "sea"}
    assert labelled_clips(tmp_path) == expected
    (tmp_path / "fire").mkdir()
    with pytest.raises(ms.DataError, match="fire: the class folder holds no clip"):
        labelled_clips(tmp_path)
