from pathlib import Path

import pytest

from labkit import load, save
from tests.browser.chromium import new_tab

pytestmark = pytest.mark.browser

_OFF_THE_SCREEN = """() => {
  document.querySelectorAll("details").forEach(fold => fold.open = true);
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const range = new Range(), lost = [];
  while (texts.nextNode()) {
    const node = texts.currentNode;
    if (node.parentElement.closest("svg")) continue;  // a drawing scrolls
    for (const word of node.data.matchAll(/\\S+/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (range.getBoundingClientRect().right > innerWidth) lost.push(word[0]);
    }
  }
  return lost;
}"""


def test_no_word_of_a_saved_page_is_off_a_phones_screen(browser, tmp_path):
    stored = sorted((Path(__file__).parents[1] / "saving/format_1").glob("*.json"))
    with new_tab(browser, 390, 800) as tab:
        lost = {}
        for path in stored:
            tab.page.set_content(save(load(path), tmp_path / "page.html").read_text("utf-8"))
            lost[path.stem] = tab.page.evaluate(_OFF_THE_SCREEN)
    assert "diagnose" in lost and lost == dict.fromkeys(lost, [])
