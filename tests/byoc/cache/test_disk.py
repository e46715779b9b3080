"""Entries, the bound on their size, and `byoc cache`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import byoc
from byoc.cache import DiskCache, cache_folder
from byoc.cache import disk as upkeep
from byoc.cache.disk import enabled_if
from byoc.cli import main

pytestmark = pytest.mark.usefixtures("empty_cache")

CACHE = DiskCache("things")


def entries():
    return sorted((cache_folder() / CACHE.name).iterdir())


def command(*words):
    result = CliRunner().invoke(main, ["cache", *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_value_is_made_once_for_each_key():
    assert [CACHE.get(("k", n // 2), int, lambda n=n: n) for n in range(3)] == [0, 0, 2]
    assert cache_folder().stat().st_mode & 0o777 == 0o700


def test_a_relative_cache_home_is_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache" / "byoc"


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert [CACHE.get("key", int, lambda n=n: n) for n in range(2)] == [0, 1]
    with pytest.raises(byoc.OptionError, match="set XDG_CACHE_HOME"):
        cache_folder()


def test_no_flipped_or_missing_byte_goes_unnoticed():
    CACHE.remember("key", "value")
    (entry,) = entries()
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert CACHE.recall("key", str) is None
    assert CACHE.get("key", str, lambda: "again") == CACHE.recall("key", str) == "again"


def test_an_entry_passes_for_no_other_key_or_type():
    CACHE.remember("a", 1)
    assert CACHE.recall("a", str) is None
    (entry,) = entries()
    CACHE.remember("b", 2)
    (other,) = set(entries()) - {entry}
    entry.replace(other)
    assert CACHE.recall("b", int) is None


def test_while_disabled_nothing_is_read_or_written():
    CACHE.remember("old", 1)
    with enabled_if(False), enabled_if(True):
        assert CACHE.get("old", int, lambda: 2) == 2
    assert CACHE.recall("old", int) == 1


def test_a_cache_that_cannot_be_written_costs_one_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert [CACHE.get("key", int, lambda n=n: n) for n in range(3)] == [0, 1, 2]
    assert caplog.text.count("cannot write to the cache") == 1


def test_it_stays_within_its_limit_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_MB", "1")
    CACHE.remember("favourite", b"!")
    (foreign := cache_folder() / "measurements.sqlite").write_bytes(bytes(1000))
    os.utime(foreign, (0, 0))
    for n in range(60):
        for entry in entries():  # a second passes
            os.utime(entry, (entry.stat().st_mtime - 1,) * 2)
        assert CACHE.recall("favourite", bytes) == b"!"
        CACHE.remember(n, bytes(400_000 if n == 40 else 50_000))
        assert sum(part.bytes for part in upkeep.usage().values()) <= 10**6
    assert [CACHE.recall(n, bytes) is not None for n in (0, 50, 59)] == [False, True, True]
    assert foreign.exists()
    CACHE.remember("huge", bytes(600_000))
    assert CACHE.recall("huge", bytes) is None


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_MB", "5G")
    with pytest.raises(byoc.OptionError, match=r"BYOC_CACHE_MB must be .* not '5G'"):
        CACHE.recall("key", int)


def test_writers_trims_and_clearing_at_once_never_give_a_wrong_value(monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_MB", "1")

    def work(n):
        if n % 97 == 0:
            upkeep.clear()
        value = bytes([n % 23]) * 60_000
        return CACHE.get(n % 23, bytes, lambda: value) == value

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(400)))


def test_the_command_covers_all_that_is_in_the_folder(tmp_path):
    assert "holds 0 bytes of at most 5.0 GB" in command("info")
    assert "Removed 0 bytes" in command("clear")
    CACHE.remember("key", bytes(94))
    (cache_folder() / "measurements.sqlite").write_bytes(bytes(1000))
    assert json.loads(command("info", "--json"))["parts"] == {
        "measurements.sqlite": {"files": 1, "bytes": 1000},
        "things": {"files": 1, "bytes": 100},
    }
    assert "holds 1.1 kB" in command("info")
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    (cache_folder() / "link").symlink_to(outside)
    command("clear")
    assert list(cache_folder().iterdir()) == []
    assert (outside / "file").exists()
