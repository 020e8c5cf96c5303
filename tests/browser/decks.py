"""Walks through a deck as a speaker does, and inspects each slide."""

from dataclasses import dataclass

PAPER_WIDTHS = {"A4": 794, "Letter": 816}  # in CSS pixels, of which the margins take 113

# Each table cell's text, with that of the headings which stand straight above it and straight to its left.
CELLS = """root => [...root.querySelectorAll("table:not(.lk *)")].flatMap(table => {
  const headings = [...table.querySelectorAll("th")].map(th => [th.textContent, th.getBoundingClientRect()]);
  return [...table.querySelectorAll("td:not(:empty)")].map(cell => {
    const { x, y } = cell.getBoundingClientRect(), [across, down] = [x + 3, y + 3];
    const heads = box => (box.left < across && across < box.right && box.top < y)
      || (box.top < down && down < box.bottom && box.left < x);
    return [cell.textContent, headings.filter(([words, box]) => words && heads(box)).map(([words]) => words)];
  });
})"""
_INSPECT = """() => {
  const slide = Reveal.getCurrentSlide(), faults = [];
  const body = slide.querySelector(".deck-body"), frame = body.parentElement;
  const room = frame.getBoundingClientRect(), scrolls = frame.classList.contains("deck-scrolls");
  if (room.left < 0 || room.top < 0 || room.right > innerWidth + 1 || room.bottom > innerHeight + 1)
    faults.push("the body is off the screen");
  if (scrolls && getComputedStyle(frame).overflowY !== "auto") faults.push("it should scroll and cannot");
  const reachable = element => {
    for (let box = element.parentElement; box !== frame.parentElement; box = box.parentElement)
      if (/auto|scroll/.test(getComputedStyle(box).overflow)) return true;
    return false;
  };
  const slack = 12;
  for (const element of body.querySelectorAll(":not(svg *, mjx-container *, .deck-figure *)")) {
    const box = element.getBoundingClientRect();
    if (!box.width || !box.height || !element.checkVisibility() || reachable(element)) continue;
    if (box.right > room.right + slack || box.bottom > room.bottom + slack || box.left < room.left - slack)
      faults.push(`cut off: <${element.localName}> ${element.textContent.slice(0, 60)}`);
  }
  const isWhole = element => {
    const box = element.getBoundingClientRect();
    const frame = element.closest("svg:not(svg *)").getBoundingClientRect();
    return box.left > frame.left - 2 && box.right < frame.right + 2
      && box.top > frame.top - 2 && box.bottom < frame.bottom + 2;
  };
  for (const node of body.querySelectorAll(".lk-node, .deck-diagram .node"))
    if (!node.closest("details:not([open])") && !isWhole(node)) faults.push(`sliced: ${node.textContent}`);
  const figures = [...body.querySelectorAll(".deck-figure")];
  for (const figure of figures) {
    const marks = figure.querySelectorAll(".trace path, .trace text, .hm image, .slice, .sankey, canvas");
    if (!marks.length || figure.getBoundingClientRect().height < 50) faults.push("a figure is blank");
  }
  const images = [...slide.querySelectorAll("img")];
  if (images.some(image => !image.naturalWidth)) faults.push("an image is broken");
  const words = document.createTreeWalker(slide, NodeFilter.SHOW_TEXT);
  while (words.nextNode()) {
    const text = words.currentNode.data.trim(), element = words.currentNode.parentElement;
    const exempt = "sub, sup, tspan[style*='70%'], mjx-container, title";  // exponents, and tooltips
    if (!text || !element.checkVisibility() || element.closest(exempt)) continue;
    const matrix = element.getScreenCTM?.();
    const magnified = body.contains(element) ? body.getBoundingClientRect().width / body.offsetWidth : 1;
    const zoom = matrix ? Math.hypot(matrix.a, matrix.b) : magnified;
    const size = parseFloat(getComputedStyle(element).fontSize) * zoom;
    if (size < 19.95 && size > 0) faults.push(`${size.toFixed(1)} px: ${text.slice(0, 40)}`);
  }
  if (!slide.innerText.trim()) faults.push("the slide is empty");
  return {
    text: slide.innerText, faults, scrolls, figures: figures.length,
    continued: "continued" in slide.dataset, scale: body.getBoundingClientRect().width / body.offsetWidth,
    cells: (CELLS)(body),
    glyphs: [...body.querySelectorAll("mjx-container path[data-c='1D467']")].filter(isWhole).length,
  };
}""".replace("CELLS", CELLS)
# One call for the whole deck, since the browser would paint each slide between two calls.
_WALK = f"""() => Array.from({{ length: Reveal.getTotalSlides() }}, () => {{
  while (Reveal.nextFragment());
  const seen = ({_INSPECT})();
  Reveal.next();
  return seen;
}})"""


@dataclass
class Seen:
    text: str
    faults: list
    scrolls: bool
    figures: int
    continued: bool
    scale: float
    cells: list
    glyphs: int  # how many of the letter z its formulas show whole


def open_deck(page, path, query=""):
    page.goto(path.resolve().as_uri() + query)
    page.wait_for_selector("body[data-ready]", state="attached")
    page.add_style_tag(content=".reveal .fragment { transition: none !important; }")


def visit_slides(page, path, query=""):
    """What is on each slide once all of its fragments show."""
    open_deck(page, path, query)
    slides = [Seen(**seen) for seen in page.evaluate(_WALK)]
    assert page.evaluate("Reveal.isLastSlide()")
    return slides


def beyond_the_paper(page, paper):
    """What a page laid out for that paper has outside its margins, or clipped by a figure's box."""
    page.emulate_media(media="print")
    page.set_viewport_size({"width": PAPER_WIDTHS[paper] - 113, "height": 720})
    faults = page.evaluate(
        """() => [...document.querySelectorAll("main :is(table, img, pre, svg:not(svg *), .main-svg text)")]
        .filter(one => {
          const box = one.getBoundingClientRect();
          const figure = one.closest(".deck-figure")?.getBoundingClientRect();
          return one.checkVisibility() && box.right > Math.min(innerWidth, figure?.right ?? Infinity) + 1;
        }).map(one => one.outerHTML.slice(0, 80))"""
    )
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(media="null")
    return faults
