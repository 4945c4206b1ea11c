"""State that is kept up by its changes must say what a fresh copy would."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.records import Shard
from pipeline.state import distinct
from pipeline.state.folder import StateFolder
from pipeline.state.manifest import Entry, Manifest, Published


def entry(number, digest="a"):
    name = f"{number:04}.parquet"
    return name, Entry(Shard(name, "parquet", f"/in/{name}", "1", 1), None, Published("layout", digest, 0, False))


@pytest.fixture
def state(tmp_path):
    return StateFolder(str(tmp_path))


@pytest.fixture
def manifest(state):
    manifest = Manifest({"tasks": {}}, entries=dict(map(entry, range(0, 200, 2))))
    manifest.save(state)
    return manifest


def test_a_manifest_reads_back_whatever_has_changed_and_seldom_writes_its_base(state, manifest):
    chance, bases = random.Random(0), set()
    for night in range(40):
        manifest.entries |= [entry(chance.randrange(200), str(night)) for _ in range(2)]
        del manifest.entries[chance.choice(list(manifest.entries))]
        manifest.entries = dict(sorted(manifest.entries.items(), reverse=night >= 35))
        manifest.settings = {"tasks": {"new": {}} if night > 30 else {}}
        manifest.save(state)
        loaded = Manifest.load(state)
        assert loaded == manifest and list(loaded.entries) == list(manifest.entries)
        manifest = chance.choice([manifest, loaded])
        bases.add(Path(state.path("manifest.pq")).read_bytes())
    assert 3 < len(bases) < 8


def test_a_reader_can_tell_that_the_manifest_has_changed(state, manifest):
    loaded = Manifest.load(state)
    assert loaded.files.are_current(state)
    manifest.entries |= [entry(1)]
    manifest.save(state)
    assert not loaded.files.are_current(state)


def test_a_base_that_is_deleted_during_a_run_is_written_again(state, manifest):
    Path(state.path("manifest.pq")).unlink()
    manifest.save(state)
    assert Manifest.load(state) == manifest


def test_no_record_of_a_file_is_trusted_once_the_changes_are_lost(state, manifest):
    Path(state.path("manifest-changes.pq")).unlink()
    loaded = Manifest.load(state)
    assert list(loaded.entries.values()) == [replace(own, published=None) for own in manifest.entries.values()]
    loaded.entries |= [entry(0)]
    loaded.save(state)
    assert Manifest.load(state) == loaded


@pytest.mark.parametrize("kept", [10_000, 400])
def test_the_census_follows_shards_that_come_and_go(state, monkeypatch, kept):
    chance, keys, read = np.random.default_rng(0), {}, []
    pool = chance.integers(1 << 60, size=3000)

    def prefixes(_, name, __):
        read.append(name)
        return keys[name], keys[name][:10]

    def count():
        read.clear()
        counts = distinct.count_distinct(state, {name: (name, name) for name in keys}, kept)
        exact = len(set(np.concatenate(list(keys.values()))))
        assert counts["media_unique"] == pytest.approx(exact, rel=0.2 if exact > kept else 0)
        assert counts["requests_unique"] == len({key for own in keys.values() for key in own[:10]})

    monkeypatch.setattr(distinct, "_prefixes", prefixes)
    for night in range(20):  # the last eight nights are kept
        keys[str(night)] = chance.choice(pool, 150)
        keys.pop(str(night - 8), None)
        count()
        assert read == [str(night)]
    for night in range(20, 35):
        del keys[chance.choice(list(keys))]
        count()
        keys[str(night)] = chance.choice(pool[: 200 if night % 2 else None], 150)
        count()
