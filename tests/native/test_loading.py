import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mindiesd._native import builder, locate, stamp
from mindiesd._native.loader import native

from ..helpers import ROOT, run_python

ANNOUNCEMENT = "Building once"


@pytest.fixture
def stale(installed):
    """As if torch had been upgraded since the install."""
    path = installed.packages / "mindiesd/_native/prebuilt/stamp.json"
    original = path.read_text()
    path.write_text(json.dumps(json.loads(original) | {"torch": "2.0.1"}))
    yield installed
    path.write_text(original)


@pytest.mark.packaging
class TestLoadModes:
    def test_release_explains_a_stale_stamp(self, stale):
        error = stale.run(check=False, MINDIESD_LOAD="release").stderr
        assert f"built for torch 2.0.1, but this is {native.target.torch}" in error

    def test_two_processes_share_one_rebuild(self, stale):
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda _: stale.run(), range(2)))
        results.append(stale.run())
        assert sum(result.stderr.count(ANNOUNCEMENT) for result in results) == 1
        assert all(result.stdout.startswith(str(stale.folder / "cache")) for result in results)

    def test_a_missing_compiler_is_explained(self, stale, tmp_path):
        error = stale.run(check=False, CXX="/no/such/compiler", MINDIESD_CACHE_DIR=str(tmp_path)).stderr
        assert "it needs a C++20 compiler" in error

    def test_dev_compiles_only_what_changed_or_was_damaged(self, installed, tmp_path):
        shutil.copytree(installed.packages / "mindiesd", tmp_path / "mindiesd")
        settings = {"MINDIESD_LOAD": "dev", "PYTHONPATH": str(tmp_path), "MINDIESD_CACHE_DIR": str(tmp_path / "cache")}
        installed.run(**settings)
        assert ANNOUNCEMENT not in installed.run(**settings).stderr
        objects = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*.o")}
        source = tmp_path / "mindiesd/_native/source/csrc/module.cpp"
        source.write_text(source.read_text().replace('"compiler"', '"edited"'))
        installed.run("import mindiesd; mindiesd._native.loader.native.facts.edited", **settings)
        assert [path.name for path, time in objects.items() if path.stat().st_mtime_ns != time] == ["module.cpp.o"]
        for library in tmp_path.glob("cache/**/libmindiesd_ops.so"):
            os.truncate(library, library.stat().st_size // 2)
        assert "libmindiesd_ops.so is damaged. Building once" in installed.run(**settings).stderr

    def test_an_unknown_mode(self, installed):
        assert "must be auto, release or dev, got 'fast'" in installed.run(check=False, MINDIESD_LOAD="fast").stderr


def test_importing_leaves_no_trace():
    code = """
        import os, sys
        os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
        before = dict(os.environ), os.getenv
        import mindiesd
        assert (dict(os.environ), os.getenv) == before
        assert not {"triton", "torch._dynamo", "typer", "safetensors", "mindiesd.probe"} & set(sys.modules)
        assert mindiesd.probe.record
    """
    result = run_python(code, cwd=ROOT)
    assert result.stdout + result.stderr == ""


def test_which_stamps_fit(tmp_path):
    with_npu, without_npu = replace(native.target, torch_npu="2.13.0"), replace(native.target, torch_npu=None)
    stamp.write(tmp_path, stamp.required(ROOT, with_npu))
    assert stamp.mismatch(tmp_path, stamp.required(ROOT, without_npu)) is None
    assert "sources" in stamp.mismatch(tmp_path, stamp.required(tmp_path, with_npu))
    stamp.write(tmp_path, stamp.required(ROOT, without_npu) | {"files": ["gone.so"]})
    reason = stamp.mismatch(tmp_path, stamp.required(ROOT, with_npu))
    assert reason == "built for torch_npu None, but this is 2.13.0; gone.so is missing"
    (tmp_path / "stamp.json").write_text('{"cut": ')
    assert stamp.mismatch(tmp_path, {}) == "no finished build was found"


@pytest.mark.parametrize("content", [b"", b"a lib", b"a lib" + bytes(4)])
def test_a_damaged_library_is_never_loaded(content, tmp_path, monkeypatch):
    (tmp_path / "lib.so").write_bytes(b"a library")
    stamp.write(tmp_path, stamp.required(ROOT, native.target) | stamp.inventory(tmp_path))
    monkeypatch.setattr(locate, "PREBUILT", tmp_path)
    monkeypatch.setenv("MINDIESD_LOAD", "release")
    assert locate.library_folder(native.target) == tmp_path
    (tmp_path / "lib.so").write_bytes(content)
    with pytest.raises(ImportError, match=r"lib\.so is damaged"):
        locate.library_folder(native.target)


def test_an_old_torch_is_refused_before_compiling(tmp_path):
    with pytest.raises(ImportError, match=r"or later, found 2\.1\.0"):
        builder.build(ROOT, replace(native.target, torch="2.1.0"), tmp_path, tmp_path)
