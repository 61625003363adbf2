import gzip
import json

import pytest

from shardplan.errors import InputError
from shardplan.inputs.documents import parse_json, read_json, read_text, write_text

VALUE = {"name": "5 µs // not a comment, ]", "sizes": [1, 2.5e3, None, True]}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_end_gives_the_same_text(tmp_path, encoding, newline):
    text = json.dumps(VALUE, indent=2, ensure_ascii=False)
    (tmp_path / "a").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("word", "encoding"), [("узлы", "cp1251"), ("µs", "cp1252"), ("węzły", "cp1250"), ("ノード", "shift_jis")]
)
def test_a_code_page_is_never_guessed(tmp_path, word, encoding):
    (tmp_path / "a").write_bytes(f"size: 8\nname: {word}\n".encode(encoding))
    with pytest.raises(InputError, match=r"not UTF-8 text: line 2 .* Save it as UTF-8"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("start", ['{"a": "', '// a comment\n{"a": "'])
def test_a_string_cut_off_among_escaped_quotes_is_scanned_once(start):
    """A scan from each quote would take hours."""
    with pytest.raises(InputError, match="cut off"):
        parse_json(start + '\\"' * 1_000_000, "graph")


def test_comments_and_trailing_commas_are_read(tmp_path):
    text = (
        '// top\n{"name": "5 µs // not a comment, ]", /* a\nb */ "sizes": [1, 2.5e3, null, true,], # end\n}'
    )
    (tmp_path / "a").write_text(text, encoding="utf-8")
    assert read_json(tmp_path / "a", "graph") == VALUE


def test_a_file_cut_anywhere_is_called_cut_off(tmp_path):
    text = json.dumps(VALUE, indent=1)
    for length in range(1, len(text)):
        (tmp_path / "a").write_text(text[:length])
        with pytest.raises(InputError, match=r"cut off at line \d+, column \d+"):
            read_json(tmp_path / "a", "graph")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "is empty"),
        (gzip.compress(b"{}", mtime=0), "is compressed"),
        (b'{"a": 1, "a": 2}', "key 'a' twice"),
        (b"[" * 100_000, "nests too deeply"),
        (b'/* c */ {"a": 1\n "b": 2}', "line 2, column 2"),
        (b"{'a': 1}", "double quotes"),
        (b"[,]", "not valid JSON"),
        (b"#\n" * 60_000 + b"1", "over 50,000 comments"),
        (b"9" * 9000, "thousands of digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, data, cause):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_json(tmp_path / "a", "graph")


def test_missing_folder_and_oversize(tmp_path):
    (tmp_path / "big").write_text("x" * 11)
    for name, cause in [("none", "no file"), ("", "is a folder"), ("big", "limit of 10 bytes")]:
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name, max_bytes=10)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    write_text(tmp_path / "a", "old µ")
    with pytest.raises(InputError, match="Cannot write"):
        write_text(tmp_path / "a", "cannot be encoded \ud800")
    with pytest.raises(InputError, match="no folder"):
        write_text(tmp_path / "none" / "a", "x")
    assert [(file.name, read_text(file)) for file in tmp_path.iterdir()] == [("a", "old µ")]
