"""A bundle's files: the format, damage, choosing binaries, and what building may replace."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tritonize import BundleError, InputError, load_bundle
from tritonize.port.bundle.build import build_bundle, require_buildable
from tritonize.port.bundle.folder import write_bundle
from tritonize.runtime.bundle.choice import Abilities, choose
from tritonize.runtime.bundle.manifest import checksum
from tritonize.targets import targets_named

FORMAT_1 = Path(__file__).parents[1] / "formats" / "bundle"
KIB = 1024


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "bundle")


def rewrite(folder, sealed=True, **changes):
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    if sealed:
        manifest["checksum"] = checksum(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_manifest_may_be_saved_again_by_another_editor(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    text = json.dumps(manifest, indent=4, sort_keys=True).replace("\n", "\r\n")
    (folder / "manifest.json").write_bytes(text.encode("utf-8-sig"))
    assert load_bundle(folder / "manifest.json").name == "scale"


@pytest.mark.parametrize("pattern", ["manifest.json", "kernels/*"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"128", b"256"),
        lambda content: content[:99] + b"\xff" + content[100:],
        lambda content: b"",
    ],
)
def test_damage_is_refused_by_checksum(folder, pattern, damage):
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BundleError, match=f"is damaged: .*{path.name} .*checksum"):
        load_bundle(folder)


def test_missing_files_and_other_folders_are_refused(folder, tmp_path):
    shutil.rmtree(folder / "kernels")
    with pytest.raises(BundleError, match="is damaged: cannot read kernels/scale_kernel"):
        load_bundle(folder)
    with pytest.raises(BundleError, match="is not a bundle: cannot read manifest"):
        load_bundle(tmp_path / "absent")
    (folder / "manifest.json").write_text("[]")
    with pytest.raises(BundleError, match="is not a bundle: its manifest"):
        load_bundle(folder)


def test_a_newer_format_is_refused_by_name(folder):
    rewrite(folder, sealed=False, format=2)
    with pytest.raises(BundleError, match="of format 2, and this loader reads format 1"):
        load_bundle(folder)


@pytest.mark.parametrize("name", ["../x.ptx", "kernels/../../x.ptx", "/x.ptx", "kernels/..\\x.ptx"])
def test_a_manifest_names_no_file_outside_its_folder(folder, name):
    rewrite(folder, files={name: ""})
    with pytest.raises(BundleError, match="which is no file of a bundle"):
        load_bundle(folder)


def test_a_kernel_needs_a_checksum(folder):
    rewrite(folder, files={})
    with pytest.raises(BundleError, match="has no checksum for kernels/scale_kernel"):
        load_bundle(folder)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(BundleError, match=r"pip install 'tritonize\[bundle\]'"):
        load_bundle(FORMAT_1)


def test_naming_the_loader_and_the_builder_imports_neither_torch_nor_triton():
    script = (
        "import sys, tritonize.port.bundle.build; from tritonize import load_bundle; "
        "print({'torch', 'triton', 'tritonize.api'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def variants(*rows):
    """Each row is a kind, a target, and perhaps KiB of shared memory and a driver."""

    def variant(kind, target, shared=0, driver=12000):
        kernels = [{"shared_bytes": shared * KIB}]
        return {"kind": kind, "target": target, "driver": driver, "kernels": kernels}

    return [variant(*row) for row in rows]


EVERY = variants(
    *(("cubin", f"sm_{arch}") for arch in ("80", "86", "90a", "100a", "120a")),
    *(("ptx", f"sm_{arch}") for arch in ("80", "86")),
)


@pytest.mark.parametrize(
    ("held", "arch", "wanted"),
    [
        (EVERY, 80, "cubin sm_80"),
        (EVERY, 89, "cubin sm_86"),
        (EVERY, 90, "cubin sm_90a"),
        (EVERY, 103, "ptx sm_86"),
        (EVERY, 121, "ptx sm_86"),
        (variants(("cubin", "sm_80"), ("ptx", "sm_86")), 89, "cubin sm_80"),
        (variants(("cubin", "sm_80", 160), ("ptx", "sm_86", 96)), 89, "ptx sm_86"),
        (variants(("cubin", "sm_80"), ("ptx", "sm_80")), 90, "ptx sm_80"),
        (variants(("cubin", "sm_120a", 0, 13000), ("ptx", "sm_80")), 120, "ptx sm_80"),
    ],
)
def test_binaries_are_picked_by_cudas_rules(held, arch, wanted):
    choice = choose(held, Abilities("GPU", arch, 99 * KIB, 12080), ptx=False)
    assert f"{choice.kind} {choice.target}" == wanted


@pytest.mark.parametrize(
    ("row", "arch", "reason"),
    [
        (("ptx", "sm_80"), 75, "the sm_80 PTX needs sm_80 or later"),
        (("cubin", "sm_80"), 90, "is for compute capability 8.x only"),
        (("cubin", "sm_100a"), 103, "is for sm_100 only"),
        (("cubin", "sm_80", 160), 86, "needs 163,840 bytes of shared memory"),
        (("ptx", "sm_80", 0, 12090), 90, "needs a driver for CUDA 12.9, not 12.8"),
    ],
)
def test_a_gpu_that_nothing_suits_is_told_why(row, arch, reason):
    with pytest.raises(BundleError, match=reason):
        choose(variants(row), Abilities("GPU", arch, 99 * KIB, 12080), ptx=False)


NEW = {"manifest.json": b"{}", "kernels/k.ptx": b"new", "tritonize_loader/__init__.py": b""}


def test_only_force_replaces_a_bundle_even_a_damaged_one(folder):
    with pytest.raises(InputError, match=r"already holds a bundle\. Add --force"):
        write_bundle(folder, NEW, force=False)
    for _ in range(2):
        write_bundle(folder, NEW, force=True)
        assert contents(folder) == NEW


@pytest.mark.parametrize("name", ["notes.txt", "kernels/mine.py"])
def test_a_folder_with_other_files_is_never_replaced(folder, name):
    (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match=f"holds {name}, which is no part of a bundle"):
        write_bundle(folder, NEW, force=True)
    assert contents(folder) == before


def test_another_programs_manifest_and_a_file_are_no_bundle(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(InputError, match="which is no part of a bundle"):
        require_buildable(tmp_path, force=True)
    with pytest.raises(InputError, match="is not a folder"):
        require_buildable(tmp_path / "manifest.json" / "bundle", force=True)


def test_a_failed_write_leaves_things_as_they_were(folder, tmp_path, monkeypatch):
    rename, before = Path.rename, contents(folder)

    def failing(source, destination):
        if source.match("new/manifest.json"):
            raise OSError(28, "No space left on device")
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", failing)
    for place in (folder, tmp_path / "other"):
        with pytest.raises(InputError, match="No space left"):
            write_bundle(place, NEW, force=True)
    assert contents(folder) == before and not (tmp_path / "other").exists()


def test_amd_targets_alone_make_no_bundle(tmp_path):
    with pytest.raises(InputError, match="for NVIDIA GPUs only"):
        build_bundle([], targets_named(["mi300x"]), tmp_path)
