"""Tests of the HTML report in headless Chromium."""

import os
import shutil

import pytest
from conftest import run_dfskew
from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from selenium.webdriver.common.by import By

HTML_KEY = "</script><b>"
SQL = f"""WITH t AS (
    SELECT CASE WHEN value % 10 > 0 THEN '{HTML_KEY}' ELSE CAST(value AS VARCHAR) END AS "<i>k", value
    FROM range(200000))
    SELECT max(n) FROM (SELECT lag(value) OVER (PARTITION BY "<i>k" ORDER BY -value) AS n FROM t)"""


@pytest.fixture(scope="module")
def browser():
    """A WebDriver session in headless Chromium."""
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]
    for flag in flags + (["no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def test_report_is_self_contained_and_escapes_keys(browser, tmp_path):
    run_dfskew("run", "-c", SQL, "--mode=observe", "--partitions=8", "--report", tmp_path / "report.html")
    browser.get((tmp_path / "report.html").as_uri())

    def find_elements(selector):
        return browser.find_elements(By.CSS_SELECTOR, selector)

    assert find_elements(".finding .key")[0].text == HTML_KEY
    assert "hot key in the window on <i>k" in find_elements(".finding h3")[0].text
    assert find_elements("b, script, h3 i, pre *") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0

    heights = sorted(bar.size["height"] for bar in find_elements(".before i"))
    assert len(heights) == len(find_elements(".after i")) == 8 and heights[-1] > 20 * heights[-2]
    first, *_, last = (point.location for point in find_elements(".plot i"))
    assert first["x"] < last["x"] and first["y"] < last["y"]
    assert len(find_elements(".tasks i")) >= 16 and "WindowAggExec" in find_elements("pre")[0].text
