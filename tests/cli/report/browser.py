"""A headless Firefox and a headless Chromium that reach no network."""

import os
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver

from tests.support.programs import program, system_program

# Under geckodriver, updates and telemetry are off already.
_PREFERENCES = {
    "browser.region.update.enabled": False,
    "browser.safebrowsing.provider.mozilla.updateURL": "",
    "dom.ipc.processPrelaunch.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "ui.systemUsesDarkTheme": 0,
}
_CHROMIUM_FLAGS = (
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
)


@contextmanager
def firefox(width=1440, height=900, **preferences):
    prefix = Path(program("firefox")).parents[1]
    options = webdriver.FirefoxOptions()
    options.binary_location = str(Path(program("firefox")).resolve())
    options.add_argument("-headless")
    for name, value in (_PREFERENCES | preferences).items():
        options.set_preference(name, value)
    size = {"MOZ_HEADLESS_WIDTH": str(width * 2), "MOZ_HEADLESS_HEIGHT": str(height * 2)}
    environment = {**os.environ, **size, "LD_LIBRARY_PATH": str(prefix / "lib")}
    # Given the driver's path, Selenium downloads nothing.
    service = webdriver.FirefoxService(program("geckodriver"), env=environment)
    with webdriver.Firefox(options, service) as driver:
        _resize(driver, width, height)
        yield driver


@contextmanager
def chromium(width=1440, height=900):
    options = webdriver.ChromeOptions()
    options.binary_location = system_program("chromium")
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    # Chromium refuses to run as root with its sandbox on.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(system_program("chromedriver"))) as driver:
        _resize(driver, width, height)
        yield driver


def _resize(driver, width, height):
    driver.set_window_size(width, height + driver.execute_script("return outerHeight - innerHeight"))
