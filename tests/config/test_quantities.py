import pytest

from shardline.config.quantities import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MiB", 512 << 20),
        ("512Mi", 512 << 20),
        ("512 mib", 512 << 20),
        ("0.5 GB", 500_000_000),
        (".5GiB", 1 << 29),
        ("1.1G", 1_100_000_000),
        ("2\N{NO-BREAK SPACE}Ki", 2048),
        (" 4096 ", 4096),
        ("100 bytes", 100),
    ],
)
def test_sizes_are_read_as_typed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "lots", "-1GB", "0,5 GB", "1,024MB", "1e9", "5 GiB each", "nan", "9" * 99]
)
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="512MiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30s", 30), ("30", 30), ("1m30s", 90), ("1.5 Min", 90), ("1h 30m", 5400), ("250ms", 0.25), ("0", 0)],
)
def test_durations_are_read_as_typed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5s", "1:30", "1m30", "5 parsecs", "1,5s", "inf"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(ValueError, match="30s"):
        parse_duration(text)


def test_sizes_are_shown_in_binary_units():
    shown = [format_size(size) for size in (0, 1536, 512 << 20, 3 << 50)]
    assert shown == ["0 B", "1.5 KiB", "512 MiB", "3072 TiB"]
