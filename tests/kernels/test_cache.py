"""The cache under damage, sharing, upgrades, kills, a full disk and its own limit."""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from needs import require

import tilegauge
from kernels.test_faults import needs_proc, processes_in, start, stored_trials, wait_for
from tilegauge.compiler.cache import using

ONE = "bench matmul --n 8 --k 8 --format json --m"


def modules(cache):
    return set((cache / "modules").iterdir())


@pytest.mark.fast
def test_damage_is_compiled_over(cli, own_cache):
    assert cli(f"{ONE} 8").status == 0
    (module,) = modules(own_cache)
    module.write_bytes(module.read_bytes()[:100])
    assert cli(f"{ONE} 8").rows[0]["status"] == "ok"
    next((own_cache / "builds").iterdir()).write_text('{"module": ')
    assert cli(f"{ONE} 8").rows[0]["status"] == "ok"


def test_a_damaged_trial_is_made_again_and_a_damaged_store_can_be_cleared(cli, own_cache, short_search):
    line = "tune matmul --m 8 --n 8 --k 8 --budget 1h --format json"
    (first,) = cli(line).rows
    with closing(sqlite3.connect(own_cache / "trials.sqlite")) as store, store:
        store.execute("UPDATE trials SET record = '{' WHERE name = 'default'")
    (again,) = cli(line).rows
    assert (again["status"], again["resumed_candidates"]) == ("ok", first["candidates"] - 1)
    (own_cache / "trials.sqlite").write_bytes(b"not a database" * 100)
    assert "tilegauge cache clear --trials" in cli(line).err
    assert cli("cache clear --trials").status == 0 and cli(f"{ONE} 8").status == 0


def test_an_upgrade_reuses_no_binary(cli, wrap_compiler):
    compiles = wrap_compiler()
    assert "newer" not in cli(f"{ONE} 8").err + cli(f"{ONE} 8").err
    assert len(compiles()) == 1
    wrap_compiler("if '--version' in args:\n    sys.exit(print('IREE compiler version 3.15.0'))")
    newer = cli(f"{ONE} 8")
    assert json.loads(newer.out)["machine"]["iree_compiler"] == "3.15.0" and len(compiles()) == 2
    assert newer.status == 0 and "IREE 3.15.0 is newer than those tried" in newer.err
    wrap_compiler("if '--version' in args:\n    sys.exit(print('IREE compiler version 3.11.0'))")
    assert "3.11.0 is too old, as tilegauge works with 3.12 to 3.14" in cli(f"{ONE} 8").err


def test_two_runs_share_a_cache_that_is_over_its_limit(own_cache, monkeypatch):
    monkeypatch.setenv("TILEGAUGE_CACHE_LIMIT", "1")
    runs = [start(f"{ONE} {sizes}") for sizes in ("8", "8,9,10")]
    assert [[row["status"] for row in json.loads(run.communicate()[0])["results"]] for run in runs] == [
        ["ok"],
        ["ok"] * 3,
    ]
    assert not modules(own_cache)


def test_the_limit_removes_what_is_longest_unused_and_nothing_of_the_users(cli, own_cache, monkeypatch):
    cli(f"{ONE} 8")
    first = modules(own_cache)
    cli(f"{ONE} 16")
    (theirs := own_cache / "modules" / "mine.vmfb").write_text("mine")
    (own_cache / "tmp" / "run-12345678").mkdir()
    size_bytes = json.loads(cli("cache --format json").out)["parts"]["modules"]["size_bytes"]
    monkeypatch.setenv("TILEGAUGE_CACHE_LIMIT", str(size_bytes * 9 // 10))
    cli(f"{ONE} 8")
    assert modules(own_cache) == {*first, theirs} and not list((own_cache / "tmp").iterdir())

    with using(own_cache):
        assert "another run is using" in cli("cache clear").err
    assert (
        "Freed" in cli("cache clear").out and modules(own_cache) == {theirs} and (own_cache / "trials.sqlite").exists()
    )
    monkeypatch.setenv("TILEGAUGE_CACHE_LIMIT", "plenty")
    assert "must be a size such as" in cli("cache").err


@needs_proc
@pytest.mark.parametrize("verb", ["bench --configs 4 --m 8,16,24", "tune --budget 5s -o out --m 24"])
def test_kills_at_random_points(cli, own_cache, tmp_path, verb):
    line, delays, kept = f"{verb} matmul --n 32 --k 8 --format json", random.Random(verb), 0
    for _ in range(3):
        run = start(line)
        time.sleep(delays.uniform(0.5, 1.8))
        run.kill()
        run.communicate()
        wait_for(lambda: processes_in(tmp_path) == [])
        if run.returncode < 0:  # a sweep that ends forgets its rows
            assert stored_trials(own_cache) >= kept
        kept = stored_trials(own_cache)
    outcome = cli(line)
    assert outcome.status == 0 and {row["status"] for row in outcome.rows} == {"ok"}
    assert len(outcome.rows) == (12 if "bench" in verb else 1) and not list((own_cache / "tmp").iterdir())


@pytest.mark.parametrize(
    ("mount", "message"), [("size=16k", "full|space|disk"), ("size=120k", "full|space"), ("size=1m,ro", "Read-only")]
)
def test_a_full_or_read_only_disk(mount, message):
    """A small file system of its own, in a mount namespace that ends with the command."""
    enter = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    allowed = shutil.which("unshare") and subprocess.run([*enter, "true"], capture_output=True).returncode == 0
    require(allowed, "unshare, and leave to use it")
    Path("disk").mkdir()
    script = f'mount -t tmpfs -o {mount} none disk && exec "$@"'
    command = [sys.executable, "-m", "tilegauge", *f"{ONE} 8 --configs 8 --cache-dir disk".split()]
    variables = dict(os.environ)  # without the $COLUMNS that readline may have set behind Python's back
    done = subprocess.run([*enter, "sh", "-c", script, "-", *command], capture_output=True, text=True, env=variables)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert any(word in done.stderr for word in message.split("|")), done.stderr


def test_no_file_of_the_users_is_overwritten_unasked(cli):
    Path("tuned").mkdir()
    Path("tuned/notes.txt").write_text("mine")
    assert "holds other files" in cli("tune matmul --m 8 --n 8 --k 8").err
    Path("list.csv").write_text("m,n,k\n8,8,8\n")
    assert "would overwrite" in cli("bench list.csv -o list.csv").err
    Path("tuned/result.json").write_text('{"mine": 1}')
    with pytest.raises(tilegauge.TilegaugeError, match="not a result of `tune`"):
        tilegauge.tune("list.csv", output="tuned")
    assert Path("tuned/result.json").read_text() == '{"mine": 1}'
