import pytest

from checkpointing._sizes import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("2GB", 2 * 10**9),
        (" 2 gb ", 2 * 10**9),
        ("1.5GiB", 3 << 29),
        ("512M", 512 * 10**6),
        ("512Mi", 512 << 20),
        (".5 kB", 500),
        ("1 TiB", 1 << 40),
        ("1_000 bytes", 1000),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (1, 1),
    ],
)
def test_sizes_are_read_as_people_type_them(size, expected):
    parsed = parse_bytes(size, "limit")
    assert parsed == expected and type(parsed) is int


@pytest.mark.parametrize(
    "size",
    ["", "GB", "2 GBs", "2 XB", "1,5GB", "-1GB", "0MB", "1__0", "1_", "1e999", 0, 0.5, -1],
)
def test_bad_values_name_the_argument(size):
    with pytest.raises(ValueError, match="limit must be"):
        parse_bytes(size, "limit")


@pytest.mark.parametrize("size", [float("nan"), float("inf")])
def test_sizes_are_finite(size):
    with pytest.raises(ValueError, match="limit must be finite and at least one byte"):
        parse_bytes(size, "limit")


@pytest.mark.parametrize("size", [None, True, b"2GB", [1], 1j])
def test_bad_types_name_the_argument(size):
    with pytest.raises(TypeError, match="limit must be"):
        parse_bytes(size, "limit")


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.0 KiB"),
        (3 << 29, "1.5 GiB"),
        (1 << 50, "1024.0 TiB"),
    ],
)
def test_sizes_print_in_binary_units(size, text):
    assert format_bytes(size) == text
