"""The canary on the serving router's page, in a real browser."""

from tests.observing.browser import chromium
from tests.observing.page import visit
from tests.serving import eventually


def test_the_page_shows_the_step_and_the_comparison_while_there_is_one(pair):
    serving, candidate = pair
    step = serving.split(candidate, shadow=100).step
    serving.together([[100, 1], [-6, 1], [200, 1], [300, 1], [-3, 1]])
    with chromium() as tab:
        visit(tab, serving.url)
        eventually(lambda: "25% of 4 compared answers disagree" in tab.text("#canary"))
        assert f"Step {step} · the candidate gets copies of 100% of the requests" in tab.text("#canary")
        assert tab.text("#canary .candidate").split()[:4] == ["candidate", candidate.revision, "5", "20%"]
        serving.write("")
        eventually(lambda: not tab.text("#canary"))
