"""The page, in real browsers. Chromium's runs are in the slow group, because the tests cannot install it."""

import msgspec
import pytest
from selenium.webdriver import ActionChains, Keys

from moorage_cli.report.facts import Facts
from moorage_cli.report.page import render
from tests.cli.report.browser import chromium, firefox
from tests.cli.report.clusters import (
    GPU,
    HOSTILE,
    MARKUP,
    facts_of,
    load_every_gpu_state,
    load_hostile_text,
    load_teams,
)
from tests.support.objects import a_node
from tests.support.processes import wait_until

pytestmark = pytest.mark.xdist_group("browser")

ESCAPED = MARKUP + r"\u001b]0;title\u0007\u009b2J\u202eevil\u2028\u000aforged"


class Page:
    def __init__(self, driver, path):
        self.driver, self.path = driver, path

    def show(self, facts=None):
        if facts:
            self.path.write_text(render(facts), "utf-8")
        self.driver.get(self.path.as_uri())

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def cell(self, label):
        return self.one(f'#map [aria-label^="{label}"]')

    def each(self, selector, expression="each.innerText"):
        script = f"return [...document.querySelectorAll(arguments[0])].map((each) => {expression})"
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return " ".join(self.one(selector).text.split())

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()
        return self.driver.switch_to.active_element.get_attribute("aria-label")

    def highlighted(self):
        return self.each("#map .gpu:not(.dim)", "each.ariaLabel")


@pytest.fixture(scope="module", params=[firefox, pytest.param(chromium, marks=pytest.mark.slow)])
def driver(request):
    with request.param() as running:
        yield running


@pytest.fixture
def blank(driver, tmp_path):
    return Page(driver, tmp_path / "report.html")


@pytest.fixture
def page(blank, client, run):
    load_every_gpu_state(client)
    run("report", "-o", blank.path)
    blank.show()
    return blank


def test_figures_racks_stranded_gpus_and_pending_pods_read_at_a_glance(page):
    assert page.each("#figures strong") == ["58% 5.3 of 9 GPUs", "2", "0", "0", "2", "1"]
    assert page.text("#headline") == "2.8 GPUs are unused, and no pending pod asks for one."
    assert page.each("#map h3 bdi") == ["rack-2", "rack-10", "No rack", "link.example.com"]
    assert page.each("#legend .faint") == ["4", "1", "1", "2", "1", "1", "2.8"]
    assert page.each("#map .held", "each.ariaLabel") == ["whole gpu-1: taken"]
    assert "1 Too few together" in page.text("#stranded")
    assert page.each(".host:has(.stranded) .name") == ["shared", "whole", "split", "plugin"]
    assert "default/big-0 +1 does not fit 5 have too little cpu" in page.text("#pending")


def test_hovering_shows_holders_and_a_click_keeps_them(page):
    def hover(label):
        ActionChains(page.driver, duration=0).move_to_element(page.cell(label)).perform()
        return page.text("#details")

    shared = hover("shared gpu-0")
    assert all(text in shared for text in ("Shared, 75% used", "memory 36Gi of 48Gi", "ml/chat-1", "ml/chat-2"))
    split = hover("split gpu-0")
    assert all(text in split for text in ("A100 80GB", "gpu-0-half-0 · 50% ml/lab-1", "Can give gpu-0-half-1"))
    assert "default/speech" in hover("plugin #2")
    page.cell("whole gpu-1").click()
    assert "reserved claim default/held-gpu owner queue" in hover("split gpu-0")
    page.one("h1").click()
    assert not page.one("#details").is_displayed()


def test_the_keyboard_reaches_every_gpu_through_one_tab_stop(page):
    page.driver.execute_script("arguments[0].focus()", page.one("#legend > :last-child"))
    assert page.press(Keys.TAB) == "shared"
    assert "cpu 2 of 8" in page.text("#details")
    assert page.press(Keys.DOWN, Keys.RIGHT) == "whole gpu-0: taken"
    assert "ml/trainer-1" in page.text("#details")
    assert page.press(Keys.RIGHT * 5) == "whole gpu-10: unusable"
    assert page.press(Keys.DOWN) == "split gpu-0: split"
    assert page.press(Keys.PAGE_DOWN) == "plugin #1: taken"
    page.press(Keys.ESCAPE)
    assert not page.one("#details").is_displayed()
    page.press(Keys.TAB)
    assert page.driver.switch_to.active_element.text == "Namespace"


def test_the_search_and_the_legend_narrow_the_map(page):
    page.press("/", "QUEUE")
    assert (page.highlighted(), page.text("#matches")) == (["whole gpu-1: taken"], "1 GPU on 1 node")
    page.press(Keys.BACKSPACE * 5, "rack-2 chat")
    assert (page.highlighted(), page.each(".waiting")) == (["shared gpu-0: shared"], [])
    page.press(Keys.BACKSPACE * 11, "big-1")
    assert (page.text("#map"), page.each(".waiting bdi")) == ("Nothing to show.", ["default/big-0"])
    page.press(Keys.BACKSPACE * 5)
    page.one('[data-only="unusable"]').click()
    assert page.highlighted() == ["whole gpu-10: unusable"]


@pytest.fixture
def teams(blank, client, run):
    load_teams(client)
    run("report", "-o", blank.path, "--colour-by", "workload")
    blank.show()
    return blank


def test_the_headline_names_the_waiting_gang_and_each_domain_counts_its_whole_free_nodes(teams):
    assert teams.text("#headline h2") == "15 GPUs are free, but the pending pods can use none of them."
    assert "ml/llm (2 pods) is waiting: 1 of 2 members" in teams.text("#headline")
    assert teams.text("#headline code") == "moorage why ml/llm-0"
    assert "Whole free nodes 3 at most 1 in one rack, 2 in one block" in teams.text("#figures")
    headings = teams.each(".domain", "[...each.querySelectorAll('h2, h3')].map((title) => title.innerText)")
    assert [[" ".join(title.split()) for title in block] for block in headings] == [
        ["b1 block 11 of 16 free 2 whole nodes", "r1 5 of 8 free 1 whole node", "r2 6 of 8 free 1 whole node"],
        ["b2 block 4 of 8 free 1 whole node", "r1 4 of 8 free 1 whole node"],
    ]
    teams.one('[data-only="whole"]').click()
    assert teams.each("#map .name") == ["b1-r1-b", "b1-r2-b", "b2-r1-a"]


def test_gpus_take_the_colour_and_code_of_their_users_and_a_row_of_use_narrows_the_map(teams):
    def cells():
        return teams.each("#map .user", "[each.innerText, getComputedStyle(each).backgroundImage]")

    codes, colours = zip(*cells(), strict=True)
    assert (codes, len(set(colours)), len(set(colours[:2] + colours[3:]))) == (("Tr", "Tr", "Ch", "Tr", "Tr"), 2, 1)
    assert teams.text("#users").startswith("Tr Job ml/train 2 pods on 2 nodes 4 Ch Pod web/chat 1 pod on 1 node 1")
    teams.one("#colourBy [value=queue]").click()
    assert [code for code, _ in cells()] == ["Re", "Re", "·", "Re", "Re"]
    teams.one('#users [data-only="(no queue)"]').click()
    assert teams.highlighted() == ["b1-r1-a #3: taken, (no queue)"]
    teams.one("#grouping [value=model]").click()
    teams.one('#users [data-only="L4"]').click()
    assert teams.text("#matches") == "8 GPUs on 2 nodes"
    teams.one("#colourBy [value=state]").click()
    assert cells() == []


def test_long_names_can_be_told_apart_and_nothing_overflows_a_phone(blank, client):
    pool = "gke-production-europe-west4-a3-highgpu-pool"
    client.apply([a_node(f"{pool}-{end}", resources={GPU: "8"}) for end in ("1f2e3d4c-x7k2", "1f2e3d4c-p9qz")])
    load_teams(client)
    blank.show(facts_of(client, source=["--cluster-file", "/dumps/" + "long" * 30]))
    assert blank.each("#map .name")[-2:] == ["…pool-1f2e3d4c-p9qz", "…pool-1f2e3d4c-x7k2"]
    # A window cannot be this narrow, but a frame can.
    frame = blank.path.with_name("phone.html")
    frame.write_text(f'<iframe src="{blank.path.name}" width="360" height="700"></iframe>')
    blank.driver.get(frame.as_uri())
    blank.driver.switch_to.frame(0)
    assert blank.each("#map .name")
    overflowing = blank.each("html, .card, .name", "each.scrollWidth > each.clientWidth && each.innerText")
    assert list(filter(None, overflowing)) == []


def test_a_short_name_of_digits_stays_on_one_line(blank, client):
    client.apply(a_node("h100-000", resources={GPU: "8"}))
    blank.show(facts_of(client))
    assert blank.each("#map .name bdi", "each.getClientRects().length") == [1]


def contrast(*colours):
    def luminance(colour):
        parts = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
        linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    return max(map(luminance, colours)) / min(map(luminance, colours))


def test_text_and_glyphs_stand_out_in_light_and_in_dark(page):
    grounds = set()
    for _ in range(2):
        ground = page.each(".card", "getComputedStyle(each).backgroundColor")[0]
        inks = page.each(".card .faint, .card h2, .badge", "getComputedStyle(each).color")
        edges = page.each("#map .gpu:not(.unusable)", "getComputedStyle(each).borderTopColor")
        assert min(contrast(ink, ground) for ink in inks) >= 4.5
        assert min(contrast(edge, ground) for edge in edges) >= 3
        grounds.add(ground)
        page.one("#theme").click()
    assert len(grounds) == 2


def test_the_policy_stops_a_script_that_is_not_the_pages_own(page):
    intruder = "<script>document.body.dataset.run = 1</script><style>body { display: none }</style></body>"
    page.path.write_text(page.path.read_text("utf-8").replace("</body>", intruder), "utf-8")
    page.show()
    assert page.one("body").get_attribute("data-run") is None
    assert page.cell("whole").is_displayed()
    assert page.each("[src], [href]", "each.href") == ["data:,"]


def test_hostile_text_that_a_worker_takes_stays_text(blank, client, run):
    load_hostile_text(client)
    run("report", "-o", blank.path)
    blank.show()
    blank.cell("node gpu-0").click()
    assert f"owner {MARKUP}" in blank.text("#details")
    assert r"</script><b>\u001b[2J\u202eH100" in blank.text("#details")
    assert "cannot be judged" in blank.text("#pending")
    assert blank.each("img, #details b") == []


def poisoned(value, field=""):
    if isinstance(value, dict):
        return {key: poisoned(each, key) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [poisoned(each, field) for each in value]
    return value + HOSTILE if isinstance(value, str) and field not in ("state", "verdict", "colour_by") else value


def test_hostile_text_in_every_field_stays_text(blank, client):
    """Today's workers refuse such names, labels, pools and taints. The page does not count on that."""
    load_every_gpu_state(client)
    client.apply([a_node("tainted", resources={"amd.com/gpu": "1"}, taints=[{"key": "k", "effect": "NoSchedule"}])])
    facts = msgspec.to_builtins(facts_of(client))
    blank.show(msgspec.convert(poisoned(facts), Facts))
    cards = blank.each("#map button", "(each.click(), document.getElementById('details').textContent)")
    assert len(cards) == 18
    for text in (
        *cards,
        *blank.each("header, #headline, #map, #users, #pending", "each.textContent"),
        blank.driver.title,
    ):
        assert ESCAPED in text
        assert not set("\x1b\x07\x9b\u202e\u2028") & set(text)
    assert (len(blank.each("script")), blank.each("img")) == (2, [])
    assert blank.each("html", "each.scrollWidth <= each.clientWidth") == [True]


@pytest.mark.slow
def test_five_thousand_nodes_are_drawn_only_as_they_come_into_view(blank, client):
    client.apply([a_node("n", resources={"nvidia.com/gpu": "8"})])
    facts = facts_of(client)
    hosts = facts.racks[0].hosts
    hosts[:] = [msgspec.structs.replace(hosts[0], name=f"node-{index}") for index in range(5000)]
    blank.show(facts)
    assert blank.each("#figures strong")[1] == "40,000"
    assert 0 < len(blank.highlighted()) < 5000
    blank.driver.execute_script("scrollTo(0, document.body.scrollHeight)")
    wait_until(lambda: "node-4999 #8: free" in blank.highlighted(), "the last rack to be drawn")
    blank.one("#overview button:nth-child(101)").click()
    assert blank.press(Keys.UP) == "node-3199"
    blank.press("/", "node-2500")
    assert blank.text("#matches") == "8 GPUs on 1 node"


def test_a_cluster_without_gpus_shows_its_nodes(blank, client):
    client.apply([a_node("n")])
    blank.show(facts_of(client))
    assert (blank.each("#map .name"), blank.each("#figures strong")[0]) == (["n"], "no GPUs")
    assert blank.text("#headline") == "This cluster has no GPUs."
    assert "None." not in blank.text("#stranded")
    assert "nothing to measure by" in blank.text("#stranded")
