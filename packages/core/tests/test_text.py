import os

import pytest

from stageloom.core import UsageError
from stageloom.core._internal import compose_yaml, document, read_text, yaml_value

TEXT = "one\ncafé 日本語 🧵\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_marked_files_that_were_joined_are_read_in_any_pieces(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr("stageloom.core._text._CHUNK", 1)
    (tmp_path / "a").write_bytes(f"\ufeff{TEXT}".replace("\n", newline).encode(encoding) * 2)
    assert read_text(tmp_path / "a", "the file", 100) == TEXT * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ncafé!".encode("cp1252"), "line 2 has the byte 0xe9"),
        ("one".encode("utf-16-le"), "UTF-16 with a byte-order mark: line 1 has the byte 0x00"),
        ("one".encode("utf-32"), "line 1 has the byte 0x00"),
        (TEXT.encode("utf-16")[:-1], "line 2"),
        (b"a" * 101, "limit of 100 characters"),
    ],
)
def test_no_other_encoding_is_guessed(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path / "a", "the file", 100)


def test_a_pipe_is_read_only_where_once_is_enough():
    reader, writer = os.pipe()
    os.write(writer, b"{}")
    os.close(writer)
    with pytest.raises(UsageError, match="not a regular file"):
        read_text(f"/dev/fd/{reader}", "the config", 100)
    with document(f"/dev/fd/{reader}", "the case") as text:
        assert text == "{}"
    os.close(reader)


def test_aliases_cannot_nest_past_the_limit():
    text = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
    with pytest.raises(UsageError, match="32 deep"):
        yaml_value(compose_yaml(text, "a.yaml", 10_000), "a.yaml")
