// What a deck and a page to read both do, so that nothing is lost on a slide or on paper.
const Fitting = (() => {
  const all = (root, selector) => [...root.querySelectorAll(selector)];

  // Resolves once images, formulas and diagrams have their sizes.
  async function typeset() {
    await new Promise(resolve => addEventListener("load", resolve));
    await window.MathJax?.startup?.promise;
    await window.drawDiagrams?.();
  }

  // Marks the boxes that would scroll, so that a style sheet can show them whole.
  function markScrollers(root) {
    all(root, ".deck-block :not(svg, svg *, .highlight *, pre *, tr, th, td)")
      .filter(element => /auto|scroll/.test(getComputedStyle(element).overflow))
      .forEach(element => element.classList.add("deck-scroller"));
  }

  // The width that is left for an element in `root`, within the margins of the boxes that hold it.
  function widthFor(element, root) {
    let width = root.offsetWidth;
    for (let box = element.parentElement; box !== root; box = box.parentElement) {
      const style = getComputedStyle(box);
      width -= ["paddingLeft", "paddingRight", "borderLeftWidth", "borderRightWidth"].reduce((sum, side) => sum + parseFloat(style[side]), 0);
    }
    return width - 4;
  }

  function divideWideTables(root) {
    const frame = root.getBoundingClientRect(), magnified = frame.width / root.offsetWidth;
    for (const table of all(root, "table:not(table *)").filter(table => table.checkVisibility()))
      Tables.divideColumns(table, frame.right - magnified * (root.offsetWidth - 4 - widthFor(table, root)) / 2);
  }

  // The block with the caption of the picture that ends `block`: a short text that shows along with it.
  function captionAfter(block) {
    const next = block.nextElementSibling;
    const isAPicture = block.querySelector("img, .deck-diagram") && !block.querySelector("table, li");
    const isShortText = next?.querySelector(":scope > :is(p, center, div:not([class]))") && !next.querySelector("img, table");
    return isAPicture && isShortText && next.dataset.step === block.dataset.step && next.offsetHeight <= 90 ? next : null;
  }

  // Opens the closed folds that `chosen` returns for as long as the page is printed.
  function openForPrinting(chosen) {
    let opened = [];
    const open = () => {
      opened.push(...chosen().filter(fold => !fold.open));
      opened.forEach(fold => { fold.open = true; });
    };
    const close = () => opened.splice(0).forEach(fold => { fold.open = false; });
    addEventListener("beforeprint", open);
    addEventListener("afterprint", close);
    matchMedia("print").addEventListener("change", event => (event.matches ? open() : close()));
    // Folds that share a name would close each other.
    all(document, "details[name]").forEach(fold => fold.removeAttribute("name"));
  }

  return { all, typeset, markScrollers, widthFor, divideWideTables, captionAfter, openForPrinting };
})();
