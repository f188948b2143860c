"""One interface to headless Chromium and Firefox. Marionette drives Debian's Firefox, which Playwright cannot."""

import importlib.util
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
_CHROMIUM_FLAGS += ["--disable-background-networking", "--disable-component-update"]
WIDTH, HEIGHT, _TIMEOUT_SECONDS = 1366, 900, 20


class Page:
    """The browser-independent page operations. A `script` is the source of a JavaScript function of one argument."""

    def open(self, path: Path, width: int = WIDTH):
        self._navigate(path.as_uri(), width)
        self.wait("() => document.body.ariaBusy === 'false'")
        self.run("""() => {
          document.body.dataset.errors = "";
          for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
            addEventListener(kind, (event) => (document.body.dataset.errors += event.message ?? event.reason ?? kind));
        }""")
        return self

    def errors(self):
        return self.run("() => document.body.dataset.errors")

    def wait(self, script):
        _wait_until(lambda: self.run(script), script)

    def get_texts(self, selector):
        return self.run("(css) => [...document.querySelectorAll(css)].map((node) => node.textContent)", selector)

    def get_text(self, selector):
        [text] = self.get_texts(selector)
        return text

    def get_table(self, selector):
        script = "(css) => [...document.querySelector(css).rows].map((row) => [...row.cells].map((c) => c.textContent))"
        return self.run(script, selector)

    def click_at(self, selector, x, y):
        """Click at the offset (`x`, `y`), in pixels, from the element's top left corner."""
        script = """(css) => {
          document.querySelector(css).scrollIntoView({ block: "center" });
          const { left, top } = document.querySelector(css).getBoundingClientRect();
          return [left, top];
        }"""
        left, top = self.run(script, selector)
        self._click_in_window(round(left + x), round(top + y))


class Chromium(Page):
    def __init__(self, page):
        self._page, self._error_messages = page, []
        page.set_default_timeout(1000 * _TIMEOUT_SECONDS)
        page.on("console", lambda message: self._error_messages.append(message.text))
        page.on("pageerror", lambda error: self._error_messages.append(error.message))
        page.on("request", lambda request: request.url.startswith("http") and self._error_messages.append(request.url))

    def errors(self):
        error_messages, self._error_messages = self._error_messages, []
        return super().errors() + "".join(error_messages)

    def run(self, script, argument=None):
        return self._page.evaluate(script, argument)

    def click(self, selector):
        self._page.click(selector)

    def type_text(self, selector, text):
        self._page.fill(selector, text)

    def press_right_arrow(self, selector):
        self._page.press(selector, "ArrowRight")

    def select_option(self, selector, label):
        self._page.select_option(selector, label=label)

    def download_file(self, selector):
        with self._page.expect_download() as download_info:
            self.click(selector)
        return Path(download_info.value.path()).read_bytes()

    def _navigate(self, url, width):
        self._page.set_viewport_size({"width": width, "height": HEIGHT})
        self._page.goto(url)

    def _click_in_window(self, x, y):
        self._page.mouse.click(x, y)


class Firefox(Page):
    def __init__(self, driver, download_directory):
        self._driver, self._download_directory = driver, download_directory

    def run(self, script, argument=None):
        return self._driver.execute_script(f"return ({script})(arguments[0])", [argument], sandbox=None)

    def click(self, selector):
        self._find_element(selector).click()

    def type_text(self, selector, text):
        from marionette_driver.keys import Keys

        self._find_element(selector).send_keys(Keys.CONTROL, "a")
        self._find_element(selector).send_keys(Keys.BACK_SPACE + text.replace("\n", Keys.RETURN))

    def press_right_arrow(self, selector):
        from marionette_driver.keys import Keys

        self._find_element(selector).send_keys(Keys.ARROW_RIGHT)

    def select_option(self, selector, label):
        option_index = self.get_texts(f"{selector} option").index(label)
        self._find_element(f"{selector} option:nth-child({option_index + 1})").click()

    def download_file(self, selector):
        def find_completed_file():
            files = list(self._download_directory.iterdir())
            return len(files) == 1 and files[0].suffix != ".part" and files[0].stat().st_size and files[0]

        self.click(selector)
        file = _wait_until(find_completed_file, "the download")
        content = file.read_bytes()
        file.unlink()
        return content

    def _find_element(self, selector):
        return self._driver.find_element("css selector", selector)

    def _navigate(self, url, width):
        self._driver.set_window_rect(width=width, height=HEIGHT)
        self._driver.navigate("about:blank")  # Reloading the same URL would preserve its form values.
        self._driver.navigate(url)

    def _click_in_window(self, x, y):
        self._driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"}).pointer_move(x, y).click().perform()


@contextmanager
def _launch_chromium(executable, working_directory):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS) as browser,
    ):
        yield Chromium(browser.new_context(offline=True).new_page())


@contextmanager
def _launch_firefox(executable, working_directory):
    from marionette_driver.marionette import Marionette

    (download_directory := working_directory / "downloads").mkdir()
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(download_directory),
        "browser.download.alwaysOpenPanel": False,
    }
    log_path = str(working_directory / "firefox.log")
    driver = Marionette(
        bin=executable, headless=True, port=0, gecko_log=log_path, workspace=str(working_directory), prefs=preferences
    )
    try:
        driver.start_session()
        yield Firefox(driver, download_directory)
    finally:
        driver.cleanup()
        driver.instance = None  # Prevents a second close when the driver is garbage-collected.


class Browser(NamedTuple):
    executable_names: tuple[str, ...]
    package: str
    launch: object

    @property
    def executable(self):
        return next(filter(None, map(shutil.which, self.executable_names)), None)

    @property
    def missing_dependency(self):
        """The name of the executable or Python package that is not installed, or None."""
        if not self.executable:
            return self.executable_names[0]
        return None if importlib.util.find_spec(self.package) else self.package

    def started(self, working_directory):
        """Return a context manager that launches the browser, yields a `Page`, and closes the browser on exit."""
        return self.launch(self.executable, working_directory)


BROWSERS = {
    "chromium": Browser(("chromium", "chromium-browser", "google-chrome"), "playwright", _launch_chromium),
    "firefox": Browser(("firefox-esr", "firefox"), "marionette_driver", _launch_firefox),
}


def _wait_until(condition, description):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {_TIMEOUT_SECONDS} seconds waiting for {description}")
        time.sleep(0.02)
    return value
