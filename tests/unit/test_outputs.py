"""Exports and the page. What users named stays text in all of them."""

import csv
import json
import shutil
from collections import defaultdict

import polars as pl
import pytest

import commlens
from commlens.tables.schemas import FIELDS
from support.cli import commlens_cli
from support.simulator import Job, Slow, simulate, write

NASTY = ["</script><script>window.ran=1</script>", "=1+1", "\x1b[2J\x07", '<a href="x">"a,\nb"</a>']
SLOW_RANK = 1


@pytest.fixture(scope="module")
def records(writers, tmp_path_factory):
    job = Job(pp=2, dp=2, microbatches=2, steps=8, slow=(Slow(SLOW_RANK, 0.05, range(3, 7)),))
    job = Job(**vars(job) | {"ranks_per_host": 1, "max_offset_s": 100})
    write(simulate(job), writers, directory := tmp_path_factory.mktemp("records"))
    return directory


@pytest.fixture(scope="module")
def nasty(writers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("nasty")
    for rank in range(2):
        with writers.open(directory, rank=rank, world_size=2) as writer:
            for seq in range(1, 6):
                for index, name in enumerate(NASTY):
                    times = {"launch_ns": (seq * 400 + index * 100 + 50 * rank) * 10**6}
                    times["duration_ns"] = (60 - 50 * rank) * 10**6
                    writer.run(group=name, site=name, seq=seq, reduce_op=NASTY[rank], **times)
    return directory


def export(path, form, tmp_path):
    commlens_cli("export", path, "--format", form, "-o", tmp_path / form)
    return tmp_path / form


def test_parquet_and_csv_have_every_event_and_field(records, tmp_path):
    events = commlens.load(records).events
    assert pl.read_parquet(export(records, "parquet", tmp_path)).equals(events)
    with export(records, "csv", tmp_path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert tuple(rows[0]) == FIELDS
    assert [int(row["end_ns"]) for row in rows] == events["end_ns"].to_list()
    assert [json.loads(row["input_shapes"]) for row in rows] == events["input_shapes"].to_list()


def test_the_timeline_has_tracks_parts_and_arrows_on_one_clock(records, tmp_path):
    rows = json.loads(export(records, "perfetto", tmp_path).read_text())["traceEvents"]
    names = {(row["name"], row["pid"], row["tid"]): row["args"] for row in rows if row["ph"] == "M"}
    ranks = {pid: args["name"] for (kind, pid, _), args in names.items() if kind == "process_name"}
    assert sorted(ranks.values()) == [f"rank {rank}" for rank in range(4)]
    tracks = {args["name"] for (kind, *_), args in names.items() if kind == "thread_name"}
    assert {"dp", "dp (2)", "pp send", "pp recv"} <= tracks

    slices = defaultdict(list)
    for row in rows:
        if row["ph"] == "X":
            start_ns = round(row["ts"] * 1000)
            slices[row["cat"], row["pid"], row["tid"]].append(
                (start_ns, start_ns + round(row["dur"] * 1000), row)
            )
    ops = {
        key[1:]: sorted(found, key=lambda each: each[0])
        for key, found in slices.items()
        if key[0] == "op"
    }
    assert sum(map(len, ops.values())) == len(commlens.load(records).events)
    assert max(end for found in ops.values() for _, end, _ in found) < 3e9  # and not 100 s apart

    def op_at(row):
        [found] = [
            op
            for start, end, op in ops[row["pid"], row["tid"]]
            if start <= round(row["ts"] * 1000) < end
        ]
        return found

    parts = [row for row in rows if row.get("cat") == "part"]
    assert {row["name"] for row in parts} >= {"wait", "transfer"}
    for part in parts:
        assert part["dur"] / 1e6 == pytest.approx(
            op_at(part)["args"][f"{part['name']}_s"], abs=1e-8
        )

    sources = {row["id"]: row for row in rows if row["ph"] == "s"}
    arrows = [(sources[row["id"]], row) for row in rows if row["ph"] == "f"]
    assert all(source["ts"] <= target["ts"] for source, target in arrows)
    messages = [(op_at(a)["name"], op_at(b)["name"]) for a, b in arrows if a["name"] == "message"]
    assert len(messages) >= 60 and set(messages) == {("send", "recv")}
    late = [
        ranks[a["pid"]] for a, b in arrows if a["name"] == "late rank" and op_at(b)["dur"] > 30_000
    ]
    assert f"rank {SLOW_RANK}" in late


def test_names_stay_text_in_the_terminal_and_in_exports(nasty, tmp_path):
    for command in (["report"], ["report", "--by", "site"], ["check"], ["top"], ["diff", nasty]):
        shown = commlens_cli(*command, nasty, status=None).stdout
        assert "=1+1" in shown and shown.replace("\n", "").isprintable()
    with export(nasty, "csv", tmp_path).open(newline="") as file:
        groups = [row["group"] for row in csv.DictReader(file)][:4]
    assert groups == [NASTY[0], "'=1+1", r"\x1b[2J\x07", r'<a href="x">"a,\nb"</a>']
    rows = json.loads(export(nasty, "perfetto", tmp_path).read_text())["traceEvents"]
    assert {row["args"]["name"] for row in rows if row["name"] == "thread_name"} == set(NASTY)


def test_no_output_overwrites_the_input(tmp_path):
    (trace := tmp_path / "rank-0.json").write_text('{"traceEvents": []}')
    for command in (["export", tmp_path, "-o", trace], ["report", tmp_path, "--html", trace]):
        assert "won't be overwritten" in commlens_cli(*command, status=2).stderr
    assert "No communication was recorded" in commlens_cli("report", tmp_path).stdout


@pytest.fixture(scope="module")
def open_page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        troubles = []

        def open_page(records, path):
            commlens_cli("report", records, "--html", path)
            assert path.stat().st_size < 15e6
            page = browser.new_page(offline=True)
            page.on("pageerror", troubles.append)
            page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
            page.on(
                "request", lambda sent: sent.url.startswith("http") and troubles.append(sent.url)
            )
            page.goto(path.as_uri())
            page.wait_for_selector("#timeline .point")
            assert troubles == []
            return page

        yield open_page


def test_the_page_draws_zooms_and_sorts(open_page, records, tmp_path):
    page = open_page(records, tmp_path / "page.html")
    assert page.inner_text("h1").startswith("A step takes")
    assert f"Rank {SLOW_RANK} holds the job up in steps 3-6" in page.inner_text("header")
    assert page.locator(".chart .main-svg").count() >= 5 == page.locator(".chart").count()
    blame = page.evaluate("document.getElementById('blame').data[0]")
    assert [
        step for step, ms in zip(blame["x"], blame["z"][SLOW_RANK], strict=True) if ms > 20
    ] == [3, 4, 5, 6]

    def span_ms():
        low, high = page.evaluate("document.getElementById('timeline').layout.xaxis.range")
        return high - low

    whole_ms, area = span_ms(), page.locator("#timeline .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 20, steps=5)
    page.mouse.up()
    page.wait_for_timeout(500)
    assert span_ms() < whole_ms / 2

    table = page.locator("table").last
    orders = []
    for _ in range(2):
        table.get_by_role("button", name="duration").click()
        cells = table.locator("tbody td:nth-child(8)").all()
        orders.append([float(cell.get_attribute("data-figure")) for cell in cells])
    assert orders[0] == sorted(orders[1], reverse=True) == orders[1][::-1] != orders[1]


def test_the_page_at_1024_ranks(open_page, writers, tmp_path):
    job = Job(pp=4, dp=32, tp=8, layers=1, steps=6, slow=(Slow(613, 0.1, spread=True),))
    write(simulate(job), writers, tmp_path)
    page = open_page(tmp_path, tmp_path / "page.html")
    assert "rank 613" in page.locator("#blame .annotation-text").all_text_contents()
    assert "613" in page.locator("#timeline .ytick").all_text_contents()


def test_names_stay_text_in_the_page(open_page, nasty, tmp_path):
    page = open_page(nasty, tmp_path / "page.html")
    assert page.evaluate("window.ran") is None and page.locator("a[href='x']").count() == 0
    assert NASTY[0] in page.locator("td").all_text_contents()
    assert f"all_reduce, {NASTY[0]}" in page.locator("#bandwidth .legendtext").all_text_contents()
