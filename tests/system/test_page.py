"""The page of `report --html`, used in a real browser. PAGE_SHOTS names a folder for pictures."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commlens
from commlens.wording import time_text
from support.cli import commlens_cli
from support.nasty import NASTY, write_nasty
from support.ranks import start_job, wait_until
from support.simulator import Job, Slow, simulate, write

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
SLOW = Job(
    pp=2, dp=4, microbatches=2, steps=30, ranks_per_host=2, max_offset_s=100,
    slow=(Slow(5, 0.05, range(10, 26), spread=True),), pauses=(Slow(0, 0.08, (3,)),),
)  # fmt: skip


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_api.sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def open_page(browser, request, tmp_path):
    troubles, pages, path = [], [], tmp_path / "page.html"

    def open_page(records, **device):
        path.write_text(commlens.load(records).page()[1])
        assert path.stat().st_size < 10e6
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", troubles.append)
        page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
        page.on("popup", troubles.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or troubles.append(sent.url))
        page.goto(path.as_uri())
        wait_until(lambda: troubles or page.locator("body[data-ready]").count())
        assert troubles == []
        if folder := os.environ.get("PAGE_SHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert troubles == []


@pytest.fixture(scope="module")
def slow(writers, tmp_path_factory):
    write(simulate(SLOW), writers, directory := tmp_path_factory.mktemp("slow"))
    return directory


def click_cell(page, step, row, steps, rows):
    page.locator("#map canvas").scroll_into_view_if_needed()
    box = page.locator("#map canvas").bounding_box()
    x, y = box["width"] * (step + 0.5) / steps, box["height"] * (row + 0.5) / rows
    page.mouse.click(box["x"] + x, box["y"] + y)


def time_ticks(page):
    return [float(text) for text in page.locator("#step .time-tick").all_text_contents()]


def test_a_slow_job_opens_on_its_verdict_and_a_step_that_shows_it(open_page, slow):
    page = open_page(slow)
    assert page.inner_text("h1").startswith("Step time is")
    assert re.search("Straggler: rank 5 .*, in steps 10-25", page.inner_text(".slowdown"))
    assert 10 <= int(page.input_value("#step-number")) <= 25
    assert re.search(r"length: [\d.]+ ms of rank 5's compute", page.inner_text("#step .about"))
    assert page.locator("#step path.path").get_attribute("d")
    assert "Host: host-2" in page.inner_text("#rank") and "median of all" in page.inner_text(
        "#rank"
    )
    for table in page.locator(".scroll").all():
        terms = table.locator("xpath=following-sibling::dl[1]//dt").all_text_contents()
        assert set(table.locator("th").all_text_contents()) <= set(terms)


def test_the_first_picture_is_the_budget_drawn_to_scale(open_page, slow):
    page, report = open_page(slow), commlens.load(slow).report()
    assert page.locator("figure, canvas, svg").first.get_attribute("id") == "budget"
    bars = page.locator("#budget .stack")
    assert bars.count() == 1 + len(report.stage_budgets) == 3
    drawn = bars.first.locator(".bubble").bounding_box()["width"]
    [bubble] = (each for each in report.budget if each.part == "bubble")
    assert drawn / bars.first.bounding_box()["width"] == pytest.approx(bubble.share, abs=0.01)
    assert f"bubble {time_text(bubble.time_s)}" in page.inner_text("#budget .parts")


def test_a_wrapped_run_has_its_history_drawn_with_the_incident(open_page, writers, tmp_path):
    writer, end_ns = writers.open(tmp_path, limit_bytes=2**17), 0
    for step in range(4000):
        end_ns += 10**7 * (6 if 1000 <= step < 1400 else 1)
        writer.run(launch_ns=end_ns - 2000, seq=step + 1, step=step)
        writer.step(step + 1, end_ns)
    writer.close()
    page = open_page(tmp_path)
    whole, band = (page.locator(f"#history {each}").bounding_box() for each in ("svg", ".incident"))
    shares = (band["x"] - whole["x"]) / whole["width"], band["width"] / whole["width"]
    assert shares == pytest.approx((0.25, 0.1), abs=0.005)
    assert "20 s was lost to all ranks' compute in steps 1,000-1,399" in page.inner_text(".job")


def test_the_map_chooses_a_step_and_a_rank_and_the_address_keeps_them(open_page, slow):
    page = open_page(slow)
    click_cell(page, 3, 0, 30, 8)
    expect(page.locator("#step .about")).to_contain_text(
        re.compile(r"length: [\d.]+ ms of rank 0's")
    )
    assert page.url.endswith("#step=3&rank=0")
    page.select_option("#group", "host")
    click_cell(page, 12, 2, 30, 4)
    page.reload()
    expect(page.locator("#step h2")).to_have_text("Step 12")
    expect(page.locator("#map .readout")).to_contain_text("Rank 5 on host-2 in step 12")
    page.go_back()
    expect(page.locator("#rank h2")).to_have_text("Rank 0")
    page.select_option("#group", "rank")
    page.focus("#map .plot")
    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#map .readout")).to_contain_text(
        re.compile("Rank 1 .* step 0.*not judged")
    )


def test_zooming_keeps_the_axis_and_tables_sort(open_page, slow):
    page = open_page(slow)
    whole, plot = time_ticks(page), page.locator("#step .plot svg")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 500, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 520, box["y"] + 20, steps=3)
    page.mouse.up()
    page.get_by_role("button", name="Zoom in").click()
    near = time_ticks(page)
    assert len(set(near)) == len(near) > 3 and near[-1] - near[0] < whole[-1] / 20
    page.get_by_role("button", name="All of it").click()
    assert time_ticks(page) == whole

    table, orders = page.locator("table.sorts").first, []
    for _ in range(2):
        table.get_by_role("button", name="duration").press("Enter")
        cells = table.locator("tbody td:nth-child(8)").all()
        orders.append([float(cell.get_attribute("data-figure")) for cell in cells])
    assert orders[0] == sorted(orders[1], reverse=True) == orders[1][::-1] != orders[1]


def test_no_control_leads_anywhere_else(open_page, slow):
    page = open_page(slow)
    address = page.url
    assert page.locator("[src], form, [href]:not([href^='#'])").count() == 0
    for control in page.locator("a, button, summary").all():
        control.dispatch_event("click")
    assert page.url.partition("#")[0] == address


def test_a_phone_in_the_dark(open_page, slow):
    phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
    page = open_page(slow, color_scheme="dark", **phone)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 24, 28)"
    page.locator("#step .plot").scroll_into_view_if_needed()
    box, before = page.locator("#step .plot").bounding_box(), page.evaluate("scrollY")
    touch, y = page.context.new_cdp_session(page), box["y"] + box["height"] / 2
    for kind, above in [("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 8))]:
        point = {"x": 200, "y": y - above}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    wait_until(lambda: page.evaluate("scrollY") > before + 50)


def test_a_real_hung_job(open_page, hook_built, tmp_path):
    def job(rank):
        def decode():
            time.sleep(600)

        pair = dist.new_group([1, 2])
        for step in range(8):
            time.sleep(0.02)
            if (rank, step) == (2, 6):
                decode()
            if rank in (1, 2):
                dist.all_reduce(torch.ones(1000), group=pair)
            dist.all_reduce(torch.ones(1000))
            commlens.step()

    with start_job(job, 4, {"COMMLENS_DIR": tmp_path / "records"}) as (processes, _):
        wait_until(lambda: len(list(tmp_path.glob("records/rank-*"))) == 4)
        wait_until(lambda: commlens.load(tmp_path / "records").check(1.5).findings)
        for process in processes:
            process.kill()
    page = open_page(tmp_path / "records")
    assert "Rank 2 never reached all_reduce" in page.inner_text("h1")
    assert "no straggler" not in page.inner_text("body")
    assert "decode" in page.inner_text(".finding pre")
    boxes = sorted(" ".join(box.split()) for box in page.locator(".waits li").all_inner_texts())
    assert re.match("rank 1: in all_reduce .* waiting for rank 2", boxes[0])
    assert re.match("ranks 0, 3: in all_reduce .* waiting for rank 1; rank 2", boxes[2])
    assert page.locator(".waits path").count() == 3
    assert page.input_value("#step-number") == "6" and page.locator("#step path.open").count()


def test_absent_ranks_are_drawn_as_absent(open_page, slow, tmp_path):
    shutil.copytree(slow, tmp_path / "some", ignore=shutil.ignore_patterns("rank-[26].*"))
    page = open_page(tmp_path / "some")
    click_cell(page, 12, 2, 30, 8)
    expect(page.locator("#map .readout")).to_contain_text("no record")
    expect(page.locator("#rank .about")).to_contain_text("There is no record of this rank")
    page.locator("#traffic svg").click(position={"x": 58 + 300 * 6.5 / 8, "y": 8 + 300 * 2.5 / 8})
    expect(page.locator("#traffic .readout")).to_contain_text("rank 2 to rank 6: unknown")


def test_unaligned_clocks_get_axes_of_their_own_and_bounds_stay_bounds(
    open_page, writers, tmp_path
):
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2, boot_id=f"boot {rank}") as writer:
            for index in range(12):
                fields = {"group": f"own {index}", "members": [rank], "timing": "observed"}
                writer.run("broadcast", seq=1, async_op=True, launch_ns=10**6 * index, **fields)
            writer.run("all_to_all", seq=1, launch_ns=10**8, error="lost")
    page = open_page(tmp_path)
    assert "its clock can't be aligned" in page.locator("#step .plot svg").nth(1).text_content()
    assert "<=1 us" in page.locator("table.sorts td").all_text_contents()
    assert "The job has sends, recvs or all-to-alls" in page.inner_text("#traffic")


def test_a_large_run_says_what_it_left_out(open_page, writers, tmp_path):
    job = Job(pp=4, dp=32, tp=8, layers=1, steps=6, slow=(Slow(613, 0.1, spread=True),))
    write(simulate(job), writers, tmp_path / "records", repeats=22)
    page = open_page(tmp_path / "records")
    assert "613" in page.locator("#step .rank-tick").all_text_contents()
    click_cell(page, 50, 613, 132, 1024)
    expect(page.locator("#rank h2")).to_have_text("Rank 613")
    for step in range(131, 0, -10):
        page.fill("#step-number", str(step))
        page.keyboard.press("Enter")
        expect(page.locator("#step h2")).to_have_text(f"Step {step}")
        if page.locator("#step .warning").count():
            break
    assert f"records --steps {step}-{step} --html step.html" in page.inner_text("#step .warning")


def test_names_stay_text(open_page, writers, tmp_path):
    page = open_page(write_nasty(writers, tmp_path))
    assert page.evaluate("window.ran") is None and page.locator("a[href='x']").count() == 0
    assert NASTY[0] in page.locator("td").all_text_contents()
    assert f"all_reduce, {NASTY[0]} (2)" in page.locator("#bandwidth button").all_text_contents()


def test_the_command_writes_a_page_of_one_step(slow, tmp_path):
    commlens_cli("report", slow, "--steps", "12-12", "--html", tmp_path / "step.html")
    assert '"firstStep": "12"' in (tmp_path / "step.html").read_text()
