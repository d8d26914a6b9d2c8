"""The stored results. The files in data/ never change: every later rtcore must read them."""

import csv
import io
import json
import os
import random
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtcore import bench
from rtcore.bench import _files

DATA = Path(__file__).with_name("data")
FROZEN = DATA / "version-2.json"
TEXT = FROZEN.read_text()


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "résultats 1.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return bench.load(path)

    return load


def test_version_1_is_read_and_compared():
    results = bench.load(DATA / "version-1.json")
    assert [each.verdict for each in bench.compare(results, bench.load(FROZEN))] == ["undecided"] * 2
    assert results[0] == bench.Result(
        [2, 1, 2, 2, 2],
        name="café",
        params={"n": 1024, "dtype": "float32"},
        mode="cold",
        stopped_by="time",
        throttled=2,
        bytes=4000,
        flops=2000,
        notes=["A note."],
    )
    assert (results[1].calls, results[1].throttled, results.device_label) == (
        1000,
        None,
        "cuda:0 (No such GPU)",
    )
    assert [entry.label for entry in (*results.failures, *results.skipped)] == [
        "wrong fast=True [hot]",
        "large scale=0.5 bias=None [host]",
    ]


def test_version_2_is_read():
    results = bench.load(FROZEN)
    assert (results.host, results.commit[-9:], results.baseline) == ("box", "567-dirty", {"impl": "torch"})
    ours, theirs, idle = results[2:]
    assert (ours.samples_per_process, ours.host_ms, ours.share_of_peak) == ((2, 2), 0.25, 0.5)
    assert (theirs.flags, theirs.valid) == (("torch",), True)
    assert (idle.flags, idle.valid, idle.bytes, idle.bytes_per_s) == (("no-work",), False, 1000, None)


def test_a_result_that_is_invalid_for_a_newer_reason_stays_invalid(load):
    assert not load(TEXT.replace('"no-work"', '"added later"'))[4].valid


def test_whole_numbers_may_be_written_with_a_point(load):
    resaved = load(json.dumps(json.loads(TEXT, parse_int=float)))
    assert [result.calls for result in resaved] == [result.calls for result in load(TEXT)]
    assert resaved == load(TEXT)


def test_version_2_is_written():
    assert bench.load(FROZEN).to_json() == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_an_editor_or_a_shell_saved_again(load, encoding):
    text = json.dumps(
        json.loads(TEXT) | {"added later": [1]}, indent="\t", sort_keys=True, ensure_ascii=False
    )
    assert load(text.replace("\n", "\r\n").encode(encoding)) == bench.load(FROZEN)


scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e100, 1e100) | st.text(max_size=8)
results = st.builds(
    bench.Result,
    st.lists(st.floats(0, 1e12), min_size=1, max_size=6),
    name=st.text(st.characters(), max_size=8),
    params=st.dictionaries(st.text(max_size=4), scalars, max_size=3),
    bytes=st.none() | st.floats(0, 1e30),
)


@settings(max_examples=60)
@given(st.lists(results, max_size=3, unique_by=lambda result: result.name))
def test_what_is_saved_is_loaded(load, entries):
    saved = bench.Results(entries)
    json.loads(saved.to_json(), parse_constant=pytest.fail)
    assert load(saved.to_json()) == saved


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (TEXT[:300], "damaged, or is not JSON: .* line 8"),
        (b"\x89PNG\r\n\x1a\n", "not Unicode"),
        ("[" * 200_000, "nested too deeply"),
        ("1" * 5000, "too many digits"),
        ("[]", "not rtcore's results"),
        ('{"benchmarks": []}', "not rtcore's results"),
        (bench.load(FROZEN).to_csv(), "is CSV"),
        ('{"format": "rtcore.bench", "version": 3, "results": 7}', "version 3 .* Upgrade rtcore"),
        (TEXT.replace('"version": 2', '"version": true'), "no valid version"),
        (TEXT.replace('"results"', '"resluts"'), '"results" must be a list'),
        (TEXT.replace("[0.5]", "[NaN]"), r"results\[1\], a sample must be from 0"),
        (TEXT.replace("[0.5]", "[-1]"), "a sample must be from 0"),
        (TEXT.replace("[0.5]", '["0.5"]'), "a sample must be a number"),
        (TEXT.replace("[2, 2]", "[2, 3]"), "must add up"),
        (TEXT.replace("[0.5]", "[]"), "1 to 1,000,000 samples"),
        (TEXT.replace('"mode": "graph", ', ""), '"mode" is missing'),
        (TEXT.replace('"large", "params": {"scale": 0.5, "bias": null}, "mode": "host"',
                      '"launch", "params": {}, "mode": "graph"'), "two benchmarks"),
    ],
    ids=lambda value: ascii(value)[:20],
)  # fmt: skip
def test_a_bad_file_gets_one_line(load, content, message):
    with pytest.raises(bench.FormatError, match=f"^[^\n]*résultats 1.json [^\n]*{message}[^\n]*$"):
        load(content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(_files.MAX_BYTES + 1)
    with pytest.raises(bench.FormatError, match="256 MiB"):
        bench.load(file.name)


JUNK = [None, True, -1, 0, 1.5, 5e-324, 1e308, 10**400, float("nan"), "", "a\nb", "\ud800", [], [[]], [0], {}]
JUNK += [{"a": []}, {"name": 1}, ["x"], "hot"]


def slots(node):
    for key, child in enumerate(node) if isinstance(node, list) else node.items():
        yield node, key
        if isinstance(child, list | dict):
            yield from slots(child)


def with_damaged_bytes(chance):
    data = bytearray(TEXT.encode())
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data))
        data[start : start + chance.choice([0, 1, 1, 40])] = chance.choices(
            b'0-e.,"[]{}\\\0\xff\n', k=chance.randint(0, 2)
        )
    return bytes(data)


def with_damaged_values(chance):
    document = json.loads(TEXT)
    for _ in range(chance.randint(1, 2)):
        parent, key = chance.choice(list(slots(document)))
        if chance.random() < 0.2:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(chance.choice(JUNK)))
    return json.dumps(document)


@pytest.mark.parametrize("damage", [with_damaged_bytes, with_damaged_values])
def test_any_damage_gives_one_line_or_usable_results(load, damage):
    chance, whole, refusals = random.Random(0), bench.load(FROZEN), []
    for _ in range(400):
        try:
            results = load(damage(chance))
        except bench.FormatError as error:
            refusals.append(str(error))
            continue
        for text in (results.table(), bench.compare(whole, results).table()):
            assert all(line.isprintable() for line in text.split("\n"))
        assert results.to_csv()
        assert load(results.to_json()) == results
    assert 50 < len(refusals) < 390
    assert all(message.isprintable() and len(message) < 500 for message in refusals)


def test_csv_has_a_row_for_each_benchmark(tmp_path):
    bench.load(FROZEN).save(tmp_path / "out.CSV")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.CSV").read_text("utf-8"))))
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["invalid", "failed", "skipped"]
    expected = {"format_version": "2", "name": "café", "params.n": "1024", "median_ms": "2.0", "samples": "5"}
    assert (expected | {"bytes_per_s": "2000000.0", "device": "No such GPU"}).items() <= rows[0].items()
    assert [rows[2][column] for column in ("speedup", "share_of_peak", "host")] == ["3.0", "0.5", "box"]
    assert [rows[4][column] for column in ("speedup", "bytes_per_s", "flags")] == ["", "", "no-work"]
    assert (rows[5]["median_ms"], rows[5]["notes"]) == ("", "CheckError: The check failed.")


def test_a_failed_save_keeps_the_older_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "old.json").write_text("older")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*old\.json"):
        bench.load(FROZEN).save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("older", ["old.json"])


def test_links_and_pipes(tmp_path):
    results = bench.load(FROZEN)
    (tmp_path / "link").symlink_to("target")
    results.save(tmp_path / "link")
    assert (tmp_path / "target").read_text() == TEXT
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=results.save, args=[tmp_path / "pipe"])
    writer.start()
    assert bench.load(tmp_path / "pipe") == results
    writer.join()
