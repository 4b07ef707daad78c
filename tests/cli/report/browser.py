"""A headless Firefox that reaches no network."""

import os
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver

from tests.support.programs import program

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
        frame = driver.execute_script("return outerHeight - innerHeight")
        driver.set_window_size(width, height + frame)
        yield driver
