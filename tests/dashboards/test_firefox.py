"""The page in a second browser engine."""

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from overlaptrace.support.text import duration
from tests.dashboards.pages import result_of

pytestmark = pytest.mark.slow

PAINTED = """
const [canvas] = arguments;
const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
return [...new Set(new Uint32Array(data.buffer))];
"""
COMPUTE_BLUE = 0xFFE39F5B  # As its bytes lie in memory.


@pytest.fixture
def driver(firefox):
    options = webdriver.FirefoxOptions()
    options.binary_location, driver_path = firefox
    options.add_argument("--headless")
    # Names do not resolve, so the browser's own services reach nothing.
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as started:
        started.set_window_size(1280, 1000)
        yield started


def test_the_page_draws_predicts_and_keeps_its_address(driver, straggling_page, straggling):
    def find(selector):
        return driver.find_elements(By.CSS_SELECTOR, selector)

    def until(condition):
        return WebDriverWait(driver, 120).until(lambda _: condition())

    driver.get(straggling_page.as_uri())
    until(lambda: find(".view[data-ready]"))
    typical = result_of("explain", straggling)["summary"]["typical"]
    assert find("[data-figure=step-time]")[0].text == duration(typical["step_ns"])
    assert find(".callout")[0].text.startswith("rank 2 arrives last")
    assert COMPUTE_BLUE in driver.execute_script(PAINTED, find(".pane canvas")[0])
    assert len(find(".chart .main-svg")) >= 2

    find("[data-fix]")[0].click()
    until(lambda: "fix=0" in driver.current_url)
    whole = find(".range")[0].text
    driver.switch_to.active_element.send_keys("+")
    zoomed = find(".range")[0].text
    assert zoomed != whole
    find("#theme")[0].click()
    theme = find("html")[0].get_attribute("data-theme")

    driver.refresh()
    until(lambda: find(".view[data-ready]"))
    assert find(".range")[0].text == zoomed
    assert find(".pane.predicted .badge")[0].text == "Prediction"
    assert find("html")[0].get_attribute("data-theme") == theme
    driver.back()
    until(lambda: not find(".pane.predicted"))
