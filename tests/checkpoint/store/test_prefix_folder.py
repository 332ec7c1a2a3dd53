"""The files of the prefix cache on disk: damage, eviction, a full disk, kills and neighbours."""

import errno
import fcntl
import os
import random
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import xxhash

from qspec_llm.checkpoint.store import prefixes
from qspec_llm.checkpoint.store.prefixes import EntryBuffer, PrefixFolder

SIZE, FILE_SIZE, NO_LIMIT = 936, 4096, 10**9
WRITER = """
import os, random, sys
from qspec_llm.checkpoint.store.prefixes import EntryBuffer, PrefixFolder
folder, seed = PrefixFolder(), int(sys.argv[1])
if seed < 0:
    os.utime = lambda *_, **__: os.kill(os.getpid(), 9)
for turn, number in enumerate(random.Random(seed).choices(range(40), k=150)):
    name, entry = bytes([number] * 16), EntryBuffer(936)
    if not folder.read(name, entry):
        entry.data[:] = bytes([number]) * 936
        folder.write(name, entry, turn, 20 * 4096)
    assert entry.data == bytes([number]) * 936
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    return PrefixFolder()


def name_of(number):
    return bytes([number] * 16)


def write(folder, number, used=1, limit=NO_LIMIT, size=SIZE):
    (entry := EntryBuffer(size)).data[:] = bytes([number]) * size
    folder.write(name_of(number), entry, used, limit)
    return folder.path / f"{name_of(number).hex()}.kv"


def is_sound(folder, number):
    entry = EntryBuffer(SIZE)
    return folder.read(name_of(number), entry) and entry.data == bytes([number]) * SIZE


def held(folder):
    return sorted(int(path.name[:2], 16) for path in folder.path.glob("*.kv"))


def test_an_entry_is_a_header_and_the_data_and_is_private(folder):
    mask = os.umask(0)
    try:
        path = write(folder, 7, used=5 * 10**9)
    finally:
        os.umask(mask)
    data = b"\7" * SIZE
    numbers = b"".join(number.to_bytes(8, "little") for number in (1, SIZE))
    header = b"QSPECKV\0" + numbers + name_of(7) + xxhash.xxh3_128_digest(data) + bytes(8)
    assert (path.read_bytes(), path.stat().st_mtime) == ((header + data).ljust(FILE_SIZE, b"\0"), 5)
    assert {each.stat().st_mode & 0o777 for each in folder.path.iterdir()} == {0o600}
    assert folder.path.stat().st_mode & 0o777 == 0o700
    folder.path.chmod(0o777)
    folder.create()
    assert folder.path.stat().st_mode & 0o777 == 0o700


def test_any_changed_bit_or_length_is_a_miss_and_is_removed(folder):
    whole, draw = (path := write(folder, 1)).read_bytes(), random.Random(0)
    flips = [*range(64), *draw.sample(range(64, 64 + SIZE), 20), 63 + SIZE]
    spoiled = [b"", whole[:30], whole[:-1], whole + b"\0", write(folder, 2).read_bytes()]
    for at in flips:
        spoiled.append(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
    for data in spoiled:
        path.write_bytes(data)
        assert not is_sound(folder, 1) and not path.exists()
    path.write_bytes(whole)
    assert is_sound(folder, 1)


def test_what_is_no_file_of_ours_is_a_miss(folder, tmp_path, monkeypatch):
    elsewhere = (path := write(folder, 1)).rename(tmp_path / "elsewhere")
    for make in (lambda: path.symlink_to(elsewhere), lambda: os.mkfifo(path)):
        make()
        assert not is_sound(folder, 1) and not os.path.lexists(path) and elsewhere.exists()
    write(folder, 1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_sound(folder, 1)
    with pytest.raises(PermissionError, match="another user"):
        folder.create()


def test_the_least_recently_used_go_first(folder):
    for number in range(10):
        write(folder, number, used=number, limit=10 * FILE_SIZE)
    assert folder.touch(name_of(0), SIZE, 10) and not folder.touch(name_of(99), SIZE, 10)
    write(folder, 10, used=11, limit=10 * FILE_SIZE)
    assert held(folder) == [0, *range(3, 11)]
    with pytest.raises(OSError, match="larger than disk_cache_gb"):
        write(folder, 11, limit=10 * FILE_SIZE, size=10 * FILE_SIZE)
    assert len(held(folder)) == 9
    write(folder, 12, used=12, limit=3 * FILE_SIZE)
    assert held(folder) == [10, 12]


@pytest.mark.parametrize("count", [b"", b"\xff" * 8, b"abc"])
def test_a_damaged_count_is_made_again(folder, count):
    for number in range(5):
        write(folder, number, used=number)
    (folder.path / "usage").write_bytes(count)
    write(folder, 5, used=5, limit=5 * FILE_SIZE)
    assert held(folder) == [2, 3, 4, 5]


def test_it_leaves_part_of_the_disk_free(folder, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(total=10**6, free=room - folder.size_bytes())

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    room = 10**6 * prefixes.SPARE_SHARE + 5 * FILE_SIZE
    for number in range(20):
        write(folder, number, used=number)
        assert number in held(folder) and len(held(folder)) <= 5
    room -= 5 * FILE_SIZE
    with pytest.raises(OSError, match="nearly full"):
        write(folder, 20)
    assert not held(folder)


def test_a_file_system_that_must_cache_serves_as_well(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    write(folder, 1)
    assert is_sound(folder, 1)


def test_clearing_takes_only_our_files_and_the_folder_may_vanish(folder):
    assert (folder.size_bytes(), folder.clear(), folder.path.exists()) == (0, 0, False)
    write(folder, 1)
    (notes := folder.path / "notes.kv").write_text("mine")
    assert (folder.size_bytes(), folder.clear(), folder.size_bytes()) == (FILE_SIZE, FILE_SIZE, 0)
    assert notes.exists()
    shutil.rmtree(folder.path.parent)
    write(folder, 2)
    assert is_sound(folder, 2)


def test_processes_share_the_folder_and_a_killed_one_leaves_it_whole(folder):
    def start(seed):
        return subprocess.Popen([sys.executable, "-c", WRITER, str(seed)])

    assert start(-1).wait() == -signal.SIGKILL
    assert (folder.path / "partial").exists() and not held(folder)
    assert [process.wait() for process in [start(seed) for seed in range(3)]] == [0] * 3
    assert 10 < folder.size_bytes() / FILE_SIZE <= 20 and not (folder.path / "partial").exists()
    assert all(is_sound(folder, number) for number in held(folder))
