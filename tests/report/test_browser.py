"""The report and the comparison in headless Chromium, on a phone, on a laptop and on A4 paper.

Every number must be whole, on one line, and in view without scrolling sideways. The tests open only
local files. They skip where there is no browser, unless LIT_LINREG_REQUIRE_BROWSER is set.
"""

import os
import re
import shutil
import subprocess
import warnings
from collections import Counter
from pathlib import Path

import pytest

import lit_linreg
from lit_linreg import Table
from lit_linreg.engine.report.coefficients import coefficient_section
from lit_linreg.engine.report.html import write_report
from lit_linreg.engine.report.markup import as_text
from lit_linreg.engine.report.summary import score_section
from tests.support import fitted, houses

pytestmark = pytest.mark.slow

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
NUMBER = r"(?<![\w.])-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?"
LONG_NAMES = {
    "price": "sale_price_of_the_house_in_thousands_of_euros_including_all_taxes",
    "area": "living_area_in_square_feet_as_measured_by_the_surveyor_in_spring",
    "district": "administrative_district_of_the_municipality",
}
FORMULAS = [
    "log(price) ~ log(area) + rooms + district + sold + I(rooms^2) + log(w + 0.125)",
    "price ~ area + rooms + district + sold + area:district + rooms:district",
    "price ~ poly(area, 3) + rooms * district + I(rooms^2) + I(area / 1234.5678 * w)",
    "price ~ ns(area, 4) + C(rooms) + district + sold | street",
]
# This returns the numbers that are shown, and those of them that cannot be read.
FIND_NUMBERS = """pattern => {
  const shown = [], unreadable = [];
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    for (const match of text.data.matchAll(new RegExp(pattern, "g"))) {
      const range = new Range();
      range.setStart(text, match.index);
      range.setEnd(text, match.index + match[0].length);
      const lines = range.getClientRects();
      if (lines.length === 0) continue;
      shown.push(match[0]);
      const size = parseFloat(getComputedStyle(text.parentElement).fontSize);
      let fits = lines.length === 1 && size >= 11;
      for (let box = text.parentElement; box; box = box.parentElement) {
        const edges = box.getBoundingClientRect();
        const spills = lines[0].left < edges.left - 1 || lines[0].right > edges.right + 1;
        fits &&= !spills;
      }
      if (!fits) unreadable.push(match[0]);
    }
  }
  return [shown, unreadable];
}"""
# This starts a new page before each of the elements, and leaves only `room` pixels of that page
# below the element.
PUSH_TO_FOOT = """(elements, room) => {
  for (const element of elements) {
    const style = getComputedStyle(element);
    const height = element.offsetHeight + parseFloat(style.marginTop) + room;
    const spacer = document.createElement("div");
    spacer.style = `break-before: page; height: calc(100vh - ${height}px)`;
    element.before(spacer);
  }
}"""

# This returns the position on the screen of a word in an element.
LEFT_EDGE = """(element, word) => {
  const text = [...element.childNodes].find(node => node.data?.includes(word));
  const range = new Range();
  range.setStart(text, text.data.indexOf(word));
  range.setEnd(text, text.data.indexOf(word) + word.length);
  return range.getBoundingClientRect().left;
}"""


def program(*names):
    """Return the path of the first of these programs that is installed, or skip the test."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("LIT_LINREG_REQUIRE_BROWSER") else pytest.skip
        stop(f"{names[0]} is not on PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    path = program(*BROWSERS)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture
def tab(browser):
    with browser.new_context(offline=True) as context:
        yield context.new_page()


def report(data, figures=False, **options):
    """Write a fit's report.html, and return its path and its tables as the terminal shows them."""
    model = fitted(data, **options)
    if figures:
        model.save("run")
    else:
        Path("run").mkdir()
        write_report(Path("run"), model.results, model.schema)
    results = model.results
    targets = range(len(results.targets))
    sections = [score_section(results, each) for each in targets]
    sections += [coefficient_section(results, each, "", max_lines=5000) for each in targets]
    return Path("run/report.html"), as_text(sections)


def comparison(models, **options):
    """Write the page that compares `models`, and return its path and the terminal's text."""
    with warnings.catch_warnings(action="ignore", category=lit_linreg.FitWarning):
        table = lit_linreg.compare(models, **options)
    table.save("comparison.html")
    return Path("comparison.html"), str(table)


def long_names():
    """A logarithm has the most columns of scores, and tiny units give the longest numbers."""
    frame = houses().assign(area=lambda f: f.area * -1e107, street=lambda f: f.street + 10**18)
    formula = "log({price}) ~ {area} + {district} * rooms + C(street)".format(**LONG_NAMES)
    return report(Table(frame.rename(columns=LONG_NAMES), formula=formula, folds=3))


def lasso():
    return report(Table(houses(), "price"), figures=True, solver="analytic", lasso="auto")


def several_targets():
    frame = houses().rename(columns=LONG_NAMES)
    targets = [LONG_NAMES["price"], LONG_NAMES["area"], "rooms"]
    return report(Table(frame, targets, val_fraction=0.2), solver="analytic")


def four_formulas():
    frame = houses().rename(columns={"district": LONG_NAMES["district"]})
    formulas = [each.replace("district", LONG_NAMES["district"]) for each in FORMULAS]
    models = [fitted(Table(frame, formula=each), solver="analytic") for each in formulas]
    return comparison(models, stars=True)


def many_runs():
    frame = houses().rename(columns=LONG_NAMES)
    data = Table(frame, [LONG_NAMES["price"], "rooms"])
    models = [fitted(data, solver="analytic", ridge=alpha) for alpha in (0.0, 1e-7, 12345.678)]
    name = "experiments/second_attempt_with_all_columns/version_{}"
    return comparison({name.format(index): models[index % 3] for index in range(7)})


def numbers_in(text):
    return Counter(re.findall(NUMBER, text))


def printed_pages(tab):
    """Print the open page on A4, and return the lines of text of each sheet."""
    tab.pdf(path="printed.pdf", format="A4")
    command = [program("pdftotext"), "-layout", "-enc", "UTF-8", "printed.pdf", "-"]
    text = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    sheets = ([" ".join(line.split()) for line in each.splitlines()] for each in text.split("\f"))
    return [list(filter(None, lines)) for lines in sheets if any(lines)]


@pytest.mark.parametrize("make", [long_names, lasso, several_targets, four_formulas, many_runs])
def test_every_number_can_be_read(tab, make):
    path, text = make()
    expected = numbers_in(text)
    assert expected.total() > 20
    tab.goto(path.resolve().as_uri())
    faults = {}
    for width in (390, 1400):
        tab.set_viewport_size({"width": width, "height": 800})
        shown, unreadable = tab.evaluate(FIND_NUMBERS, NUMBER)
        faults[f"unreadable at {width}"] = unreadable
        faults[f"absent at {width}"] = expected - Counter(shown)
        faults[f"scrolls at {width}"] = tab.evaluate("document.documentElement.scrollWidth") > width
    printed = "\n".join(line for sheet in printed_pages(tab) for line in sheet)
    faults["absent from paper"] = expected - numbers_in(printed)
    assert {name: found for name, found in faults.items() if found} == {}
    assert tab.locator("h1").count() == 1


def test_names_that_read_from_right_to_left_keep_their_places_in_a_sentence(tab):
    level = "צפון"
    target = "מחיר"
    frame = houses().rename(columns={"price": target})
    frame["district"] = frame.district.map(lambda name: level if name == "North" else "תל")
    path, _ = report(Table(frame, formula=f"{target} ~ area + district"), solver="analytic")
    tab.goto(path.resolve().as_uri())
    sentence = tab.locator("li", has_text=f"instead of {level}")
    assert sentence.evaluate(LEFT_EDGE, level) < sentence.evaluate(LEFT_EDGE, target)


@pytest.mark.parametrize("make", [lasso, several_targets])
def test_no_sheet_ends_in_a_heading_or_has_only_the_footer(tab, make):
    """The headings, and then the last paragraph, are pushed to the foot of a sheet."""
    path, _ = make()
    last_paragraph = "xpath=(//p[following::*[starts-with(., 'Made by')]])[last()]"
    tab.set_viewport_size({"width": 690, "height": 800})  # This is about A4's width.
    tab.emulate_media(media="print")
    later_subheadings = "h3:not(h2 + *, h2 + p + *)"
    pushes = [("h2", 15), ("h2", 70), (later_subheadings, 45), (last_paragraph, 12)]
    for selector, room in pushes:
        tab.goto(path.resolve().as_uri())
        tab.locator(selector).evaluate_all(PUSH_TO_FOOT, room)
        # The sentence under "Scores" and a table's first line also belong with what follows them.
        leading = "h2, h3, h2 + p.quiet, .intro, thead"
        openings = [" ".join(each.split()) for each in tab.locator(leading).all_inner_texts()]
        sheets = printed_pages(tab)
        last_lines = [lines[-1] for lines in sheets]
        assert [line for line in last_lines if any(each.endswith(line) for each in openings)] == []
        assert sheets[-1][-1].startswith("Made by lit-linreg")
        assert len(sheets[-1]) > 1
