"""A real Chromium that can reach no host, and a report that is open in it."""

import contextlib
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.cluster import Namespace
from support.programs import need

# Playwright itself turns off Chromium's background traffic. With these it can resolve no name.
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"]
PATIENCE_MS = 60_000


@contextlib.contextmanager
def chromium():
    path = need("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE_MS)
    with contextlib.ExitStack() as stack:
        # No flag stops it asking the kernel for a route to the internet. Here there is none.
        try:
            isolated = Namespace().entered
        except OSError:
            isolated = contextlib.nullcontext
        with isolated():  # The driver inherits the network, and the browser from the driver.
            playwright = stack.enter_context(sync_playwright())
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


class Report:
    def __init__(self, browser, file: Path, **options) -> None:
        self.page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        self.page.set_default_timeout(PATIENCE_MS)
        # Errors, dialogs, what the page's policy blocked, and every request but for the file.
        self.troubles = troubles = []
        url = file.resolve().as_uri()
        self.page.on("pageerror", lambda error: troubles.append(error.stack))
        self.page.on("console", lambda line: line.type == "error" and troubles.append(line.text))
        self.page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        self.page.on("request", lambda one: one.url != url and troubles.append(one.url))
        self.page.goto(url)
        assert troubles == []

    def texts(self, selector: str) -> list[str]:
        return self.page.locator(selector).all_text_contents()

    def pictures(self, selector: str) -> list[Image.Image]:
        """Those within `selector`, as the browser has decoded them."""
        script = """(images) => Promise.all(images.map(async (image) => {
            await image.decode();
            const size = [image.naturalWidth, image.naturalHeight];
            const context = new OffscreenCanvas(...size).getContext("2d");
            context.drawImage(image, 0, 0);
            return [size, [...context.getImageData(0, 0, ...size).data]];
        }))"""
        found = self.page.locator(f"{selector} img").evaluate_all(script)
        return [Image.frombytes("RGBA", size, bytes(data)).convert("RGB") for size, data in found]

    def chart(self, metric: str, section: str = "curves"):
        """Its element, once it has been drawn."""
        plot = self.page.locator(f'#{section} [data-metric="{metric}"] .plot')
        plot.scroll_into_view_if_needed()
        plot.locator(".scatterlayer .trace").first.wait_for(state="attached")
        return plot

    def lines(self, metric: str, section: str = "curves") -> list[dict[int, float | None]]:
        """The values by step of each line that the chart was drawn from."""
        traces = self.chart(metric, section).evaluate("plot => plot.data.map(t => [t.x, t.y])")
        return [dict(zip(*trace, strict=True)) for trace in traces]
