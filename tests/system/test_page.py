"""The page of `report --html`, in Chromium and Firefox. PAGE_SHOTS names a folder for pictures."""

import functools
import html
import itertools
import math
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
from support import browsers, fault_simulator, native
from support.cli import commlens_cli
from support.nasty import NASTY, write_nasty
from support.ranks import start_job, wait_until
from support.simulator import Job, Slow, simulate, write
from support.traces import save, trace, training_rows

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)  # in milliseconds; a loaded machine can draw slowly
SLOW = Job(
    pp=2, dp=4, microbatches=2, steps=30, ranks_per_host=2, max_offset_s=100,
    slow=(Slow(5, 0.05, range(10, 26), spread=True),), pauses=(Slow(0, 0.08, (3,)),),
)  # fmt: skip
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module", params=browsers.PROGRAMS)
def browser(request):
    with sync_api.sync_playwright() as playwright:
        if not (launched := browsers.launch(playwright, request.param)):
            pytest.skip(f"{browsers.PROGRAMS[request.param]} is not installed")
        yield launched
        launched.close()


@functools.cache
def page_of(records):
    return commlens.load(records).page()[1]


@pytest.fixture
def open_page(browser, request, tmp_path):
    """Opens the page of some records at an address, or inside a frame with the given attributes."""
    troubles, pages, path = [], [], tmp_path / "page.html"

    def open_page(records, address="", frame=None, **device):
        text = page_of(records)
        path.write_text(
            f'<iframe {frame} srcdoc="{html.escape(text)}"></iframe>' if frame else text
        )
        assert path.stat().st_size < 10e6
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
        page.on("popup", lambda popup: troubles.append(popup))
        page.on(
            "request", lambda sent: sent.url.startswith(path.as_uri()) or troubles.append(sent.url)
        )
        page.goto(path.as_uri() + address)
        inner = page.frame_locator("iframe") if frame else page
        wait_until(lambda: troubles or inner.locator("body[data-ready]").count())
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


def ranks_shown(page):
    return [int(text) for text in page.locator("#step .rank-tick").all_text_contents()]


def enter(page, field, text):
    page.locator(field).select_text()
    page.locator(field).press_sequentially(text)
    page.locator(field).press("Enter")


def point_at(page, locator):
    """Moves the mouse to the middle of something, and returns where that is."""
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    page.mouse.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2, steps=2)
    return x, y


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
    whole, plot = time_ticks(page), page.locator("#step .ops")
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
    assert time_ticks(page) == whole and "zoom=" not in page.url

    table, orders = page.locator("table.sorts").first, []
    for _ in range(2):
        table.get_by_role("button", name="duration").press("Enter")
        cells = table.locator("tbody td:nth-child(8)").all()
        orders.append([float(cell.get_attribute("data-figure")) for cell in cells])
    assert orders[0] == sorted(orders[1], reverse=True) == orders[1][::-1] != orders[1]


def test_wide_bars_have_labels_and_an_op_is_described_beside_the_pointer(open_page, tmp_path):
    for rank in range(2):
        save(tmp_path / f"traces/{rank}.json", trace(training_rows(rank, range(6)), rank))
    page = open_page(tmp_path / "traces")
    captions = page.locator("#step .caption")
    assert captions.first.text_content() == "all_reduce on default, 40 ms"
    for caption, lines in zip(
        captions.all(),
        ("took 40 ms.\n30 ms waiting for rank 1\n10 ms in transfer", "took 10 ms.\n10 ms in"),
        strict=True,
    ):
        x, y = point_at(page, caption)
        expect(page.locator("#tip")).to_contain_text(lines, use_inner_text=True)
        assert page.inner_text("#tip b").startswith("all_reduce")
        tip = page.locator("#tip").bounding_box()
        assert min(abs(tip["x"] - x), abs(tip["x"] + tip["width"] - x)) < 20
        assert min(abs(tip["y"] - y), abs(tip["y"] + tip["height"] - y)) < 20
        assert tip["x"] + tip["width"] <= page.viewport_size["width"]
    point_at(page, page.locator("#step .rank-tick").first)
    expect(page.locator("#tip")).to_be_hidden()

    assert page.text_content(".slowdown code").startswith("nvidia-smi")
    assert "`" not in page.inner_text("body") + page.title()


def test_the_time_axis_stays_in_view(open_page, slow):
    page = open_page(slow, viewport={"width": 900, "height": 200})
    page.locator("#step .rank-tick").last.scroll_into_view_if_needed()
    assert page.locator("#step .ops").bounding_box()["y"] < 0
    expect(page.locator("#step .time-tick").last).to_be_in_viewport(ratio=0.9)


def test_the_address_keeps_the_zoom_and_opens_at_what_was_chosen(open_page, slow):
    page = open_page(slow)
    assert page.evaluate("scrollY") == 0
    enter(page, "#step-number", "12")
    expect(page.locator("#step h2")).to_have_text("Step 12")
    views = [time_ticks(page)]
    for name in ("Zoom in", "Zoom in", "Later"):
        page.get_by_role("button", name=name).click()
        views.append(time_ticks(page))
    assert len({tuple(each) for each in views}) == 4

    shared = open_page(slow, "#" + page.url.partition("#")[2])
    assert time_ticks(shared) == views[-1] and shared.inner_text("#step h2") == "Step 12"
    expect(shared.locator("#step .ops")).to_be_in_viewport()
    enter(shared, "#step-number", "13")
    expect(shared).to_have_url(re.compile("#step=13&rank=5$"))
    shared.evaluate("history.back()")
    wait_until(lambda: time_ticks(shared) == views[-1])
    shared.evaluate("location.hash = 'rank=3'")
    expect(shared.locator("#rank h2")).to_have_text("Rank 3")
    expect(shared.locator("#rank table")).to_be_in_viewport()


def test_a_rank_or_a_step_that_does_not_exist_is_refused(open_page, slow):
    page = open_page(slow, "#step=12&rank=8")
    expect(page.get_by_role("alert")).to_have_text("There is no rank 8: the job has ranks 0-7.")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    enter(page, "#rank-number", "7")
    expect(page.get_by_role("alert")).to_have_count(0)
    for name, text in [("rank", "99"), ("rank", "-1"), ("rank", "1.5"), ("step", "31")]:
        enter(page, f"#{name}-number", text)
        expect(page.locator(f"#{name} .refusal")).to_contain_text(f"There is no {name} {text}")
        assert page.url.endswith("#step=12&rank=7") and page.inner_text("#rank h2") == "Rank 7"


def test_small_bandwidths_do_not_hide_each_other(open_page, writers, tmp_path):
    ops = [*itertools.product(["all_reduce", "broadcast"], [4, 16, 160, 164]), ("broadcast", 2**30)]
    for rank in range(2):
        with writers.open(tmp_path, rank=rank, world_size=2) as writer:
            for seq, (op, size) in enumerate(ops, 1):
                writer.run(op, seq=seq, size_bytes=size, launch_ns=seq * 10**8, duration_ns=10**7)
    page = open_page(tmp_path)
    points = page.locator("#bandwidth .point")
    centres = points.evaluate_all("all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])")
    diameter = 2 * float(points.first.get_attribute("r"))
    assert len(centres) == len(ops)
    assert min(math.dist(*pair) for pair in itertools.combinations(centres, 2)) > diameter
    heights = sorted({y for _, y in centres})
    assert heights[-1] - heights[-2] > diameter  # 400 and 1,600 B/s, below 107 GB/s
    point_at(page, points.nth(centres.index(max(centres))))
    expect(page.locator("#tip")).to_contain_text("1 GiB: 107 GB/s")


def test_it_works_in_a_notebooks_frame_that_is_hidden_at_first(open_page, slow):
    frame = 'sandbox="allow-scripts" width="1000" height="600" style="display: none"'
    page = open_page(slow, frame=frame)
    address, inner = page.url, page.frame_locator("iframe")
    page.locator("iframe").evaluate("frame => frame.style.display = 'block'")
    expect(inner.locator("#map canvas")).to_be_attached()
    inner.get_by_role("link", name="Show it in a step").first.click()
    expect(inner.locator("#step .ops")).to_be_in_viewport()
    whole = time_ticks(inner)
    inner.get_by_role("button", name="Zoom in").click()
    wait_until(lambda: time_ticks(inner) != whole)
    near = time_ticks(inner)
    enter(inner, "#rank-number", "2")
    expect(inner.locator("#step .chosen")).to_have_text("2")
    assert time_ticks(inner) == near and page.url == address


def test_no_control_leads_anywhere_else(open_page, slow):
    page = open_page(slow)
    address = page.url
    assert page.locator("[src], form, [href]:not([href^='#'])").count() == 0
    for control in page.locator("a, button, summary").all():
        control.dispatch_event("click")
    assert page.url.partition("#")[0] == address


def test_a_phone_in_the_dark(open_page, slow):
    page = open_page(slow, color_scheme="dark", **PHONE)
    assert page.evaluate("innerWidth") == 390
    assert page.locator("html").evaluate("all => all.scrollWidth - all.clientWidth") == 0
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 24, 28)"


def test_a_finger_on_the_timeline_scrolls_the_page(browser, open_page, slow):
    if browser.browser_type.name != "chromium":
        pytest.skip("Playwright can only swipe in Chromium")
    page = open_page(slow, **PHONE)
    page.locator("#step .plot").scroll_into_view_if_needed()
    box, before = page.locator("#step .plot").bounding_box(), page.evaluate("scrollY")
    touch, y = page.context.new_cdp_session(page), box["y"] + box["height"] / 2
    for kind, above in [("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 8))]:
        point = {"x": 200, "y": y - above}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    wait_until(lambda: page.evaluate("scrollY") > before + 50)


@pytest.fixture(scope="module")
def hung(hook_built, tmp_path_factory):
    """Real ranks, of which rank 2 hangs in step 6."""
    records = tmp_path_factory.mktemp("hung") / "records"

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

    with start_job(job, 4, {"COMMLENS_DIR": records}) as (processes, _):
        wait_until(lambda: len(list(records.glob("rank-*"))) == 4)
        wait_until(lambda: commlens.load(records).check(1.5).findings)
        for process in processes:
            process.kill()
    return records


def test_a_real_hung_job(open_page, hung):
    page = open_page(hung)
    assert "Rank 2 never reached all_reduce" in page.inner_text("h1")
    assert "no straggler" not in page.inner_text("body")
    assert "decode" in page.inner_text(".finding pre")
    boxes = sorted(" ".join(box.split()) for box in page.locator(".waits li").all_inner_texts())
    assert re.match("rank 1: in all_reduce .* waiting for rank 2", boxes[0])
    assert re.match("ranks 0, 3: in all_reduce .* waiting for rank 1; rank 2", boxes[2])
    assert page.locator(".waits path").count() == 3
    assert page.input_value("#step-number") == "6" and page.locator("#step path.open").count()
    assert page.inner_text(".waits li").startswith("rank 2, at fault")
    assert ranks_shown(page) == [2, 0, 1, 3]
    assert "It has no op on record in this step." in page.text_content("#step .ops")
    marked = page.locator("#step .marked").all_text_contents()
    assert len(marked) == 3 and all(each.startswith("all_reduce #7 on ") for each in marked)
    assert "in step 6, which never finished" in page.inner_text("#map .readout")


def test_a_hang_opens_at_its_op_however_long_it_has_lasted(open_page, writers, tmp_path):
    outcome = fault_simulator.simulate(3, 4, 3, {29: "hang"}, faulty_step=6)
    fault_simulator.write(outcome, writers, tmp_path, lambda rank: outcome.last_s + 600)
    page, [finding] = open_page(tmp_path), commlens.load(tmp_path).check().findings
    assert ranks_shown(page)[0] == 29 and page.text_content("#step .fault") == "at fault"
    hung_op = f"{finding.op} #{finding.seq} on {finding.group}"
    assert page.inner_text("#step .about").startswith(f"The finding is at {hung_op}")
    assert f"{hung_op} had not ended after 600 s" in page.locator(".marked").all_text_contents()
    assert "ms from" in page.text_content("#step .axis")
    page.get_by_role("button", name="All of it").click()
    page.reload()
    expect(page.locator("#step .time-tick").last).to_have_text("600")


def test_a_send_waits_for_its_one_peer(open_page, writers, tmp_path):
    for rank in range(4):
        identity = native.on_this_host(alive=False)
        writer = writers.open(tmp_path, rank=rank, world_size=4, **identity)
        writer.run("barrier", seq=1, launch_ns=10**9)
        if rank == 0:
            writer.begin("send", seq=1, peer=1, launch_ns=2 * 10**9)
        if rank in (1, 2):
            writer.begin("all_reduce", seq=1, group="last", members=[1, 2, 3], launch_ns=2 * 10**9)
        writer.leave(100 * 10**9, None, 0)
    page = open_page(tmp_path)
    boxes = [" ".join(box.split()) for box in page.locator(".waits li").all_inner_texts()]
    assert [(box.partition(":")[0], box.partition("waiting for ")[2]) for box in boxes[1:]] == [
        ("ranks 1-2", "rank 3"),
        ("rank 0", "rank 1"),
    ]


def test_absent_ranks_are_drawn_as_absent(open_page, slow, tmp_path):
    shutil.copytree(slow, tmp_path / "some", ignore=shutil.ignore_patterns("rank-[26].*"))
    page = open_page(tmp_path / "some")
    click_cell(page, 12, 2, 30, 8)
    expect(page.locator("#map .readout")).to_contain_text("no record")
    expect(page.locator("#rank .about")).to_contain_text("There is no record of this rank")
    expect(page.locator("#step .chosen")).to_have_text("2")
    assert page.text_content("#step .absence") == "It has no record."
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
    assert "its clock can't be aligned" in page.locator("#step .axis").nth(1).text_content()
    assert "<=1 us" in page.locator("table.sorts td").all_text_contents()
    assert "The job has sends, recvs or all-to-alls" in page.inner_text("#traffic")


@pytest.fixture(scope="module")
def large(writers, tmp_path_factory):
    job = Job(pp=4, dp=32, tp=8, layers=1, steps=6, slow=(Slow(613, 0.1, spread=True),))
    records = tmp_path_factory.mktemp("large") / "records"
    write(simulate(job), writers, records, repeats=22)
    yield records
    shutil.rmtree(records)


def test_a_large_run_says_what_it_left_out(open_page, large):
    page = open_page(large)
    assert "613" in page.locator("#step .rank-tick").all_text_contents()
    page.select_option("#page", "0")
    wait_until(lambda: ranks_shown(page) == [*range(16), 613])
    click_cell(page, 50, 613, 132, 1024)
    expect(page.locator("#rank h2")).to_have_text("Rank 613")
    for step in range(131, 0, -10):
        enter(page, "#step-number", str(step))
        expect(page.locator("#step h2")).to_have_text(f"Step {step}")
        if page.locator("#step .about .warning").count():
            break
    assert f"records --steps {step}-{step} --html step.html" in page.inner_text("#step .about")


def test_names_stay_text(open_page, writers, tmp_path):
    page = open_page(write_nasty(writers, tmp_path))
    assert page.evaluate("window.ran") is None and page.locator("a[href='x']").count() == 0
    assert NASTY[0] in page.locator("td").all_text_contents()
    assert f"all_reduce, {NASTY[0]} (2)" in page.locator("#bandwidth button").all_text_contents()


def test_the_command_writes_a_page_of_one_step(slow, tmp_path):
    commlens_cli("report", slow, "--steps", "12-12", "--html", tmp_path / "step.html")
    assert '"firstStep": "12"' in (tmp_path / "step.html").read_text()
