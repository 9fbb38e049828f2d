"""The runbook as Prometheus serves it."""

import re

from tests.integration.test_manual_links import anchors
from tools.runbook_page import PAGE, SOURCE, page


def test_the_runbook_page_is_current():
    assert PAGE.read_text() == page(), "run `make docs`"


def test_it_has_the_anchors_of_the_markdown_and_no_link_that_leads_nowhere():
    ids = re.findall(r'<h\d id="(.*?)"', page())
    assert ids == anchors(SOURCE)
    links = {link for link in re.findall(r'(?:href|src)="(.*?)"', page()) if "://" not in link}
    assert links
    assert links <= {f"#{name}" for name in ids}


def test_a_link_to_another_file_is_its_path():
    assert "(deploy/prometheus/alerts.yml)" in page()
    assert "(docs/concepts.md#giving-up)" in page()
