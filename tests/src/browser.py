"""Open traces in Perfetto, or a page, in headless Chromium. Prints what was found as JSON."""

import argparse
import functools
import http.server
import json
import threading
from pathlib import Path
from typing import Any

import viztracer
from playwright.sync_api import Page, sync_playwright

QUERY = """async sql => {
    const result = await window.app.trace.engine.query(sql), rows = [];
    for (const row = result.iter({}); row.valid(); row.next()) rows.push(result.columns().map(c => String(row.get(c))));
    return rows;
}"""
OPEN = """async () => {
    const old = window.app.trace, buffer = await (await fetch("/trace")).arrayBuffer();
    window.app.openTraceFromBuffer({buffer, title: "trace"});
    while (!window.app.trace || window.app.trace === old) await new Promise(done => setTimeout(done, 50));
}"""


class Handler(http.server.SimpleHTTPRequestHandler):
    trace = Path()

    def translate_path(self, path: str) -> str:
        return str(Handler.trace) if path == "/trace" else super().translate_path(path)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def perfetto(page: Page, options: argparse.Namespace) -> Any:
    handler = functools.partial(Handler, directory=str(Path(viztracer.__file__).parent / "web_dist"))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    page.add_init_script("localStorage.setItem('cookieAck', 'true')")
    page.goto(f"http://127.0.0.1:{server.server_port}/")
    page.wait_for_function("() => window.app !== undefined")
    answers = []
    for Handler.trace in options.files:
        page.evaluate(OPEN)
        answers.append([page.evaluate(QUERY, sql) for sql in options.sql])
    return answers


def document(page: Page, options: argparse.Namespace) -> Any:
    events: list[str] = []
    page.on("dialog", lambda dialog: events.append(f"dialog: {dialog.message}"))
    page.on("pageerror", lambda error: events.append(f"error: {error}"))
    page.on("request", lambda request: None if request.url.startswith("file:") else events.append(request.url))
    page.goto(options.files[0].resolve().as_uri())
    return {"events": events, "text": page.inner_text("body"), "cells": page.locator("svg rect").count()}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=["perfetto", "document"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--sql", action="append", default=[])
    parser.add_argument("--script", help="JavaScript to run before the screenshot")
    parser.add_argument("--screenshot")
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        page.set_default_timeout(120_000)
        print(json.dumps((perfetto if options.mode == "perfetto" else document)(page, options)))
        if options.script:
            page.evaluate(options.script)
        if options.screenshot:
            page.wait_for_timeout(2000)
            page.screenshot(path=options.screenshot, full_page=True)


main()
