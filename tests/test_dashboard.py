"""The dashboard in Chromium. With SCREENSHOTS=FOLDER, it leaves pictures of what it saw."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import PATIENCE_S, UNTIL_GO, eventually

expect.set_options(timeout=PATIENCE_S * 1000)
QUICK = "reclaim = { after = '0s', grace = '1s' }\n"
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser(machine):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def visit(browser, site):
    """Signs a new browser in. No script may fail, and nothing may be asked of another host."""
    contexts, faults = [], []

    def open_page(user="root", path="/", command="web", **options):
        contexts.append(browser.new_context(**({"viewport": {"width": 1280, "height": 800}} | options)))
        page, url = contexts[-1].new_page(), site.url
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: faults.append(it.text) if "Content Security" in it.text else None)
        page.on("request", lambda it: None if url in it.url else faults.append(it.url))
        page.on("dialog", lambda it: it.accept() if it.type == "confirm" else faults.append(it.message))
        page.goto(site.run(command, user).replace("/#", f"{path}#") if user else url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def go(page, section):
    page.get_by_label("Sections").get_by_role("link", name=section).click()
    expect(page).to_have_title(f"{section} · Apportion")


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def test_signing_in_and_out_and_empty_pages(site, visit):
    site.up()
    page = visit(None, "/jobs")
    expect(page.locator("#sign-in")).to_contain_text("apportion web")
    picture(page, "sign-in")
    link = site.run("web", "bob")
    page.goto(link)
    expect(page.locator("#user")).to_have_text("bob")
    assert "#" not in page.url and not page.context.cookies()
    picture(page, "empty")
    for section, advice in [
        ("Overview", "apportion submit"),
        ("Shares", "Nobody here has a job"),
        ("Jobs", "apportion run"),
        ("Nodes", "no jobs"),
        ("Report", "Nothing ran"),
        ("Policy", "Administrators can try changes"),
    ]:
        go(page, section)
        expect(page.locator("main")).to_contain_text(advice)
    page.go_back()
    expect(page).to_have_title("Report · Apportion")
    page.goto(site.url + "/jobs/9")
    expect(page.locator("main")).to_have_text("there is no job 9")
    expect(page.locator("#user")).to_have_text("bob")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#sign-in")).to_be_visible()
    assert site.json("token list") == []
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("has been used")


def test_the_overview_looks_past_held_jobs_and_follows_a_reclaim(site, visit):
    site.up(policy=QUICK + "[queue.physics]\nmembers = ['jane']")
    page, api = visit("jane"), site.api()
    for _ in range(250):
        api.post("/v1/jobs", json={"command": ["true"], "hold": True})
    hog = site.submit("--array 1-6", UNTIL_GO, "bob")
    bob = card(page, "Who holds what, against their due").get_by_role("row").filter(has_text="bob")
    expect(bob).to_contain_text("100%100%2")
    site.submit("--array 1-4", UNTIL_GO, "jane")
    expect(bob).to_contain_text("50%50%4")
    expect(card(page, "CPUs")).to_contain_text("4 of 4")
    expect(card(page, "Recent evictions").get_by_role("row").filter(has_text="bob")).to_have_count(2)
    expect(card(page, "Waiting longest").get_by_role("link").first).to_have_text(str(hog))
    expect(card(page, "Lately").locator(".legend")).to_have_text("bobjane")
    picture(page, "overview")
    go(page, "Shares")
    expect(page.get_by_role("img", name="CPUs held, by queue")).to_be_visible()
    picture(page, "shares")
    page.get_by_role("link", name="physics/").click()
    expect(page.get_by_role("img", name="Held, against its due")).to_be_visible()
    page.get_by_role("link", name="Week").click()
    expect(page.get_by_role("link", name="Week")).to_have_attribute("aria-current", "true")
    expect(page.get_by_role("img", name="Held, against its due")).to_be_visible()
    expect(page.locator("tbody")).not_to_contain_text("bob")
    page.get_by_role("link", name="Its jobs").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody")).to_contain_text("2 pending, 2 running")


def test_jobs_are_searched_and_paged_by_keyboard(site, visit):
    site.up()
    api = site.api("bob")
    for number in range(60):
        api.post("/v1/jobs", json={"command": ["true"], "name": f"sweep-{number}", "hold": True})
    array = site.submit("--name grid --array 1-70 --hold", "true", "jane")
    page = visit("bob", "/jobs")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    picture(page, "jobs")
    page.get_by_role("link", name="60", exact=True).focus()
    site.run(f"update {array} --name mesh")
    site.submit("--hold --name newest", "true")
    expect(rows.first).to_contain_text("newest")
    expect(page.locator(":focus")).to_have_text("60")
    page.get_by_role("link", name="Older").press("Enter")
    expect(rows).to_have_count(12)
    page.keyboard.press("/")
    page.keyboard.type("SWEEP-5")
    expect(rows.first).to_contain_text("sweep-59")
    site.run("cancel 60")
    expect(rows.first).to_contain_text("cancelled")
    expect(page.get_by_label("Search")).to_be_focused()
    page.get_by_label("State").select_option("cancelled")
    expect(rows).to_have_count(1)
    page.reload()
    page.get_by_label("User").fill("jane")
    expect(page.locator("main")).to_contain_text("No job matches")
    go(page, "Jobs")
    expect(rows).to_have_count(50)
    page.get_by_label("Search").fill(str(array))
    expect(rows).to_have_count(1)
    page.get_by_label("Search").focus()
    for key in ["Tab"] * 5 + ["Enter"]:
        page.keyboard.press(key)
    page.get_by_role("link", name="70 pending").click()
    page.get_by_role("link", name="Next").click()
    expect(rows.last).to_contain_text("mesh[70]")


def test_a_jobs_page_explains_controls_and_follows_it(site, visit):
    site.up()
    blocker = site.submit("--cpus 4 --time 1h --protect", UNTIL_GO, "jane")
    script = "echo first; until [ -e more ] || [ ! -e ../work ]; do sleep 0.1; done; printf '1%%\\r\\033[1m99%%\\n'; "
    job = site.submit("--name train --memory 64MiB", script + UNTIL_GO, "bob")
    page = visit("bob", f"/jobs/{job}")
    expect(card(page, "Why it waits")).to_contain_text(re.compile("blocked by.*forecast.*starts in"))
    picture(page, "waiting")
    page.get_by_role("button", name="Hold").click()
    expect(card(page, "Why it waits")).to_contain_text(f"apportion release {job}")
    site.run(f"cancel {blocker}")
    page.get_by_role("button", name="Release").click()
    expect(page.locator(".log")).to_have_text("first")
    (site.work / "more").touch()
    expect(page.locator(".log")).to_have_text("first\n99%")
    expect(card(page, "Attempts")).to_contain_text(re.compile(r"CPU time .* memory now .* \(limit 64MiB\)"))
    picture(page, "running")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == b"first\n1%\r\x1b[1m99%\n"

    other = visit("jane", f"/jobs/{job}")
    expect(card(other, "Log")).to_contain_text("Only bob")
    expect(other.locator("main").get_by_role("button")).to_have_count(0)
    expect(other.locator("main")).not_to_contain_text("echo first")
    page.get_by_role("button", name="Cancel").click()
    expect(card(other, "Attempts")).to_contain_text("cancelled by bob")


def test_the_map_shows_states_and_occupants(site, visit):
    site.up("--cpus 1 --listen 127.0.0.1:0")
    site.join("node10", "--cpus 4 --gpus 2 --gpu-model a100")
    site.join("node9", "--cpus 1")
    page = visit("jane", "/nodes")
    job = site.submit("--gpus 1 --cpus 2", UNTIL_GO, "bob")
    site.run("node drain node9 --reason 'new disk'")
    expect(page.locator(".node").filter(has_text="node10")).to_contain_text(re.compile("CPU2/4.*GPU1/2bob"))
    expect(page.locator(".node").filter(has_text=re.compile("node9|node10")).first).to_contain_text("drained")
    picture(page, "nodes")
    page.get_by_label("Search").fill("A100")
    expect(page.locator(".node")).to_have_count(1)
    page.locator(".node").click()
    card(page, "Jobs").get_by_role("link", name=str(job), exact=True).click()
    expect(page).to_have_title(f"Job {job} · Apportion")


def test_what_if_marks_a_fault_replays_and_applies(site, visit):
    site.up("--cpus 2", "[queue.lab]\nmembers = ['bob']")
    site.run(f"wait {site.submit('--array 1-4', 'sleep 0.3', 'bob')} {site.submit('', 'sleep 0.3', 'jane')}")
    site.submit("--array 1-2", UNTIL_GO, "bob")
    page = visit("root", "/policy")
    editor, apply = page.get_by_label("The policy"), page.get_by_role("button", name="Apply")
    editor.fill("[user.bob]\nmaxx = { cpu = 1 }\n")
    expect(page.locator(".editor [data-fault]")).to_have_text("maxx = { cpu = 1 }")
    expect(page.locator("#verdict")).to_contain_text("`max`")
    expect(apply).to_be_disabled()
    picture(page, "fault")
    text = "[queue.lab]\nmembers = ['bob']\nmax = { cpu = 1 }\n"
    editor.fill(text)
    expect(page.locator("#verdict").get_by_role("row").filter(has_text="lab/bob")).to_contain_text(
        re.compile("2 CPUs.*1 CPU")
    )
    page.get_by_role("button", name="Replay").click()
    expect(page.locator("#replayed")).to_contain_text("the mean wait falls for")
    expect(page.get_by_role("img", name="CPUs held under the new policy")).to_be_visible()
    picture(page, "what-if")

    # Another administrator gets there first, while the edit waits on another page.
    go(page, "Jobs")
    (site.work / "other.toml").write_text("order = 'fifo'\n")
    site.run("policy apply other.toml")
    go(page, "Policy")
    expect(editor).to_have_value(text)
    apply.click()
    expect(page.get_by_role("alert")).to_contain_text("has been changed")
    expect(page.locator("#overtaken")).to_contain_text("order = 'fifo'")
    page.get_by_role("button", name="takes that into account").click()
    apply.click()
    expect(card(page, "What administrators have done").get_by_role("row").nth(1)).to_contain_text("HTTP request")
    assert site.run("policy show") == text.strip()
    editor.fill("")
    page.get_by_role("button", name="Discard edits").click()
    expect(editor).to_have_value(text)


def test_the_report_is_grouped_and_downloaded(site, visit):
    site.up()
    site.run(f"wait {site.submit('--cpus 2', 'sleep 0.4', 'bob')} {site.submit('', 'sleep 0.2', 'jane')}")
    page = visit("bob", "/report")
    expect(page.locator("tbody tr td:first-child")).to_have_text(["bob", "jane", "total"])
    expect(page.get_by_role("img", name="CPU hours by user")).to_be_visible()
    picture(page, "report")
    page.get_by_label("From").fill("March")
    expect(page.locator("main")).to_contain_text("is not a year")
    page.get_by_label("From").fill("2020")
    page.get_by_label("Rows").select_option("month,user")
    expect(page.locator("th").first).to_have_text("month")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert download.value.path().read_text().strip() == site.run("report --by month,user --csv")


def test_users_text_stays_text_on_a_phone_in_the_dark(site, visit):
    site.up(policy=f"[queue.'{HOSTILE}']")
    names = " ".join(f"--{option} '{HOSTILE}'" for option in ["name", "as", "app", "queue"])
    site.run(f"wait {site.submit(names, 'true')}")
    job = site.submit(names, f"echo '{HOSTILE}</pre><script>alert(1)</script>'; {UNTIL_GO}")
    page = visit(viewport={"width": 375, "height": 700}, color_scheme="dark", is_mobile=True)
    expect(card(page, "Lately")).to_contain_text(HOSTILE)
    for path in ["/", "/shares", "/jobs", "/nodes", "/report", "/policy", f"/jobs/{job}"]:
        page.goto(site.url + path)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 375, path
        picture(page, "phone" + path.replace("/", "-"))
    expect(page.locator(".log")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 20)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(243, 244, 247)")


def test_a_wall_says_when_it_is_stale_and_recovers_by_itself(site, visit):
    site.up()
    wall, desk = visit(command="web --wall"), visit()
    for page in wall, desk:
        expect(card(page, "CPUs")).to_contain_text("0 of 4")
    site.kill()
    expect(wall.get_by_role("status")).to_contain_text("not up to date")
    site.start("up", site.line)
    site.submit("", UNTIL_GO)
    expect(card(wall, "CPUs")).to_contain_text("1 of 4")
    expect(wall.locator("#contact")).to_be_empty()
    expect(desk.locator("#sign-in")).to_be_visible()
    eventually(lambda: [it["name"] for it in site.json("token list")] == ["a wall display"])
