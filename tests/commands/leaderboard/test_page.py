import math
import shutil

import pytest

from entry_samples import harness, make_dataset, make_solution, record
from harness.commands.leaderboard.charts import error_chart
from harness.schema.result import Finding

HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">=1+1[red]"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (
        program := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, tmp_path):
    data = make_dataset(tmp_path / "data", sizes=(1, 10, 100))
    record(data, make_solution("base"), [10, 20, 40], role="baseline", floor_ms=0.1)
    record(data, make_solution("quick"), [1, 2, 4])
    record(data, make_solution("middle"), [5, 10, 20])
    record(data, make_solution("partial"), [0.5])
    record(data, make_solution(HOSTILE, author=HOSTILE, source=f"# </code></pre>{HOSTILE}\n"), [20, 40, 80])
    finding = Finding(code=HOSTILE, message=HOSTILE, output=HOSTILE)
    errors = [(0, 0.0), (1, 1e-3), (2, 0.5), (3, math.inf)]
    record(
        data,
        make_solution("wrong"),
        [None],
        findings=[finding],
        token_errors=errors,
        log=HOSTILE,
        replay=HOSTILE,
    )
    assert (
        harness("leaderboard", "--dataset", data, "--html", tmp_path / "page.html", "--sources").exit_code
        == 0
    )

    context = browser.new_context(offline=True)
    page, requests, complaints = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.goto((tmp_path / "page.html").as_uri())
    yield page
    assert (requests, complaints) == ([(tmp_path / "page.html").as_uri()], [])
    context.close()


def test_rankings_sort_by_value_with_blanks_last(page):
    def names():
        return page.locator(".ranking .solution a").all_text_contents()

    assert names() == ["quick", "middle", "base", HOSTILE, "partial", "wrong"]
    page.get_by_role("button", name="Score").click()
    assert names() == ["wrong", HOSTILE, "base", "middle", "quick", "partial"]
    page.get_by_role("button", name="Score").click()
    assert names() == ["quick", "middle", "base", HOSTILE, "wrong", "partial"]


def test_names_logs_and_sources_stay_text(page):
    assert page.title().startswith("Leaderboard")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.locator(".failure pre").all_text_contents() == [HOSTILE, HOSTILE]
    page.get_by_role("link", name=HOSTILE).click()
    profile = page.locator(".profile[open]")
    assert profile.locator("pre").inner_text().strip() == f"# </code></pre>{HOSTILE}"
    assert all(
        fact in profile.inner_text() for fact in ("c0ffee", "MIT", "B200", "torch 2.12", "atol 0.01", "r1")
    )


def test_charts_put_times_between_the_baseline_and_the_floor(page):
    chart = page.locator(".board > figure")
    heights = [
        chart.locator(f"g.{name} circle").first.bounding_box()["y"]
        for name in ("baseline", "colour-0", "floor")
    ]
    assert heights == sorted(heights)
    chart.get_by_role("button", name="quick").click()
    assert not chart.locator("g.colour-0").is_visible()
    assert [
        page.locator(f".failure g.{name} circle").count() for name in ("error", "exact", "nonfinite")
    ] == [2, 1, 1]


def test_it_follows_the_systems_theme_until_told_otherwise_and_fits_a_phone(page):
    def is_dark():
        return page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128")

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.locator("#theme").click()
    assert not is_dark()
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize("errors", [[0.0], [math.nan], [1e300, 1e-300], [0.02, 0.02], [math.inf, 0.0]])
@pytest.mark.parametrize("limit", [0.0, 0.02, math.inf])
def test_any_errors_land_inside_the_plot(errors, limit):
    chart = error_chart(list(enumerate(errors)), limit)
    left, top, right, bottom = chart.box
    points = [point for series in chart.series for point in series.points]
    assert len(points) >= len(errors)
    assert all(left <= x <= right and top <= y <= bottom for x, y, _ in points)


@pytest.mark.parametrize(("tokens", "labels"), [([1, 3, 7], "1 3 7"), (range(100), "0 20 40 60 80")])
def test_few_sizes_are_each_labelled_and_many_get_round_numbers(tokens, labels):
    chart = error_chart([(token, 0.5) for token in tokens], 0.02)
    assert [label for _, label in chart.x_ticks] == labels.split()
