import html
import json
import os
import re
import shutil
import subprocess

import pytest

import pyromix as pmx

MARKUP = "<b id=x>a&b</b>"
# Reads the report in a frame, so that the browser gets the file exactly as it was written.
VIEWER = """<!doctype html><iframe src="report.html" width="1100" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  document.querySelector("pre").textContent = JSON.stringify({
    headings: all("h2").map((e) => e.textContent),
    headline: page.querySelector(".headline").textContent,
    headlineBottom: page.querySelector(".headline").getBoundingClientRect().bottom,
    imageWidths: all("img").map((e) => e.naturalWidth),
    labels: all("th").map((e) => e.textContent),
    injected: all("#x, script").length,
    addresses: all("[src], [href]").map((e) => (e.getAttribute("src") ?? e.getAttribute("href")).slice(0, 5)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    frame = pmx.data.simulate_scores(24, 4, 2, pace_effect=0.3)[0].to_frame()
    frame["ID"] = frame["ID"].astype(str).replace({"1": MARKUP, "2": "007"})
    frame = frame.rename(columns={"memory": MARKUP, "fluency": "{{ 1 + 1 }} $^$", "group": f"{MARKUP}!"})
    cohort = pmx.Cohort.from_frame(frame, subject="ID", time="age", covariates=[f"{MARKUP}!"], exact_ids=True)
    with pytest.warns(pmx.ConvergenceWarning):
        fit = pmx.SAEM(pmx.LongitudinalModel(2), max_iterations=20).fit(cohort)
    path = tmp_path_factory.mktemp("report") / "report.html"
    return path, pmx.write_report(fit, path, level=0.9)


def test_verdict_comes_first_and_sources_stay_out_of_the_findings(report):
    path, verdict = report
    page = path.read_text("utf-8")
    assert "convergence" in verdict.failures and MARKUP not in page
    assert page.index(verdict.headline) < page.index("<img") < page.index("larger max_iterations")
    findings, technical = re.sub('src="[^"]*"', "", page).split('<h2 id="checks">')
    assert "pace, as a ratio" in findings and "difference in change per unit time" in findings
    assert "source" not in findings and "source_1" in technical
    assert "90% interval" in page and "missing at random" in page


@pytest.mark.parametrize("width", ["1100", "380"])
def test_browser_renders_every_plot_and_escapes_names(report, tmp_path, width):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    assert browser, "CI must install Chromium"
    path, verdict = report
    viewer = path.with_name("viewer.html")
    viewer.write_text(VIEWER.replace("1100", width), "utf-8")
    flags = [
        "headless",
        "no-first-run",
        "allow-file-access-from-files",
        "dump-dom",
        f"user-data-dir={tmp_path}",
    ]
    flags += [
        f"disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [browser, *(f"--{flag}" for flag in flags), viewer.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    rendered = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1]))
    assert rendered["headings"] == ["Verdict", "Findings", "Individuals", "Checks"]
    assert rendered["headline"] == verdict.headline and rendered["headlineBottom"] < 400
    assert len(rendered["imageWidths"]) == 9 and min(rendered["imageWidths"]) > 300
    assert {MARKUP, f"{MARKUP}!", "007", "noise SD: {{ 1 + 1 }} $^$"} <= set(rendered["labels"])
    assert rendered["injected"] == 0 and rendered["overflow"] <= 0
    assert all(address == "data:" or address.startswith("#") for address in rendered["addresses"])
