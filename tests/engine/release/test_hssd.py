import json
import shutil
import tarfile
from pathlib import Path

import pytest

from clawfleet.engine.release import hssd
from clawfleet.engine.release.hssd import Supplement, load_modifications, prepare_hssd
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import read_model
from tests.commands import run_main
from tests.data import RELEASE, needs_release
from tests.engine.release.made_up_hssd import (
    BAKED,
    BLOBS,
    CONFIG,
    OFFICIAL,
    MadeUp,
    edit,
    pin,
    pins,
    tar_gz,
    write,
)

REAL = RELEASE / "resources/hssd/humanclaw-hssd-val41"
FIRST, SECOND = BLOBS.items()


@pytest.fixture
def made(tmp_path, monkeypatch):
    made = MadeUp(tmp_path)
    monkeypatch.setenv("HOME", str(made.home))
    monkeypatch.setattr(hssd, "download", lambda _: pytest.fail("a download was started"))
    return made


def prepare(made, **changes):
    arguments = {"output": made.output, "modifications": made.modifications, "supplement": made.archive}
    return prepare_hssd(made.hssd, **arguments | changes)


def error_of(made, **changes):
    with pytest.raises(InputError) as raised:
        prepare(made, **changes)
    assert not list(made.output.parent.glob("*")) and "\n" not in str(raised.value)
    return str(raised.value)


def test_the_command_writes_the_releases_layout(made, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--release", "release", "--hssd-root", f"hssd/{CONFIG}", "--supplement", made.archive.name
    status, out, err = run_main(capsys, "prepare-hssd", *flags, "--json")
    record = {
        "schema": "humanclaw_prepared_hssd_v1",
        "source_hssd_root": str(made.hssd),
        "scene_count": 2,
        "object_instance_count": 3,
        "motion_counts": {"STATIC": 2, "DYNAMIC": 1},
        "linked_object_asset_count": 5,
        "supplement_version": "v1",
        "supplement_root": str(made.cache / f"v1-{pin(made.archive.read_bytes())['sha256'][:12]}"),
        "supplemental_object_asset_count": 3,
        "supplemental_object_asset_size_bytes": 29,
        "hashes_verified": True,
    }
    assert status == 0 and "checking meshes" in err
    assert json.loads(out) == record | {
        "scene_dataset_config": f"{made.output}/{CONFIG}",
        "output_root": f"{made.output}",
    }
    assert (made.output / "prepared.json").read_text() == json.dumps(record, indent=2) + "\n"
    assert made.meshes() == OFFICIAL | BAKED
    assert (made.output / "objects/humanclaw/chair.glb").readlink() == made.hssd / "objects/c/chair.glb"
    assert all((made.output / name).readlink() == made.hssd / name for name in ("stages", "semantics"))
    for path in made.modifications / CONFIG, *made.modifications.glob("*/**/*.json"):
        assert (made.output / path.relative_to(made.modifications)).read_bytes() == path.read_bytes()

    status, _, err = run_main(capsys, "prepare-hssd", *flags)
    assert status == 2 and "already exists" in err and made.meshes() == OFFICIAL | BAKED
    status, out, _ = run_main(capsys, "prepare-hssd", *flags, "--output", "b", "--skip-hash-check")
    assert (
        out == f"2 scenes, 3 objects, 5 meshes; checked by size only\nscene dataset config: {made.release}/b/{CONFIG}\n"
    )


@pytest.mark.parametrize("files", [BLOBS, BAKED, {f"supplemental_objects/{name}": v for name, v in BAKED.items()}])
def test_a_supplement_folder_is_checked_and_used_in_place(made, tmp_path, files):
    folder = write(tmp_path / "unpacked", {name: data.upper() for name, data in files.items()})
    assert "has SHA-256" in error_of(made, supplement=folder)
    assert prepare(made, supplement=write(folder, files))["supplement_root"] == str(folder)
    assert made.meshes() == OFFICIAL | BAKED and not made.cache.exists()


def test_meshes_inside_the_modifications_need_no_download(made):
    folder = write(made.modifications / "supplemental_objects", BAKED)
    assert prepare(made, supplement=None)["supplement_root"] == str(folder)


def test_the_cache_needs_no_download_and_is_checked_again(made, tmp_path):
    cached = Path(prepare(made, output=tmp_path / "first")["supplement_root"])
    assert prepare(made, output=tmp_path / "second", supplement=None)["supplement_root"] == str(cached)
    (cached / SECOND[0]).unlink()
    assert f"missing; delete {cached}" in error_of(made, supplement=None)


def test_skipping_hashes_still_checks_sizes_and_the_archive(made):
    good = made.archive.read_bytes()
    made.archive.write_bytes(good[::-1])
    assert "has SHA-256" in error_of(made, hashes=False)
    made.archive.write_bytes(good)
    write(made.hssd, {"stages/1.glb": b"short"})
    assert "1.glb: has 5 bytes, but size_bytes is 9" in error_of(made, hashes=False)
    write(made.hssd, {"stages/1.glb": b"STAGE ONE"})
    assert prepare(made, hashes=False)["hashes_verified"] is False
    assert made.meshes()["chair.glb"] == b"stool"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({CONFIG: None}, f"not an hssd-hab download, since it has no {CONFIG}"),
        ({"stages/1.glb": None, "stages/2.glb": None}, "1.glb: missing; all of hssd-test is needed (2 of 4 files"),
        ({"stages/2.glb": b"version https://git-lfs.github.com/spec/v1"}, "2.glb: a Git LFS pointer"),
        ({"semantics/objects.csv": b"ID,NAME"}, "objects.csv: has SHA-256"),
        ({f"objects/{folder}/chair.glb": None for folder in "cd"}, "objects/0/chair.glb: has SHA-256"),
        ({f"objects/{folder}/chair.glb": None for folder in "0cd"}, "chair.glb: missing from"),
    ],
)
def test_a_wrong_download_of_hssd_is_named(made, changes, cause):
    for name, data in changes.items():
        (made.hssd / name).write_bytes(data) if data else (made.hssd / name).unlink()
    assert cause in error_of(made)


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("asset_requirements.json", {"schema": "other"}, "asset_requirements.json: schema: expected"),
        ("asset_requirements.json", {"scene_count": 3}, "scene_count: is 3, but found 2 in scenes/"),
        ("asset_requirements.json", {"assets": {"objects": pins({"../x": b""})}}, "a file name without folders"),
        ("supplement.json", {"version": "../up"}, "supplement.json: version: expected a file name"),
        ("supplement.json", {"source_hssd_version": "old"}, "source_hssd_version: is old, but found hssd-test"),
        ("supplement.json", {"files": pins(BAKED | {"sofa_baked.glb": b"other sofa!"})}, "not listed alike"),
        ("scenes/2.scene_instance.json", {"object_instances": []}, "is 3, but found 2 in the scenes"),
        (
            "scenes/2.scene_instance.json",
            {"object_instances": [{"template_name": "lamp", "motion_type": "STATIC"}]},
            "'lamp' is in the scenes, but not in objects/",
        ),
        ("objects/humanclaw/bed_1.object_config.json", {"render_asset": 1}, "bed_1.object_config.json: render_asset:"),
        ("objects/humanclaw/bed_1.object_config.json", {"collision_asset": ""}, "but not in the object configs"),
    ],
)
def test_modifications_that_disagree_are_refused(made, file, fields, cause):
    edit(made.modifications / file, **fields)
    assert cause in error_of(made)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([FIRST, SECOND, ("../outside", b"x")], "member '../outside': expected each listed blob once"),
        ([FIRST, FIRST, SECOND], "expected each listed blob once"),
        ([FIRST, (SECOND[0], tarfile.SYMTYPE)], "as a regular file"),
        ([FIRST, (SECOND[0], tarfile.LNKTYPE)], "as a regular file"),
        ([FIRST, (SECOND[0], SECOND[1] * 2)], "of its listed size"),
        ([FIRST, (SECOND[0], SECOND[1].upper())], "has SHA-256"),
        ([("blobs", tarfile.DIRTYPE), FIRST], f"member '{SECOND[0]}': missing"),
    ],
)
def test_an_archive_of_anything_but_the_listed_blobs_leaves_nothing(made, members, cause):
    made.pin_archive(tar_gz(members))
    assert cause in error_of(made)
    assert not list(made.cache.iterdir())


@pytest.mark.parametrize("members", [[("x" * 2**20, b"")], [FIRST, *[("blobs", tarfile.DIRTYPE)] * 200, SECOND]])
def test_an_archive_that_is_mostly_headers_is_refused(made, members):
    made.pin_archive(tar_gz(members))
    assert error_of(made).endswith("supplement.tar.gz: has headers beyond the limit of 64 KiB")
    assert not list(made.cache.iterdir())


def test_an_archive_that_is_not_compressed_is_refused(made):
    made.pin_archive(b"plain text")
    assert "not a whole tar.gz archive" in error_of(made)


def test_an_archive_that_is_cut_short_or_absent_is_refused(made):
    made.pin_archive(made.archive.read_bytes()[:-40])
    assert "not a whole tar.gz archive" in error_of(made)
    made.archive.unlink()
    assert "supplement.tar.gz: missing; give a copy of hssd/supplement.tar.gz" in error_of(made)


def test_a_cache_that_another_process_fills_first_is_used(made):
    cached = made.cache / f"v1-{pin(made.archive.read_bytes())['sha256'][:12]}"
    prepare(made, progress=lambda stage, *_: stage.startswith("unpacking") and write(cached, BLOBS))
    assert made.meshes() == OFFICIAL | BAKED and list(made.cache.iterdir()) == [cached]


def test_an_impossible_output_is_refused_before_any_work(made):
    assert "is not a folder that you may write to" in error_of(made, output=made.archive / "out")
    assert "lies inside the modifications" in error_of(made, output=made.modifications / "objects/out")
    assert not made.cache.exists()


def test_a_full_disk_or_an_interrupt_leaves_no_output(made, monkeypatch):
    def fail(*_, **__):
        raise error

    prepare(made)
    shutil.rmtree(made.output)
    monkeypatch.setattr(Path, "symlink_to", fail)
    error = OSError(28, "No space left on device")
    assert "No space left" in error_of(made)
    error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        prepare(made)
    assert not list(made.output.parent.iterdir())


def test_a_read_only_release_gives_folders_that_their_owner_can_write(made):
    (made.modifications / "objects/humanclaw").chmod(0o555)
    prepare(made)
    assert (made.output / "objects/humanclaw").stat().st_mode & 0o777 == 0o755


@needs_release
def test_the_releases_supplement_manifest_is_read():
    manifest = read_model(Supplement, REAL / "supplement.json", "manifest")
    assert (len(manifest.files), manifest.hf.repo_id) == (1693, "HumanCLAW/HumanCLAW-HSSD")


@pytest.mark.skipif(not (REAL / "asset_requirements.json").exists(), reason="needs the whole release")
def test_the_releases_modifications_pass():
    modifications = load_modifications(REAL)
    assert (modifications.requirements.scene_count, sum(modifications.motion_counts.values())) == (41, 14537)


def test_a_download_of_the_tag_that_the_release_names_is_told_the_revision_that_works(made):
    edit(made.modifications / "asset_requirements.json", hssd_version="hssd-hab-v0.2.5")
    edit(made.modifications / "supplement.json", source_hssd_version="hssd-hab-v0.2.5")
    write(made.hssd, {"stages/1.glb": b"short"})
    assert "at revision 4369cb98" in error_of(made)
