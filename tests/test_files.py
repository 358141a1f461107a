"""The one writer and the one reader of files."""

import dataclasses
import os
from typing import Annotated, Literal

import pytest
from pydantic import Field

from mindiesd import ParametersInvalid
from mindiesd._files import read_json, replacing


def write(path, text):
    with replacing(path) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_write_keeps_the_earlier_file_and_leaves_nothing(tmp_path, failure):
    write(path := tmp_path / "a.png", "earlier")
    with pytest.raises(failure), replacing(path) as partial:
        assert partial.suffix == ".png"
        partial.write_text("half")
        raise failure
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_stay(tmp_path):
    path, link, plain = (tmp_path / name for name in ("x" * 255, "link", "plain"))
    link.symlink_to(path)
    plain.touch()
    write(link, "first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    write(link, "second")
    assert link.is_symlink() and path.read_text() == "second" and path.stat().st_mode & 0o777 == 0o640


def test_pipes_and_descriptors_are_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader, open(tmp_path / "out", "w+") as redirected:
        write(pipe, "one")
        write(f"/dev/fd/{redirected.fileno()}", "two")
        assert (reader.read(), redirected.read()) == ("one", "two")


def test_a_missing_folder_is_reported_with_the_name_given(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/a\.json"):
        write(tmp_path / "absent/a.json", "")


@dataclasses.dataclass
class Sample:
    format: Literal["sample"]
    version: Annotated[int, Field(le=1)]
    sizes: tuple[int, ...]
    share: float = 0.5


HEAD = '{"format": "sample", "version": 1'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(tmp_path, encoding):
    (path := tmp_path / "a.json").write_bytes((HEAD + ',\r\n"sizes": [2.0], "share": 1, "é": 0}\r\n').encode(encoding))
    assert repr(read_json(path, Sample, "the sample", 2**20)) == repr(Sample("sample", 1, (2,), 1.0))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
        (" " * (2**20 + 1), "limit of 1 MiB"),
        ("[]", "its content: should be an object"),
        ('{"format": "other"}', "'format': should be 'sample', got 'other'"),
        ('{"format": "sample", "version": 2}', "version 2 is newer than the 1 .* upgrade"),
        (HEAD + "}", "'sizes' is missing"),
        (HEAD + ', "sizes": [1, true]}', r"'sizes\[1\]': should be a valid integer, got True"),
        (HEAD + ', "sizes": [1], "sizes": [2]}', "'sizes' appears twice"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_messages_name_the_file_the_field_and_the_cause(tmp_path, text, cause):
    if text is not None:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(ParametersInvalid, match=rf"the sample \S+a\.json: .*{cause}"):
        read_json(tmp_path / "a.json", Sample, "the sample", 2**20)
