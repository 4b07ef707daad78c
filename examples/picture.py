"""Makes the manual's screenshot of `moorage report`, docs/images/report.png.

Run it from the checkout's root, with the dev extra installed: python -m examples.picture
"""

import io
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

import moorage
from examples import fleet
from tests.cli.report.browser import firefox
from tests.support.workers import running_worker

PICTURE = Path(__file__).resolve().parent.parent / "docs/images/report.png"


def write_report(page: Path) -> None:
    with running_worker() as worker, moorage.Client(worker.address, cluster="prod") as client:
        client.apply(list(fleet.objects(racks=6, nodes=8)))
        client.reserve(list(fleet.pending("vision/eval", 3, 20, 192, "train", 2)), owner="batch-scheduler")
        command = ["report", "--server", worker.address, "--cluster", "prod", "--output", str(page)]
        subprocess.run([sys.executable, "-m", "moorage", *command], check=True)


def take_screenshot(page: Path) -> Image.Image:
    with firefox(1440, 1010, **{"layout.css.devPixelsPerPx": "1.5"}) as browser:
        browser.get(page.as_uri())
        split_in_two = "#map .host:last-child .split:has(i:nth-child(2):last-child)"
        browser.find_element("css selector", split_in_two).click()
        return Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_report(Path(folder, "report.html"))
        picture = take_screenshot(Path(folder, "report.html"))
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
